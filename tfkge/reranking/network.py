"""The MLP that maps a candidate's features to a logit: its training, and its stored form."""

import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from tfkge.backend import keras, tf, traced
from tfkge.reranking.config import HIDDEN_UNITS, RELATION_WEIGHTS
from tfkge.retrieval.tiles import parallel_map, split_into_batches
from tfkge.utils.progress import make_progress_reporter

Weights = dict[str, np.ndarray]  # of one ensemble member, by the names of `get_network_shapes`
Loss = Callable[[tf.Tensor, tf.Tensor], tf.Tensor]

_WARMUP_FRACTION = 0.1
_STD_EPSILON = 0.05


class Subset(NamedTuple):
    """What one member trains on, of `[n]` lists of `m` candidates."""

    rows: np.ndarray  # indices of the lists
    targets: np.ndarray  # [n, m, ...]: the second argument of the loss


class Schedule(NamedTuple):
    """The settings of AdamW, with a linear warmup and a linear decay to zero."""

    epochs: float
    steps: tuple[int, int]  # the minimum and the maximum, which override `epochs`
    batch_size: int
    learning_rate: float
    decay: float  # the weight decay of the shared weights
    relation_decay: float  # larger, so that a rare relation stays near the shared weights


class FeatureNetwork(keras.layers.Layer):
    """One ensemble member as it trains: an MLP with offsets that are learned for each relation.

    Call arguments:
        features: `[batch, n, feature_count]`, standardised.
        relations: `[batch]` ids, below `relation_count`.

    Returns:
        `[batch, n]` logits.
    """

    def __init__(self, feature_count: int, relation_count: int) -> None:
        super().__init__(dtype="float32")
        first, second = HIDDEN_UNITS
        dense = functools.partial(keras.layers.Dense, dtype="float32")
        embedding = functools.partial(keras.layers.Embedding, relation_count, dtype="float32")
        self.first, self.second, self.last = dense(first), dense(second, "relu"), dense(1)
        self.bias_offsets, self.kernel_offsets = embedding(first), embedding(second)
        for layer, width in (self.first, feature_count), (self.second, first), (self.last, second):
            layer.build((None, width))
        self.bias_offsets.build()
        self.kernel_offsets.build()
        self.built = True

    def call(self, features: tf.Tensor, relations: tf.Tensor) -> tf.Tensor:
        def apply_dense(layer: keras.layers.Dense, inputs: tf.Tensor) -> tf.Tensor:
            """Applies `layer` as one matrix product, which is faster than a batch of them."""
            outputs = layer(tf.reshape(inputs, [-1, inputs.shape[-1]]))
            return tf.reshape(outputs, [-1, features.shape[1], layer.units])

        hidden = apply_dense(self.first, features) + self.bias_offsets(relations)[:, None]
        hidden = apply_dense(self.second, tf.nn.relu(hidden))
        kernels = self.last.kernel[:, 0] + self.kernel_offsets(relations)
        return tf.reduce_sum(hidden * kernels[:, None], -1) + self.last.bias


def apply_network(features: tf.Tensor, weights: Mapping[str, tf.Tensor]) -> tf.Tensor:
    """Applies stored weights, into which standardisation and relation offsets are folded.

    Args:
        features: `[batch, n, features]`.
        weights: of one member or of a merged ensemble, with `RELATION_WEIGHTS` already gathered.

    Returns:
        `[batch, n, members]` logits.
    """
    hidden, size, members = features, features.shape[1], weights["last_bias"].shape[1]
    for name in ("first", "second"):
        hidden = tf.reshape(hidden, [-1, hidden.shape[-1]])
        hidden = tf.matmul(hidden, weights[name], transpose_b=True)
        hidden = tf.reshape(hidden, [-1, size, hidden.shape[-1]])
        hidden = tf.nn.relu(hidden + tf.expand_dims(weights[f"{name}_bias"], 1))
    terms = hidden * tf.expand_dims(weights["last"], 1)
    terms = tf.reshape(terms, [-1, size, members, HIDDEN_UNITS[1]])
    return tf.reduce_sum(terms, -1) + weights["last_bias"]


