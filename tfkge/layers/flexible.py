"""RotL and Rot2L (Wang et al. 2021): flexible addition in place of hyperbolic geometry."""

from typing import ClassVar

import numpy as np

from tfkge.backend import tf
from tfkge.layers.base import Scorer, Weight, Weights, givens, ones
from tfkge.layers.candidates import Candidates, squared_distance
from tfkge.layers.registry import register
from tfkge.ops.euclidean import (
    compute_flexible_scale,
    compute_phi,
    flexible_add,
    rotate,
    safe_sqrt,
    split_halves,
)


class FlexibleScorer(Scorer):
    """Scores a query by -φ(|-q ⊕ t|), equation 13; with `distance=False`, by -|q - t|²."""

    options: ClassVar[tuple[str, ...]] = ("distance", "vector_alpha", "initial_alpha")
    distance = True
    vector_alpha = False
    initial_alpha = 1.0
    defaults = {"learning_rate": 0.08}  # larger steps cross the poles of flexible addition

    def _declare_alpha(self) -> Weight:
        """Declares the α of one flexible addition in the query."""
        return ones(self.dim if self.vector_alpha else 1)

    def similarity(self, query: tf.Tensor, r: Weights, tails: Candidates) -> tf.Tensor:
        if not self.distance:
            return -squared_distance(query, tails)
        scale = compute_flexible_scale(-tails.dot(query), tf.abs(r.distance_alpha))
        return -compute_phi(scale * safe_sqrt(squared_distance(query, tails)))


@register("rotl")
class RotL(FlexibleScorer):
    """Scores -φ(|-q ⊕ t|), with q = Rot h ⊕ r (Wang et al. 2021).

    x ⊕ y = α·(x + y) / (1 + <x, y>) is flexible addition, and φ(x) = x·eˣ. A relation has one α
    for its query and one for its distance.

    Args:
        distance: False scores by -|q - t|² instead, the paper's "w/o Dis".
        vector_alpha: True makes the query's α a `[dim]` vector. The paper's α is a scalar.
        initial_alpha: the initial value of the distance's α. A larger value keeps the embeddings
            farther from the pole at <q, t> = 1.
    """

    def declare_weights(self) -> dict[str, Weight]:
        return {
            "rotation": givens(self.dim),
            "translation": Weight(self.dim),
            "alpha": self._declare_alpha(),
            "distance_alpha": Weight(1, self.initial_alpha, spread=0.0),
        }

    def query(self, head: tf.Tensor, r: Weights) -> tf.Tensor:
        return flexible_add(rotate(head, r.rotation), r.translation, r.alpha)


@register("rot2l")
class Rot2L(FlexibleScorer):
    """Scores -φ(|-q ⊕ t|), with q = L₂(tanh(L₁ h) + γ·h) (Wang et al. 2021).

    Each L is a `RotL` query, Rot x ⊕ r, with x ⊕ y = α·(x + y) / (1 + <x, y>) and φ(x) = x·eˣ.
    One coordinate of each pair, in translation and rotation, is shared by all relations.

    Args:
        distance: False scores by -|q - t|² instead, the paper's "w/o Dis".
        vector_alpha: True makes the query's α a `[dim]` vector. The paper's α is a scalar.
        initial_alpha: the initial value of the distance's α. A larger value keeps the embeddings
            farther from the pole at <q, t> = 1.
        mid: False makes q = L₂ L₁ h, the paper's "w/o Mid".
        gamma: γ, the weight of the residual connection from the head.
        identity_init: True initialises the rotations near the identity instead of at random angles.
    """

    options = (*FlexibleScorer.options, "mid", "gamma", "identity_init")
    mid = True
    gamma = 0.5
    identity_init = False

    def declare_weights(self) -> dict[str, Weight]:
        weights = {"distance_alpha": Weight(1, self.initial_alpha, spread=0.0)}
        # Each half of `f` is initialised like the relation weights that it is paired with.
        spread = np.repeat([self.init_scale, 0.1 if self.identity_init else 1.0], self.dim // 2)
        for layer in ("inner", "outer"):
            weights[f"{layer}_translation"] = Weight(self.dim // 2)
            weights[f"{layer}_rotation"] = (ones if self.identity_init else givens)(self.dim // 2)
            weights[f"{layer}_alpha"] = self._declare_alpha()
            weights[f"{layer}_f"] = Weight(self.dim, spread=spread, shared=True)
        return weights

    def query(self, head: tf.Tensor, r: Weights) -> tf.Tensor:
        hidden = _apply_layer(head, r.inner_translation, r.inner_rotation, r.inner_alpha, r.inner_f)
        if self.mid:
            hidden = tf.tanh(hidden) + self.gamma * head
        return _apply_layer(hidden, r.outer_translation, r.outer_rotation, r.outer_alpha, r.outer_f)


def _apply_layer(
    x: tf.Tensor, translation: tf.Tensor, rotation: tf.Tensor, alpha: tf.Tensor, f: tf.Tensor
) -> tf.Tensor:
    """Applies one layer. The shared `f` extends the `[batch, dim/2]` weights (eqs. 17, 18)."""
    translation, rotation = (
        tf.concat([specific, tf.zeros_like(specific) + shared], axis=-1)
        for specific, shared in zip((translation, rotation), split_halves(f), strict=True)
    )
    return flexible_add(rotate(x, rotation), translation, alpha)
