"""The Poincaré ball of curvature -c, in operations that TFLite has built in."""

from tfkge.backend import tf
from tfkge.ops.euclidean import EPSILON, dot, safe_sqrt, squared_norm

MAX_RADIUS = 0.999  # relative to the ball's radius; float32 loses precision nearer the boundary
MIN_MARGIN = 1.0 - MAX_RADIUS**2
MIN_CURVATURE = 1e-6


def compute_exp_map_scale(vv: tf.Tensor, c: tf.Tensor) -> tf.Tensor:
    """Computes |exp v| / |v| for the exponential map at the origin, from |v|²."""
    scaled_norm = safe_sqrt(c + MIN_CURVATURE) * safe_sqrt(vv)
    return tf.minimum(tf.tanh(scaled_norm), MAX_RADIUS) / scaled_norm


def exp_map(v: tf.Tensor, c: tf.Tensor) -> tf.Tensor:
    return v * compute_exp_map_scale(squared_norm(v), c)


def compute_mobius_coefficients(
    xx: tf.Tensor, xy: tf.Tensor, yy: tf.Tensor, c: tf.Tensor
) -> tuple[tf.Tensor, tf.Tensor]:
    """Computes `a` and `b` in x ⊕ y = a·x + b·y, from |x|², <x, y> and |y|²."""
    scale = 1.0 / tf.maximum(1.0 + 2.0 * c * xy + c * c * xx * yy, MIN_MARGIN**2)
    return (1.0 + 2.0 * c * xy + c * yy) * scale, (1.0 - c * xx) * scale


def mobius_add(x: tf.Tensor, y: tf.Tensor, c: tf.Tensor) -> tf.Tensor:
    a, b = compute_mobius_coefficients(squared_norm(x), dot(x, y), squared_norm(y), c)
    result = a * x + b * y
    return result * tf.minimum(1.0, MAX_RADIUS / safe_sqrt(c * squared_norm(result)))


def compute_squared_geodesic(
    xx: tf.Tensor, xy: tf.Tensor, yy: tf.Tensor, c: tf.Tensor
) -> tf.Tensor:
    """Computes the squared geodesic distance d(x, y)² from |x|², <x, y> and |y|²."""
    margins = tf.maximum(1.0 - c * xx, MIN_MARGIN) * tf.maximum(1.0 - c * yy, MIN_MARGIN)
    z = tf.maximum(2.0 * c * (xx - 2.0 * xy + yy) / margins, EPSILON)
    arccosh_of_one_plus_z = tf.math.log(1.0 + z + tf.sqrt(z * (z + 2.0)))
    return tf.square(arccosh_of_one_plus_z) * (1.0 / (c + MIN_CURVATURE))
