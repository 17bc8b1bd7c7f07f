"""Models that score by the inner product of query and tail."""

from collections.abc import Callable
from typing import Any, ClassVar

from tfkge.backend import custom_gradient, optimization_barrier, tf
from tfkge.layers.base import Scorer, Weight, Weights
from tfkge.layers.registry import register
from tfkge.ops.euclidean import compute_moduli, multiply_by_matrices, multiply_complex
from tfkge.ops.spectral import circular_convolution, spectral_convolution


class BilinearScorer(Scorer):
    """Scores <q, t>, where the query q is bilinear in the head and the relation's vector."""

    defaults: ClassVar[dict[str, Any]] = {
        "bias": False,
        "loss": "softmax",
        "learning_rate": 0.2,
        "damping": 0.0,  # the gradient of a product of small weights is too small to damp
        "self_negative": 0.0,
        "regularizer": "n3",
        "regularization": 0.01,
    }

    def declare_weights(self) -> dict[str, Weight]:
        return {"relation": Weight(self.dim)}


@register("distmult")
class DistMult(BilinearScorer):
    """Scores Σ h·r·t (Yang et al. 2015)."""

    def query(self, head: tf.Tensor, r: Weights) -> tf.Tensor:
        return head * r.relation


@register("complex")
class ComplEx(BilinearScorer):
    """Scores Re Σ r·h·conj(t), over dim/2 complex coordinates (Trouillon et al. 2016)."""

    def query(self, head: tf.Tensor, r: Weights) -> tf.Tensor:
        return multiply_complex(head, r.relation)

    def magnitudes(self, rows: tf.Tensor) -> tf.Tensor:
        return compute_moduli(rows)

    def sum_cubed_magnitudes(self, rows: tf.Tensor) -> tf.Tensor:
        """Has the gradient 3·|z|·z over whole rows, since XLA does not vectorise over halves."""
        compute_sums = super().sum_cubed_magnitudes

        @custom_gradient
        def compute(x: tf.Tensor) -> tuple[tf.Tensor, Callable[[tf.Tensor], tf.Tensor]]:
            def backward(upstream: tf.Tensor) -> tf.Tensor:
                swapped = optimization_barrier(tf.reverse(tf.reshape(x, [x.shape[0], 2, -1]), [1]))
                squares = tf.square(x) + tf.square(tf.reshape(swapped, x.shape))
                return 3.0 * upstream * x * tf.sqrt(squares)

            return compute_sums(x), backward

        return compute(rows)


@register("hole")
class HolE(BilinearScorer):
    """Scores r·(h ⋆ t) with circular correlation (Nickel et al. 2016), which equals (h ∗ r)·t."""

    def query(self, head: tf.Tensor, r: Weights) -> tf.Tensor:
        return circular_convolution(head, r.relation, fft=not self.builtin_ops_only)


@register("spectral_hole")
class SpectralHolE(BilinearScorer):
    """Scores Re Σ H·R·conj(T) / dim over the spectra of h, r and t (Hayashi and Shimbo 2017).

    That is HolE's score with no FFT: the vectors are conjugate-symmetric spectra already.
    """

    def query(self, head: tf.Tensor, r: Weights) -> tf.Tensor:
        return spectral_convolution(head, r.relation)


@register("tucker")
class TuckER(BilinearScorer):
    """Scores Σ Wᵢⱼₖ·(h + a)ᵢ·rⱼ·tₖ + <b, t>, with a shared core W (Balažević et al. 2019).

    The original's batch normalisation is an affine map once trained. Its scales are part of the
    core here and its shifts are a and b, so that a score never depends on the rest of the batch.

    Args:
        relation_dim: the dimension of the relation embeddings.
    """

    options = ("relation_dim",)
    relation_dim = 32
    defaults = BilinearScorer.defaults | {"init_scale": 0.1, "regularization": 0.0, "dropout": 0.2}

    def declare_weights(self) -> dict[str, Weight]:
        core = (self.dim, self.relation_dim * self.dim)
        return {
            "relation": Weight(self.relation_dim, spread=1.0),
            "core": Weight(core, spread=1.0, shared=True),
            "head_shift": Weight(self.dim, shared=True),
            "query_shift": Weight(self.dim, shared=True),
        }

    def query(self, head: tf.Tensor, r: Weights) -> tf.Tensor:
        slices = tf.reshape((head + r.head_shift) @ r.core, (-1, self.relation_dim, self.dim))
        contracted = multiply_by_matrices(r.relation, slices)
        return contracted / (self.relation_dim * self.dim) ** 0.5 + r.query_shift
