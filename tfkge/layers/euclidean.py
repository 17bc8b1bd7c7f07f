"""Models that score by squared Euclidean distance (Chami et al. 2020; Balažević et al. 2019)."""

from tfkge.backend import tf
from tfkge.layers.base import Scorer, Weight, Weights, givens, linear_in_candidates
from tfkge.layers.candidates import Candidates, squared_distance
from tfkge.layers.registry import register
from tfkge.ops.euclidean import apply_attention, reflect, rotate


class EuclideanScorer(Scorer):
    """Scores a query by -|q - t|²."""

    @linear_in_candidates
    def similarity(self, query: tf.Tensor, r: Weights, tails: Candidates) -> tf.Tensor:
        return -squared_distance(query, tails)


@register("rote")
class RotE(EuclideanScorer):
    """Scores -|Rot h + r - t|², where Rot rotates each coordinate pair (Chami et al. 2020)."""

    def declare_weights(self) -> dict[str, Weight]:
        return {"rotation": givens(self.dim), "translation": Weight(self.dim)}

    def query(self, head: tf.Tensor, r: Weights) -> tf.Tensor:
        return rotate(head, r.rotation) + r.translation


@register("refe")
class RefE(EuclideanScorer):
    """Scores -|Ref h + r - t|², where Ref reflects each pair (Chami et al. 2020)."""

    def declare_weights(self) -> dict[str, Weight]:
        return {"reflection": givens(self.dim), "translation": Weight(self.dim)}

    def query(self, head: tf.Tensor, r: Weights) -> tf.Tensor:
        return reflect(head, r.reflection) + r.translation


def declare_attention_weights(dim: int) -> dict[str, Weight]:
    return {"rotation": givens(dim), "reflection": givens(dim), "context": Weight(dim)}


def mix_rotation_and_reflection(head: tf.Tensor, r: Weights) -> tf.Tensor:
    return apply_attention(rotate(head, r.rotation), reflect(head, r.reflection), r.context)


@register("atte")
class AttE(EuclideanScorer):
    """Scores -|Att(Rot h, Ref h) + r - t|², where Att mixes by attention (Chami et al. 2020)."""

    def declare_weights(self) -> dict[str, Weight]:
        return {**declare_attention_weights(self.dim), "translation": Weight(self.dim)}

    def query(self, head: tf.Tensor, r: Weights) -> tf.Tensor:
        return mix_rotation_and_reflection(head, r) + r.translation


@register("mure")
class MuRE(EuclideanScorer):
    """Scores -|w∘h - r - t|² (Balažević et al. 2019)."""

    def declare_weights(self) -> dict[str, Weight]:
        return {"stretch": Weight(self.dim, spread=1.0), "translation": Weight(self.dim)}

    def query(self, head: tf.Tensor, r: Weights) -> tf.Tensor:
        return r.stretch * head - r.translation
