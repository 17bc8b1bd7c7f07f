"""Pure functions on tensors, including every guard for numerical stability."""
