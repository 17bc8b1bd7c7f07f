"""Entity features: terms, attributes, and the encoder that is trained on them."""
