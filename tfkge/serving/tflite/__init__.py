"""Conversion to TFLite, and its runtime. Only `converter` imports TensorFlow."""
