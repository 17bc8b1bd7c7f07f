"""AffE, the default model: RotE with additional terms, whose capacity depends on the graph."""

from typing import Any, ClassVar

from tfkge.backend import tf
from tfkge.layers.base import Scorer, Weight, Weights, givens, linear_in_candidates
from tfkge.layers.candidates import Candidates
from tfkge.layers.graph_shape import GraphShape
from tfkge.layers.registry import register
from tfkge.ops.euclidean import multiply_by_matrices, rotate, squared_norm

_SMALL_TABLE_SIZE = 2**21  # above it, the matrices must not be larger than the entity table
# Interactions follow few rules, so the model overfits them, and many sampled negatives are facts.
_INTERACTION_DEFAULTS = {
    "implied": 0,
    "negatives": 128,
    "filter_negatives": True,
    "negative_weight": 4.0,
    "noise": 0.55,
}


@register("affe")
class AffE(Scorer):
    """Scores o - eᵃ·|q - t|² - w·[t is h], with q = (1 + s)∘Rot h + M h + r.

    It is this library's own model, and is initialised as the RotE of Chami et al. 2020. Each option
    multiplies the weights of one term, so it scales that term's learning rate, and 0 disables it.

    Args:
        stretch: `s`, a scale for each coordinate.
        matrix: `M`, a full matrix for each relation. Only dense graphs have enough facts for it.
        sharpness: `a` and `o`, a scale and an offset of the scores for each relation.
        own_entity: `w`, the penalty of the head as its own tail. Without it a symmetric relation
            must use dimensions to keep the head from ranking first.
    """

    options: ClassVar[tuple[str, ...]] = ("stretch", "matrix", "sharpness", "own_entity")
    matrix_weights = ("matrix",)
    stretch = 1.0
    matrix = 0.0
    sharpness = 0.1
    own_entity = 4.0

    def declare_weights(self) -> dict[str, Weight]:
        return self._declare_weights(self.dim)

    def query(self, head: tf.Tensor, r: Weights) -> tf.Tensor:
        point = (1.0 + self.stretch * r.stretch) * rotate(head, r.rotation) + r.translation
        return point + self.matrix * multiply_by_matrices(head, r.matrix) if self.matrix else point

    @linear_in_candidates
    def similarity(self, query: tf.Tensor, r: Weights, tails: Candidates) -> tf.Tensor:
        scale, offset = tf.exp(self.sharpness * r.log_scale), self.sharpness * r.offset
        scores = tails.quadratic(2.0 * scale * query, -scale, offset - scale * squared_norm(query))
        return (
            scores - self.own_entity * r.own_penalty * tails.is_own if self.own_entity else scores
        )

    @classmethod
    def defaults_for(cls, graph: GraphShape, dim: int) -> dict[str, Any]:
        # On a sparse graph, biases and relation weights overfit, so their learning rates are low. A
        # dense graph supports them, and also a matrix if each relation has a few facts per row of
        # it. Noise then regularises the model.
        fits_matrix = (
            graph.density >= 0.5
            and not graph.is_interaction_graph
            and graph.facts / graph.relations >= 3 * dim
            and dim <= 64
            and 2 * graph.relations * dim**2 <= max(_SMALL_TABLE_SIZE, graph.entities * dim)
        )
        defaults = {
            # On sparse graphs, implied facts lowered the validation MRR.
            "implied": 15 if graph.density >= 0.5 else 0,
            "negatives": min(round(graph.between(128, 512)), max(128, graph.entities // 8)),
            "learning_rate": 0.3,
            "damping": 2.0,
            "bias_rate": graph.between(0.1, 1),
            "noise": graph.between(0, 0.15),
            "model_options": {
                "stretch": graph.between(0.3, 1),
                "sharpness": graph.between(0.03, 0.1),
                "matrix": 0.1 if fits_matrix else 0.0,
            },
        }
        return defaults | (_INTERACTION_DEFAULTS if graph.is_interaction_graph else {})

    def _declare_weights(self, width: int) -> dict[str, Weight]:
        matrix = {"matrix": Weight((width, self.dim), spread=0.0)} if self.matrix else {}
        return matrix | {
            "rotation": givens(width),
            "translation": Weight(width),
            "stretch": Weight(width, spread=0.0),
            "log_scale": Weight(1, spread=0.0),
            "offset": Weight(1, spread=0.0),
            "own_penalty": Weight(1, centre=1.0, spread=0.0),
        }
