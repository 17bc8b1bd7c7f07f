"""Models on the Poincaré ball (Chami et al. 2020; Balažević et al. 2019).

Every weight is stored in the tangent space at the origin, so ordinary optimisers apply.
"""

from tfkge.backend import tf
from tfkge.layers.base import Scorer, Weight, Weights, givens, ones
from tfkge.layers.candidates import Candidates
from tfkge.layers.euclidean import declare_attention_weights, mix_rotation_and_reflection
from tfkge.layers.registry import register
from tfkge.ops.euclidean import dot, reflect, rotate, softplus, squared_norm
from tfkge.ops.hyperbolic import (
    compute_exp_map_scale,
    compute_mobius_coefficients,
    compute_squared_geodesic,
    exp_map,
    mobius_add,
)


class PoincareScorer(Scorer):
    """Scores q = `transform`(h) ⊕ exp r by -d(q, exp t)², at each relation's own curvature."""

    defaults = {"learning_rate": 0.12}

    def declare_weights(self) -> dict[str, Weight]:
        return {"translation": Weight(self.dim), "curvature": ones(1)}

    def transform(self, head: tf.Tensor, r: Weights, c: tf.Tensor) -> tf.Tensor:
        """Maps heads into the ball and applies the relation, except for the last translation.

        Args:
            head: `[batch, dim]` tangent vectors.
            r: the declared weights.
            c: `[batch, 1]`; the curvature is -c.

        Returns:
            `[batch, dim]` points of the ball.
        """
        raise NotImplementedError

    def query(self, head: tf.Tensor, r: Weights) -> tf.Tensor:
        c = softplus(r.curvature)
        return mobius_add(self.transform(head, r, c), exp_map(r.translation, c), c)

    def similarity(self, query: tf.Tensor, r: Weights, tails: Candidates) -> tf.Tensor:
        c = softplus(r.curvature)
        # The map only scales a tail, so it is applied after the matrix product.
        scale = compute_exp_map_scale(tails.squared_norm, c)
        qt, tt = scale * tails.dot(query), scale * scale * tails.squared_norm
        return -compute_squared_geodesic(squared_norm(query), qt, tt, c)


@register("roth")
class RotH(PoincareScorer):
    """Scores -d(Rot(exp h ⊕ exp r') ⊕ exp r, exp t)² (Chami et al. 2020).

    d is the distance in the Poincaré ball of the relation's curvature, ⊕ Möbius addition and exp
    the exponential map at the origin.
    """

    def declare_weights(self) -> dict[str, Weight]:
        weights = {"rotation": givens(self.dim), "first_translation": Weight(self.dim)}
        return super().declare_weights() | weights

    def transform(self, head: tf.Tensor, r: Weights, c: tf.Tensor) -> tf.Tensor:
        return rotate(mobius_add(exp_map(head, c), exp_map(r.first_translation, c), c), r.rotation)


@register("refh")
class RefH(PoincareScorer):
    """Scores -d(exp(Ref h) ⊕ exp r, exp t)² (Chami et al. 2020).

    d is the distance in the Poincaré ball of the relation's curvature, ⊕ Möbius addition and exp
    the exponential map at the origin.
    """

    def declare_weights(self) -> dict[str, Weight]:
        return super().declare_weights() | {"reflection": givens(self.dim)}

    def transform(self, head: tf.Tensor, r: Weights, c: tf.Tensor) -> tf.Tensor:
        return exp_map(reflect(head, r.reflection), c)


@register("atth")
class AttH(PoincareScorer):
    """Scores -d(exp(Att(Rot h, Ref h)) ⊕ exp r, exp t)² (Chami et al. 2020).

    d is the distance in the Poincaré ball of the relation's curvature, ⊕ Möbius addition and exp
    the exponential map at the origin.
    """

    def declare_weights(self) -> dict[str, Weight]:
        return super().declare_weights() | declare_attention_weights(self.dim)

    def transform(self, head: tf.Tensor, r: Weights, c: tf.Tensor) -> tf.Tensor:
        return exp_map(mix_rotation_and_reflection(head, r), c)


@register("murp")
class MuRP(Scorer):
    """Scores -d(exp(w∘h), exp t ⊕ exp r)² (Balažević et al. 2019).

    d is the distance in the Poincaré ball of curvature -1, ⊕ Möbius addition and exp
    the exponential map at the origin.
    """

    defaults = PoincareScorer.defaults

    def declare_weights(self) -> dict[str, Weight]:
        return {"stretch": Weight(self.dim, spread=1.0), "translation": Weight(self.dim)}

    def query(self, head: tf.Tensor, r: Weights) -> tf.Tensor:
        return exp_map(r.stretch * head, 1.0)

    def similarity(self, query: tf.Tensor, r: Weights, tails: Candidates) -> tf.Tensor:
        # The translated tail is a·t + b·r, so two matrix products determine the distance.
        shift, scale = exp_map(r.translation, 1.0), compute_exp_map_scale(tails.squared_norm, 1.0)
        tt, rr = scale * scale * tails.squared_norm, squared_norm(shift)
        tr, qt = scale * tails.dot(shift), scale * tails.dot(query)
        a, b = compute_mobius_coefficients(tt, tr, rr, 1.0)
        translated_norm = a * a * tt + 2.0 * a * b * tr + b * b * rr
        translated_dot = a * qt + b * dot(query, shift)
        return -compute_squared_geodesic(squared_norm(query), translated_dot, translated_norm, 1.0)