def compute_member_logits(
    weights: Weights, features: np.ndarray, relations: np.ndarray
) -> np.ndarray:
    """Computes one member's `[n, m]` logits of `[n, m, features]` and `[n]` `relations`."""
    logits = np.zeros(features.shape[:2], np.float32)
    for rows in split_into_batches(np.arange(len(features)), 1 + 2**16 // features.shape[1]):
        gathered = {name: weights[name][relations[rows]] for name in RELATION_WEIGHTS}
        logits[rows] = apply_network(features[rows], weights | gathered)[..., 0]
    return logits


def compute_out_of_fold_logits(
    members: Sequence[Weights], features: np.ndarray, relations: np.ndarray, folds: np.ndarray
) -> np.ndarray:
    """Computes `[n, m]` logits, each by the member that left out that one of `[n]` `folds`."""
    logits = np.zeros(features.shape[:2], np.float32)
    for fold, member in enumerate(members):
        rows = folds == fold
        logits[rows] = compute_member_logits(member, features[rows], relations[rows])
    return logits


def merge_ensemble_weights(members: list[Weights]) -> Weights:
    """Merges `members` into the re-ranker's stored arrays."""
    from scipy.linalg import block_diag

    merge: dict[str, Callable] = {"first": np.vstack, "second": lambda blocks: block_diag(*blocks)}
    return {
        f"ranker_{key}": merge.get(key, np.hstack)([x[key] for x in members]).astype(np.float32)
        for key in members[0]
    }


def fit_members(
    features: np.ndarray,
    relations: np.ndarray,
    subsets: list[Subset],
    loss: Loss,
    relation_count: int,
    schedule: Schedule,
    initial_logit: float = 0.0,
    initial_weights: Sequence[Weights] = (),
) -> list[Weights]:
    """Fits one `FeatureNetwork` on each subset, in parallel.

    Args:
        features: `[n, m, features]`, for `n` lists of `m` candidates.
        relations: `[n]` ids, below `relation_count`.
        subsets: the rows and the targets of each member.
        loss: maps `[batch, m]` logits and their targets to a scalar. It is part of the key of the
            compiled loop, so pass the same function each time.
        relation_count: the number of rows of the weights that depend on the relation.
        schedule: the optimizer's settings.
        initial_logit: the output bias of a random initialisation.
        initial_weights: an earlier result to fine-tune instead.

    Returns:
        The weights of each member, for `apply_network` on features that are not standardised.
    """
    sample = features[:: 1 + features[..., 0].size // 2**18]
    mean, std = sample.mean((0, 1)), sample.std((0, 1)) + _STD_EPSILON
    # A constant feature gets no weight, or its random one would act if it varied later.
    scale = (np.ptp(features, axis=(0, 1)) > 0) / std
    tensors = tf.constant(features), tf.constant(relations, tf.int32)
    specs = [tf.TensorSpec([None, *x.shape[1:]], x.dtype) for x in (*tensors, subsets[0].targets)]
    run_adamw = _compile_adamw(loss, schedule.batch_size, tuple(specs), relation_count)
    epoch_steps = len(subsets[0].rows) / schedule.batch_size
    steps = int(np.clip(schedule.epochs * epoch_steps, *schedule.steps))
    rates = np.array([schedule.learning_rate, schedule.decay, schedule.relation_decay], "f4")
    report, completed_counts = make_progress_reporter("Fitting the re-ranker"), itertools.count(1)

    def fit_member(index: int) -> Weights:
        random, (subset, targets) = np.random.default_rng(index), subsets[index]
        size = steps * schedule.batch_size
        epochs = [random.permutation(subset) for _ in range(-(-size // len(subset)))]
        batches = np.concatenate(epochs)[:size].reshape(steps, -1).astype(np.int32)
        if initial_weights:
            values = _to_variables(_rescale_inputs(initial_weights[index], -mean / std, std))
        else:
            values = _initialize_variables(len(mean), relation_count, initial_logit, random)
        inputs = [tf.constant(x, tf.float32) for x in values]
        outputs = run_adamw(
            (*tensors, tf.constant(targets)),
            inputs,
            *map(tf.constant, (batches, mean, scale, rates)),
        )
        weights = _from_variables(*(x.numpy() for x in outputs))
        report(next(completed_counts) / len(subsets))
        return _rescale_inputs(weights, mean, scale)

    # With a thread for each core, the last member would run alone.
    return parallel_map(fit_member, range(len(subsets)), len(subsets))


@functools.cache
def _compile_adamw(loss: Loss, batch_size: int, specs: tuple, relation_count: int) -> Any:
    """Compiles the whole training loop. It is stateless, so members share it across threads."""
    network, adam = FeatureNetwork(specs[0].shape[-1], relation_count), _Adam(epsilon=1e-8)
    adam.build(network.trainable_variables)
    variables = [x.value for x in network.trainable_variables]

    def run_adamw(
        examples: tuple, values: list, batches: Any, mean: Any, scale: Any, rates: Any
    ) -> list:
        step_count = tf.shape(batches)[0]
        decays = [rates[1]] * 5 + [0.0] + [rates[2]] * 2  # as in `_to_variables`

        def run_step(index: tf.Tensor, values: list, state: list) -> tuple:
            features, relations, targets = (tf.gather(x, batches[index]) for x in examples)
            with tf.GradientTape() as tape:
                tape.watch(values)
                logits, _ = network.stateless_call(values, [], (features - mean) * scale, relations)
                value = loss(logits, targets)
            gradients = [tf.convert_to_tensor(x) for x in tape.gradient(value, values)]
            progress = tf.cast(index + 1, tf.float32) / tf.cast(step_count, tf.float32)
            ramps = progress / _WARMUP_FRACTION, (1 - progress) / (1 - _WARMUP_FRACTION)
            rate = rates[0] * tf.minimum(*ramps)
            updates, state = adam.compute_updates(state, gradients, variables, rate)
            terms = zip(values, decays, updates, strict=True)
            return index + 1, [x * (1 - rate * decay) - update for x, decay, update in terms], state

        initial = 0, values, [tf.zeros(x.shape, x.dtype) for x in adam.variables]
        return tf.while_loop(lambda index, *_: index < step_count, run_step, initial)[1]

    return traced(run_adamw, jit_compile=True).get_concrete_function(
        specs,
        [tf.TensorSpec(x.shape) for x in variables],
        tf.TensorSpec([None, batch_size], tf.int32),
        *[tf.TensorSpec(specs[0].shape[-1:])] * 2,
        tf.TensorSpec([3]),
    )


class _Adam(keras.optimizers.Adam):
    """Keras's Adam with its state as tensors. TensorFlow's backend has no `stateless_apply`."""

    def compute_updates(self, state: list, gradients: list, variables: list, rate: Any) -> tuple:
        """Returns the amounts to subtract from `variables`, and the next `state`."""
        self._updates: tuple = ()
        with keras.StatelessScope(list(zip(self.variables, state, strict=True))):
            for gradient, variable in zip(gradients, variables, strict=True):
                self.update_step(gradient, variable, rate)
            self.iterations.assign_add(1)
            return self._updates, [x.value for x in self.variables]

    def assign_add(self, variable: keras.Variable, value: tf.Tensor) -> None:
        variable.assign_add(value)  # a moment, which the scope tracks

    def assign_sub(self, variable: tf.Variable, value: tf.Tensor) -> None:
        self._updates += (value,)


def _initialize_variables(
    feature_count: int, relation_count: int, logit: float, random: np.random.Generator
) -> list[np.ndarray]:
    """Draws the values of `_to_variables`. The output starts as the constant `logit`."""
    first, second = HIDDEN_UNITS
    values = [random.uniform(-1, 1, (first, feature_count)).T / feature_count**0.5]
    values += [random.uniform(-1, 1, first) / feature_count**0.5]
    values += random.uniform(-1, 1, (second, first)).T / first**0.5, np.zeros(second)
    values += np.zeros((second, 1)), np.full(1, logit)
    return values + [np.zeros((relation_count, units)) for units in HIDDEN_UNITS]


def _rescale_inputs(weights: Weights, mean: np.ndarray, scale: np.ndarray) -> Weights:
    """Folds the input transform `(features - mean) * scale` into the first layer."""
    first = weights["first"] * scale
    return weights | {"first": first, "first_bias": weights["first_bias"] - first @ mean}


def _to_variables(weights: Weights) -> list[np.ndarray]:
    """Converts stored weights to the values of `FeatureNetwork.trainable_variables`."""
    bias, kernel = (weights[name].mean(0) for name in RELATION_WEIGHTS)
    values = [weights["first"].T, bias, weights["second"].T, weights["second_bias"][0]]
    values += kernel[:, None], weights["last_bias"][0]
    return [*values, weights["first_bias"] - bias, weights["last"] - kernel]


def _from_variables(*values: np.ndarray) -> Weights:
    first, first_bias, second, second_bias, last, last_bias, bias_offsets, kernel_offsets = values
    return {
        "first": first.T,
        "first_bias": first_bias + bias_offsets,
        "second": second.T,
        "second_bias": second_bias[None],
        "last": last.T + kernel_offsets,
        "last_bias": last_bias[None],
    }
