"""TransE (Bordes et al. 2013) and RotatE (Sun et al. 2019): a margin minus a distance."""

from tfkge.backend import tf
from tfkge.layers.base import Scorer, Weight, Weights, givens
from tfkge.layers.candidates import Candidates, squared_distance
from tfkge.layers.registry import register
from tfkge.ops.euclidean import compute_moduli, rotate, safe_sqrt
from tfkge.utils.errors import UserError


@register("transe")
class TransE(Scorer):
    """Scores margin - |h + r - t| (Bordes et al. 2013).

    Args:
        norm: 1 or 2.
        margin: a constant score offset for the sigmoid losses. It does not affect ranks.
    """

    options = ("norm", "margin")
    norm = 2
    margin = 4.0
    defaults = {"bias": False, "learning_rate": 0.3}

    @property
    def broadcasts(self) -> bool:  # type: ignore[override]
        return self.norm == 1

    def declare_weights(self) -> dict[str, Weight]:
        if self.norm not in (1, 2):
            raise UserError(f"TransE's option norm must be 1 or 2, not {self.norm}.")
        return {"translation": Weight(self.dim)}

    def query(self, head: tf.Tensor, r: Weights) -> tf.Tensor:
        return head + r.translation

    def similarity(self, query: tf.Tensor, r: Weights, tails: Candidates) -> tf.Tensor:
        if self.norm == 1:
            return self.margin - tf.reduce_sum(tf.abs(tails.offsets_from(query)), axis=-1)
        return self.margin - safe_sqrt(squared_distance(query, tails))


@register("rotate")
class RotatE(Scorer):
    """Scores margin - Σ |hⱼ·rⱼ - tⱼ|, with each complex rⱼ on the unit circle (Sun et al. 2019).

    Args:
        margin: a constant score offset for the sigmoid losses. It does not affect ranks.
    """

    options = ("margin",)
    margin = 4.0
    broadcasts = True
    defaults = {"bias": False, "learning_rate": 0.2, "negatives": 64}

    def declare_weights(self) -> dict[str, Weight]:
        return {"rotation": givens(self.dim)}

    def query(self, head: tf.Tensor, r: Weights) -> tf.Tensor:
        return rotate(head, r.rotation)

    def similarity(self, query: tf.Tensor, r: Weights, tails: Candidates) -> tf.Tensor:
        return self.margin - tf.reduce_sum(compute_moduli(tails.offsets_from(query)), axis=-1)
