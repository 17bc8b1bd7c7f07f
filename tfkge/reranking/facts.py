"""Lookups in the arrays of `build_fact_arrays` and `build_rule_trie`, as TensorFlow operations."""

from collections.abc import Mapping

from tfkge.backend import tf
from tfkge.data.facts import reciprocal
from tfkge.ops.rows import as_int, scatter_add
from tfkge.ops.stored import gather_ids

_MAX_GROUP_BITS = 22


class FactTensors:
    """The facts and rules of a model. Every method takes int32 tensors of any common shape.

    A group is the answers of one (entity, relation) query. A span is a (start, count) range of
    `answers`.
    """

    def __init__(self, arrays: Mapping[str, tf.Tensor], num_relations: int) -> None:
        self.arrays, self.num_relations = arrays, num_relations

    def gather(self, name: str, indices: tf.Tensor) -> tf.Tensor:
        """Gathers from the array `name`, as int32."""
        return gather_ids(self.arrays, name, indices)

    def invert(self, relations: tf.Tensor) -> tf.Tensor:
        """Returns the reciprocals of `relations`."""
        return reciprocal(relations, self.num_relations)

    def get_group_range(self, entities: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """Returns the half-open range of each entity's groups."""
        return self.gather("first_groups", entities), self.gather("first_groups", entities + 1)

    def get_span(self, first: tf.Tensor, stop: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """Returns the span of the groups from `first` up to `stop`."""
        start = self.gather("group_starts", first)
        return start, self.gather("group_starts", stop) - start

    def get_edge_span(self, entities: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """Returns the span of all facts of each entity, whose count is its degree."""
        return self.get_span(*self.get_group_range(entities))

    def find_answer_span(
        self, entities: tf.Tensor, relations: tf.Tensor
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """Finds the span of each query's answers."""
        bits, groups = (2 * self.num_relations).bit_length(), self.get_group_range(entities)
        group, is_found = self._bisect("group_relations", *groups, relations, bits)
        return self.get_span(group, group + as_int(is_found))

    def contains(self, entities: tf.Tensor, relations: tf.Tensor, answers: tf.Tensor) -> tf.Tensor:
        """Tests whether each triple is a fact."""
        span = self.find_answer_span(entities, relations)
        return self.span_contains(*span, answers, _MAX_GROUP_BITS)

    def span_contains(
        self, start: tf.Tensor, count: tf.Tensor, targets: tf.Tensor, bits: int
    ) -> tf.Tensor:
        """Tests whether each target is among the first `2**bits` answers of its span."""
        return self._bisect("answers", start, start + count, targets, bits)[1]

    def gather_span(self, start: tf.Tensor, count: tf.Tensor, offsets: tf.Tensor) -> tf.Tensor:
        """Gathers the `[..., m]` answers at `[m]` `offsets` in each span, with -1 past its end."""
        mask = tf.minimum(tf.maximum(tf.expand_dims(count, -1) - offsets, 0), 1)
        return self.gather_answers(tf.expand_dims(start, -1) + offsets, mask)

    def gather_answers(self, indices: tf.Tensor, mask: tf.Tensor) -> tf.Tensor:
        """Gathers the answers at `indices` where `mask` is 1, and gives -1 where it is 0."""
        return (self.gather("answers", indices * mask) + 1) * mask - 1

    def with_entity(self, relations: tf.Tensor, answers: tf.Tensor) -> "FactTensors":
        """Returns a copy with the facts of one more entity, which has the next id.

        Args:
            relations: `[1, n]`, directed from that entity.
            answers: `[1, n]`, with -1 for padding.
        """
        width = answers.shape[1]
        relations = tf.where(answers >= 0, relations, 2 * self.num_relations)
        order = tf.math.top_k(tf.cast(-relations, tf.float32), width).indices[0]
        relations, answers = (tf.gather(x, order, axis=1) for x in (relations, answers))
        mask = as_int(answers >= 0)
        previous = tf.pad(relations + 1, [[0, 0], [1, 0]])[:, :-1]
        starts_group = tf.minimum(relations - previous + 1, 1) * mask
        group = tf.maximum(tf.cumsum(starts_group, axis=1) - 1, 0)
        sizes = scatter_add(group, mask, width)[0]
        # The new values replace the sentinel at the end of each array.
        groups, rows = self.arrays["first_groups"][-1:], self.arrays["group_starts"][-1:]
        suffixes = {
            "first_groups": tf.concat([groups, groups + tf.reduce_sum(starts_group, axis=1)], 0),
            "group_relations": scatter_add(group, relations * starts_group, width + 1)[0],
            "group_starts": rows + tf.cumsum(tf.pad(sizes, [[0, 1]])),
            "answers": tf.pad(tf.maximum(answers[0], 0), [[0, 1]]),
        }
        arrays = dict(self.arrays)
        for name in ("answer_slots", "edge_slots"):
            arrays[name] = tf.concat([tf.range(width), arrays[name] + width], axis=0)
        for name, suffix in suffixes.items():
            dtype = self.arrays[name].dtype
            suffix = suffix if dtype == tf.int32 else tf.cast(suffix + (dtype.min + 1), dtype)
            arrays[name] = tf.concat([self.arrays[name][:-1], suffix], axis=0)
        return FactTensors(arrays, self.num_relations)

    def _bisect(
        self, name: str, first: tf.Tensor, stop: tf.Tensor, targets: tf.Tensor, bits: int
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """Finds the last index of a sorted range with a value <= its target, and if it is equal."""
        index, last = first, tf.maximum(stop - 1, first)
        for bit in reversed(range(bits)):
            probe = tf.minimum(index + 2**bit, last)
            index = tf.where(self.gather(name, probe) <= targets, probe, index)
        return index, tf.equal(self.gather(name, index), targets) & (stop > first)
