"""Top-k retrieval and filtered ranks over any scoring backend, with NumPy inputs and outputs."""
