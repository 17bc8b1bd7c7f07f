"""Circular convolution, and the same product in frequency space.

A real vector's spectrum is conjugate-symmetric, so `dim` real numbers describe it. They are packed
as `[real frequencies, real parts, imaginary parts]`: one real frequency if `dim` is odd, two if it
is even. The packing is orthonormal: it keeps inner products, and hence gradient steps too.
"""

import numpy as np

from tfkge.backend import tf
from tfkge.ops.euclidean import multiply_complex


def circular_convolution(x: tf.Tensor, y: tf.Tensor, fft: bool = True) -> tf.Tensor:
    """Convolves `[batch, dim]` vectors. `fft=False` uses a DFT matrix, as TFLite has no FFT."""
    if not fft:
        dft = to_spectrum(np.eye(x.shape[-1], dtype=np.float32))
        return spectral_convolution(x @ dft, y @ dft) @ dft.T
    x_spectrum, y_spectrum = (tf.signal.fft(tf.complex(v, tf.zeros_like(v))) for v in (x, y))
    return tf.math.real(tf.signal.ifft(x_spectrum * y_spectrum))


def count_real_frequencies(dim: int) -> int:
    return 2 - dim % 2


def compute_product_scale(dim: int) -> np.ndarray:
    """Returns the `[dim]` factors of the convolution theorem under the orthonormal packing."""
    return np.sqrt(
        np.where(np.arange(dim) < count_real_frequencies(dim), dim, dim / 2), dtype="float32"
    )


def spectral_convolution(x: tf.Tensor, y: tf.Tensor) -> tf.Tensor:
    """Computes `circular_convolution` on the packed spectra `x` and `y`, in O(dim)."""
    dim = x.shape[-1]
    start = count_real_frequencies(dim)
    parts = [x[..., :start] * y[..., :start], multiply_complex(x[..., start:], y[..., start:])]
    return tf.concat(parts, axis=-1) * compute_product_scale(dim)


def to_spectrum(vectors: np.ndarray) -> np.ndarray:
    """Packs the discrete Fourier transform of `[n, dim]` real vectors into `[n, dim]`."""
    dim = vectors.shape[-1]
    spectrum = np.fft.rfft(vectors, norm="ortho")
    reals = spectrum[:, [0, -1][: count_real_frequencies(dim)]].real
    pairs = np.sqrt(2) * spectrum[:, 1 : (dim + 1) // 2]
    return np.hstack([reals, pairs.real, pairs.imag]).astype(vectors.dtype)


def from_spectrum(packed: np.ndarray) -> np.ndarray:
    """Inverts `to_spectrum`: `[n, dim]` packed spectra to `[n, dim]` real vectors."""
    dim = packed.shape[-1]
    real_count = count_real_frequencies(dim)
    real, imaginary = np.split(packed[:, real_count:] / np.sqrt(2), 2, axis=-1)
    spectrum = np.hstack([packed[:, :1], real + 1j * imaginary, packed[:, 1:real_count]])
    return np.fft.irfft(spectrum, dim, norm="ortho").astype(packed.dtype)
