"""The Keras model, its training objective, and conversions between equivalent models."""
