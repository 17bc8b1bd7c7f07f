"""Keras losses over `[batch, 1 + negatives]` scores, whose first column is the positive's."""

from collections.abc import Callable
from typing import Any, ClassVar

from tfkge.backend import custom_gradient, keras, tf
from tfkge.ops import euclidean

MASKED_SCORE = -1e4  # a negative with this score contributes to no loss
_MAX_LOGIT, _MIN_PARTITION = 50.0, 1e-25

_register = keras.saving.register_keras_serializable("tfkge")


class RankingLoss(keras.losses.Loss):
    """The base class of the built-in losses. They ignore `y_true`.

    Args:
        negative_weight: the total weight of a query's negatives, relative to its positive.
            0 selects the standard form of the loss.
    """

    parameter_names: ClassVar[tuple[str, ...]] = ("negative_weight",)
    # Maps `[batch, 1]` and `[batch, n]` scores, and the parameters, to `[batch, 1]` losses. It is
    # static, so that one compiled step serves all values of the parameters.
    compute_losses: ClassVar[Callable[..., tf.Tensor]]

    def __init__(self, negative_weight: float = 0.0, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.negative_weight = negative_weight

    def get_parameters(self) -> dict[str, float]:
        """Returns the keyword arguments of `compute_losses`."""
        return {name: float(getattr(self, name)) for name in self.parameter_names}

    def call(self, y_true: Any, y_pred: tf.Tensor) -> tf.Tensor:
        if y_pred.shape.rank != 2:
            raise ValueError(
                f"{type(self).__name__} expects scores of shape [batch, 1 + negatives], got "
                f"{y_pred.shape}. Train on tfkge.make_dataset, or pass another loss to compile()."
            )
        compute = type(self).compute_losses
        return compute(y_pred[:, :1], y_pred[:, 1:], **self.get_parameters())[:, 0]

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | self.get_parameters()


@_register
class BinaryCrossentropyLoss(RankingLoss):
    """Computes softplus(-s) + W/k · Σ softplus(nᵢ), equation 20 of Wang et al. 2021.

    Args:
        negative_weight: `W`; 0 selects `k`, the number of negatives.
    """

    @staticmethod
    def compute_losses(positive: tf.Tensor, negatives: tf.Tensor, negative_weight: Any) -> Any:
        scale = _replace_zero(negative_weight / _count_columns(negatives))
        return softplus(-positive) + scale * _sum_rows(softplus(negatives))


@_register
class SelfAdversarialLoss(RankingLoss):
    """Computes softplus(-s) + W · Σ softmax(T·n)ᵢ softplus(nᵢ), after Sun et al. 2019.

    Args:
        negative_weight: `W`; 0 selects 1.
        temperature: `T`. A higher value puts more weight on hard negatives.
    """

    parameter_names = ("negative_weight", "temperature")

    def __init__(
        self, negative_weight: float = 0.0, temperature: float = 0.5, **kwargs: Any
    ) -> None:
        super().__init__(negative_weight, **kwargs)
        self.temperature = temperature

    @staticmethod
    def compute_losses(
        positive: tf.Tensor, negatives: tf.Tensor, negative_weight: Any, temperature: Any
    ) -> Any:
        weights = _clipped_exp(tf.stop_gradient(temperature * negatives))
        scale = _replace_zero(negative_weight) / (_sum_rows(weights) + _MIN_PARTITION)
        return softplus(-positive) + scale * _sum_rows(weights * softplus(negatives))


@_register
class SoftmaxLoss(RankingLoss):
    """Computes log(eˢ + W/k · Σ exp nᵢ) - s, the sampled softmax cross-entropy.

    Args:
        negative_weight: `W`; 0 selects `k`, the number of negatives.
    """

    @staticmethod
    def compute_losses(positive: tf.Tensor, negatives: tf.Tensor, negative_weight: Any) -> Any:
        shift = tf.stop_gradient(positive)
        log_sum = shift + tf.math.log(_sum_rows(_clipped_exp(negatives - shift)) + _MIN_PARTITION)
        scale = _replace_zero(negative_weight / _count_columns(negatives))
        return softplus(log_sum + tf.math.log(scale) - positive)


@_register
class MarginLoss(RankingLoss):
    """Computes W/k · Σ max(0, margin - s + nᵢ), the pairwise hinge loss.

    Args:
        negative_weight: `W`; 0 selects 1.
        margin: the required difference between the positive's score and a negative's.
    """

    parameter_names = ("negative_weight", "margin")

    def __init__(self, negative_weight: float = 0.0, margin: float = 1.0, **kwargs: Any) -> None:
        super().__init__(negative_weight, **kwargs)
        self.margin = margin

    @staticmethod
    def compute_losses(
        positive: tf.Tensor, negatives: tf.Tensor, negative_weight: Any, margin: Any
    ) -> Any:
        scale = _replace_zero(negative_weight) / _count_columns(negatives)
        return scale * _sum_rows(tf.nn.relu(margin - positive + negatives))


LOSSES: dict[str, type[RankingLoss]] = {
    "bce": BinaryCrossentropyLoss,
    "self_adversarial": SelfAdversarialLoss,
    "softmax": SoftmaxLoss,
    "margin": MarginLoss,
}


def make_loss(settings: dict[str, Any]) -> RankingLoss:
    """Builds the loss that `settings["loss"]` names, with those of its parameters that are set."""
    loss = LOSSES[settings["loss"]]
    return loss(**{name: settings[name] for name in loss.parameter_names if name in settings})


def compute_distillation_losses(scores: tf.Tensor, teacher_scores: tf.Tensor) -> tf.Tensor:
    """Computes the `[batch, 1]` cross-entropy to the teacher's softmax over `[batch, n]` scores."""
    target = tf.nn.softmax(tf.where(scores > MASKED_SCORE / 2, teacher_scores, MASKED_SCORE))
    return tf.reduce_logsumexp(scores, axis=1, keepdims=True) - _sum_rows(target * scores)


@custom_gradient
def softplus(x: tf.Tensor) -> tuple[tf.Tensor, Callable[[tf.Tensor], tf.Tensor]]:
    """Computes log(1 + eˣ), with a backward pass of one sigmoid."""
    return euclidean.softplus(x), lambda upstream: upstream * tf.sigmoid(x)


@custom_gradient
def _clipped_exp(logits: tf.Tensor) -> tuple[tf.Tensor, Callable[[tf.Tensor], tf.Tensor]]:
    """Computes eˣ without a pass for each row's maximum. Terms that underflow have no loss."""
    result = tf.exp(tf.minimum(logits, _MAX_LOGIT))
    return result, lambda upstream: upstream * result


def _sum_rows(x: tf.Tensor) -> tf.Tensor:
    return tf.reduce_sum(x, axis=1, keepdims=True)


def _count_columns(x: tf.Tensor) -> tf.Tensor:
    return tf.cast(tf.shape(x)[1], tf.float32)


def _replace_zero(weight: Any) -> tf.Tensor:
    return tf.where(weight > 0, weight, 1.0)
