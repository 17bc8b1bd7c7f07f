"""TensorFlow and Keras, imported without their start-up logs."""

import os

from tfkge.utils.quiet import suppress_native_output

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
os.environ.setdefault("KERAS_BACKEND", "tensorflow")
os.environ.setdefault("TF_FORCE_GPU_ALLOW_GROWTH", "true")
# XLA's default of 256 bits leaves half of an AVX-512 register unused.
os.environ.setdefault("XLA_FLAGS", "--xla_cpu_prefer_vector_width=512")

with suppress_native_output():
    import keras
    import tensorflow as tf

__all__ = ["keras", "tf"]
