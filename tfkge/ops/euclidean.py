"""Euclidean operations on the last axis. Reductions keep that axis, with size 1.

Coordinate `i` of a vector pairs with coordinate `i + dim/2`, as real with imaginary part. That is
the papers' interleaved layout reordered so that each half is contiguous, which vectorises.
"""

from tfkge.backend import tf

EPSILON = 1e-12  # lower bound under square roots, whose derivative at zero is infinite
MIN_DENOMINATOR = 0.05  # flexible addition has a pole where its denominator is zero
PHI_LINEAR_THRESHOLD = 3.0  # x·eˣ and its gradient overflow at large x


def dot(x: tf.Tensor, y: tf.Tensor) -> tf.Tensor:
    return tf.reduce_sum(x * y, axis=-1, keepdims=True)


def squared_norm(x: tf.Tensor) -> tf.Tensor:
    return dot(x, x)


def safe_sqrt(x: tf.Tensor) -> tf.Tensor:
    """Computes √x, with a finite gradient at x <= 0, which rounding errors can produce."""
    return tf.sqrt(tf.maximum(x, EPSILON))


def softplus(x: tf.Tensor) -> tf.Tensor:
    """Computes log(1 + eˣ). TFLite's op overflows near 130, and XLA does not vectorise `log1p`."""
    positive_part = tf.maximum(x, 0.0)
    return positive_part + tf.math.log(1.0 + tf.exp(x - 2.0 * positive_part))


def split_halves(x: tf.Tensor) -> list[tf.Tensor]:
    return tf.split(x, 2, axis=-1)


def multiply_complex(x: tf.Tensor, y: tf.Tensor) -> tf.Tensor:
    (a, b), (c, d) = split_halves(x), split_halves(y)
    return tf.concat([a * c - b * d, a * d + b * c], axis=-1)


def compute_moduli(x: tf.Tensor) -> tf.Tensor:
    """Computes the norm of each coordinate pair: `[..., dim]` to `[..., dim/2]`."""
    real, imaginary = split_halves(x)
    return safe_sqrt(real * real + imaginary * imaginary)


def rotate(x: tf.Tensor, givens: tf.Tensor) -> tf.Tensor:
    """Rotates each coordinate pair of `x` by the angle of the same pair of `givens`."""
    cos, sin = split_halves(givens)
    scale = tf.math.rsqrt(cos * cos + sin * sin + EPSILON)
    return multiply_complex(x, tf.concat([cos * scale, sin * scale], axis=-1))


def reflect(x: tf.Tensor, givens: tf.Tensor) -> tf.Tensor:
    """Applies [[cos, sin], [sin, -cos]], from `givens`, to each coordinate pair of `x`."""
    real, imaginary = split_halves(x)
    return rotate(tf.concat([real, -imaginary], axis=-1), givens)


def multiply_by_matrices(x: tf.Tensor, matrices: tf.Tensor) -> tf.Tensor:
    """Multiplies `[batch · k, m]` vectors by `[batch, m, n]` `matrices`, giving `[batch · k, n]`.

    Each `k` consecutive vectors share a matrix.
    """
    groups = tf.reshape(x, [tf.shape(matrices)[0], -1, x.shape[1]])
    return tf.reshape(groups @ matrices, [-1, matrices.shape[2]])


def apply_attention(x: tf.Tensor, y: tf.Tensor, context: tf.Tensor) -> tf.Tensor:
    """Averages `x` and `y`, weighted by the softmax of their scaled products with `context`."""
    x_weight = tf.sigmoid(dot(x - y, context) / x.shape[-1] ** 0.5)
    return y + x_weight * (x - y)


def compute_flexible_scale(inner_product: tf.Tensor, alpha: tf.Tensor) -> tf.Tensor:
    """Computes the factor α / (1 + <x, y>) of flexible addition."""
    return alpha / tf.maximum(1.0 + inner_product, MIN_DENOMINATOR)


def flexible_add(x: tf.Tensor, y: tf.Tensor, alpha: tf.Tensor) -> tf.Tensor:
    """Computes α·(x + y) / (1 + <x, y>), equation 11 of Wang et al. 2021."""
    return (x + y) * compute_flexible_scale(dot(x, y), alpha)


def compute_phi(x: tf.Tensor) -> tf.Tensor:
    """Computes φ(x) = x·eˣ, extrapolated linearly for x > `PHI_LINEAR_THRESHOLD`."""
    clipped = tf.minimum(x, PHI_LINEAR_THRESHOLD)
    return tf.exp(clipped) * (x + PHI_LINEAR_THRESHOLD * (x - clipped))
