"""Selects the reasons for a query's answers, from one path search for all of them.

A path is a prefix from the query entity, a *link* entity, and a last step to the answer. A reason
is the group of paths that differ only in their link. So it is the intersection of two sets: the
entities that a prefix reaches, and those that reach the answer by one relation. One product of
indicator matrices counts every such intersection, including the paths that a beam has no room for.
"""

from typing import NamedTuple

import numpy as np

from tfkge.backend import tf
from tfkge.ops.rows import as_float, as_int, batch_gather, scatter_add, scatter_max
from tfkge.reranking.config import SearchConfig
from tfkge.reranking.facts import FactTensors
from tfkge.reranking.index_arrays import CONFIDENCE_SCALE
from tfkge.reranking.mining import MAX_PATH_LENGTH
from tfkge.reranking.path_search import Groups, Paths, search_groups
from tfkge.reranking.shortlist import get_beams

_REASON_COUNT, _CANDIDATE_COUNT = 3, 12  # of an answer, after and before removing duplicates
_SHORT_PREFIX_PRIORITY = 20.0  # there are far more prefixes of two steps than of one
_MIN_CONFIDENCE = 0.01
_MIN_LONG_PATH_RATIO = 1.1  # of the confidence of a three-step path to that of any shorter one
_MIN_SCORE_RATIO = 0.25  # of a reason to the answer's best
_WEIGHT_SCALE = 2048  # above any count, so that a sum of weights stays in the fraction of a float
_MAX_CONFLICT_ANSWERS, _MAX_CONFLICT_RATE = 2, 0.25


class _Widths(NamedTuple):
    prefixes: int
    prefix_members: int  # of all the prefixes of a query
    scanned_relations: int  # of one answer
    suffixes: int  # the best of those
    suffix_members: int  # of all the suffixes of one answer
    links: int  # distinct entities that are on both sides, for all the answers of a query


_SPARSE_WIDTHS = _Widths(48, 1536, 32, 5, 320, 384)
_DENSE_WIDTHS = _Widths(80, 4096, 96, 8, 608, 1024)


class Reasons(NamedTuple):
    """The best groups of paths for each of `n = batch * k` answers. Padding is 0, or -1 for ids."""

    because: tf.Tensor  # [n, reasons, MAX_PATH_LENGTH, 3]: the facts of one path, from head to tail
    confidences: tf.Tensor  # [n, reasons]: of the rule, in the direction of the query
    cases: tf.Tensor  # [n, reasons]: the number of paths on which the rule was counted
    path_counts: tf.Tensor  # [n, reasons]: the number of paths in the group
    set_sizes: tf.Tensor  # [n, reasons]: the number of entities that the prefix reaches
    truncated: tf.Tensor  # [n, reasons]: 1 if `path_counts` is only a lower bound
    conflicts: tf.Tensor  # [n, 3]: a known fact that makes the answer unlikely


class _Prefixes(NamedTuple):
    """`[batch, prefixes]` walks from the query entity to `anchor` and on to a set of members."""

    start: tf.Tensor  # of the span of the members
    size: tf.Tensor
    state: tf.Tensor  # of the rule trie
    anchor: tf.Tensor  # the query entity, unless there are two steps
    first_relation: tf.Tensor  # to the anchor, or -1
    relation: tf.Tensor  # from the anchor, or -1 for the empty prefix


class _Suffixes(NamedTuple):
    """The last steps to `k` answers. Each has a row, and its members are the entities before it."""

    relation: tf.Tensor  # [batch, k, suffixes]
    is_truncated: tf.Tensor  # [batch, k, suffixes]: 1 if members are missing
    rows: tf.Tensor  # [batch, m]
    members: tf.Tensor  # [batch, m]; -1 for padding. A (row, member) pair may be repeated


def find_reasons(
    facts: FactTensors,
    search: SearchConfig,
    num_entities: int | tf.Tensor,
    entities: tf.Tensor,
    relations: tf.Tensor,
    answers: tf.Tensor,
) -> Reasons:
    """Finds the groups of paths that say most about each answer.

    Args:
        facts: the graph and its rules.
        search: the settings of the path search.
        num_entities: the number of stored entities, which is also the id of a new one.
        entities: `[batch]` query entities.
        relations: `[batch]` query relations or reciprocals.
        answers: `[batch, k]` ids, distinct in each row, or -1 for padding.
    """
    widths = _DENSE_WIDTHS if search.dense else _SPARSE_WIDTHS
    paths, groups = search_groups(facts, entities, relations, get_beams(search))
    origin, relation = tf.expand_dims(entities, 1), tf.expand_dims(relations, 1)
    targets = _mask_ids(answers, tf.not_equal(answers, origin))  # a simple path is no cycle
    prefixes = _select_prefixes(facts, origin, relation, paths[0], groups, widths.prefixes)
    prefix_rows, members = _expand_prefixes(facts, origin, prefixes, widths.prefix_members)
    suffixes = _select_suffixes(facts, num_entities, relation, targets, paths, widths)

    prefix_links, suffix_links, has_overflow = _number_links(
        members, suffixes.members, num_entities, widths.links
    )
    link_entities = scatter_max(prefix_links, members, widths.links)
    suffix_count = tf.shape(answers)[1] * widths.suffixes
    prefix_matrix = _make_indicators(prefix_rows, prefix_links, widths.prefixes, widths.links)
    suffix_matrix = _make_indicators(suffixes.rows, suffix_links, suffix_count, widths.links)
    weights = _weigh_links(facts, origin, link_entities, tf.reduce_sum(prefix_matrix, 1))
    # The integer part of a product counts the links, and its fraction sums their weights.
    values = tf.pad(1.0 + weights[:, 1:] * (1 / _WEIGHT_SCALE), [[0, 0], [1, 0]])
    # Halved values are below 1, so the minimum also ignores a repeated pair.
    suffix_matrix = tf.minimum(suffix_matrix, tf.expand_dims(values, 1) * 0.5)
    products = tf.matmul(suffix_matrix, prefix_matrix, transpose_b=True) * 2.0

    scores, *columns = _score_groups(facts, prefixes, suffixes, targets, products)
    indices, mask = _select_distinct(scores, columns[-1], prefixes)
    batch = tf.shape(answers)[0]
    offsets = tf.range(suffix_count, delta=widths.suffixes)[:, None] * widths.prefixes
    # From here on, tensors are [batch, k * reasons].
    indices, mask = (tf.reshape(x, [batch, -1]) for x in (indices + offsets, mask))
    rule, count = (batch_gather(tf.reshape(x, [batch, -1]), indices) for x in columns)
    suffix, prefix = indices // widths.prefixes, indices % widths.prefixes

    # The example is the path through the link with the greatest weight.
    shared = batch_gather(prefix_matrix, prefix) * batch_gather(suffix_matrix, suffix)
    link = batch_gather(link_entities, tf.argmax(shared, axis=-1, output_type=tf.int32))
    last_relation, is_truncated = (
        batch_gather(tf.reshape(x, [batch, -1]), suffix) for x in suffixes[:2]
    )
    is_truncated += has_overflow + batch_gather(_find_truncated(prefixes.size, widths), prefix)
    _, size, _, anchor, *steps = _gather_columns(prefixes, prefix)
    answer = batch_gather(answers, suffix // widths.suffixes)
    nodes = tf.stack([tf.tile(origin, [1, tf.shape(link)[1]]), anchor, link, answer], -1)
    steps = _mask_ids(tf.stack([*steps, last_relation], -1), tf.expand_dims(mask, -1))
    because = _make_facts(facts, nodes[..., :-1], steps, nodes[..., 1:])
    is_head_query = tf.reshape(relations >= facts.num_relations, [-1, 1, 1, 1])
    because = tf.where(is_head_query, tf.reverse(because, [2]), because)
    confidence, cases, count, size, is_truncated = (
        tf.reshape(x * mask, [-1, _REASON_COUNT])
        for x in (
            facts.gather("rule_confidence", rule),
            facts.gather("rule_cases", rule),
            as_int(count),
            size,
            as_int((is_truncated > 0) & (as_int(count) < size)),
        )
    )
    return Reasons(
        tf.reshape(because, [-1, _REASON_COUNT, MAX_PATH_LENGTH, 3]),
        as_float(confidence) * (1 / CONFIDENCE_SCALE),
        cases,
        count,
        size,
        is_truncated,
        tf.reshape(_find_conflicts(facts, origin, relation, answers), [-1, 3]),
    )


def _select_prefixes(
    facts: FactTensors,
    origin: tf.Tensor,
    relation: tf.Tensor,
    first_steps: Paths,
    groups: list[Groups],
    count: int,
) -> _Prefixes:
    """Selects the empty prefix, and then those of confident rules that have few members."""
    short, long = groups[:2]

    def concatenate(name: str, first_value: int) -> tf.Tensor:
        values = tf.concat([getattr(short, name), getattr(long, name)], 1)
        return tf.pad(values, [[0, 0], [1, 0]], constant_values=first_value)

    first_relations = batch_gather(first_steps.relation, long.parent)
    prefixes = _Prefixes(
        concatenate("start", 0),
        concatenate("size", 1),
        tf.concat([facts.gather("rule_root", relation), short.state, long.state], 1),
        tf.concat([origin, short.previous, long.previous], 1),
        tf.pad(first_relations, [[0, 0], [1 + short.size.shape[1], 0]], constant_values=-1),
        concatenate("relation", -1),
    )
    size = prefixes.size * tf.minimum(prefixes.state, 1)  # no rule continues from state 0
    priority = tf.concat([_SHORT_PREFIX_PRIORITY * short.priority, long.priority], 1)
    priority *= as_float(size[:, 1:]) / (as_float(size[:, 1:]) ** 1.25 + 1e-6)
    selected = tf.pad(tf.math.top_k(priority, count - 1).indices + 1, [[0, 0], [1, 0]])
    return _Prefixes(*_gather_columns(prefixes._replace(size=size), selected))


def _expand_prefixes(
    facts: FactTensors, origin: tf.Tensor, prefixes: _Prefixes, width: int
) -> tuple[tf.Tensor, tf.Tensor]:
    """Lists the `[batch, width]` (prefix, member) pairs that are simple paths; -1 for no member."""
    sizes = tf.minimum(prefixes.size, width // 2)
    rows, members = _expand_spans(facts, prefixes.start, sizes, width)
    is_new = tf.not_equal(members, origin) & tf.not_equal(
        members, batch_gather(prefixes.anchor, rows)
    )
    return rows, tf.concat([origin, _mask_ids(members, is_new)[:, 1:]], 1)


def _expand_spans(
    facts: FactTensors, starts: tf.Tensor, sizes: tf.Tensor, width: int
) -> tuple[tf.Tensor, tf.Tensor]:
    """Concatenates `[batch, n]` spans into `[batch, width]` span indices and answers, or -1.

    This takes one gather of that width fewer than `expand_counts` would.
    """
    ends = tf.cumsum(sizes, axis=1)
    boundaries = scatter_add(tf.minimum(ends, width), tf.ones_like(sizes), width + 1)
    completed = tf.cumsum(boundaries[:, :width], axis=1)
    rows = tf.minimum(completed, sizes.shape[1] - 1)
    indices = batch_gather(starts - ends + sizes, rows) + tf.range(width)
    return rows, facts.gather_answers(indices, as_int(tf.equal(rows, completed)))


def _find_truncated(sizes: tf.Tensor, widths: _Widths) -> tf.Tensor:
    """Returns 1 for each of `[batch, prefixes]` `sizes` that `_expand_prefixes` cuts, else 0."""
    width = widths.prefix_members
    return as_int((sizes > width // 2) | (tf.cumsum(tf.minimum(sizes, width // 2), 1) > width))


def _select_suffixes(
    facts: FactTensors,
    num_entities: int | tf.Tensor,
    relation: tf.Tensor,
    answers: tf.Tensor,
    paths: list[Paths],
    widths: _Widths,
) -> _Suffixes:
    """Selects the relations of each answer that end confident rules, and lists their members.

    A hub has too many members to list, so the last steps of the `paths` to it are added.
    """
    batch, k = tf.shape(answers)[0], tf.shape(answers)[1]
    stride, numbers = 2 * facts.num_relations, tf.range(1, k + 1)
    end, previous, last_relation, confidence = (
        tf.concat([getattr(x, name) for x in paths], 1)
        for name in ("end", "previous", "relation", "confidence")
    )
    # A key is a 1-based answer number, or 0 for any other entity, and a relation that leads to it.
    number_by_entity = scatter_max(answers + 1, numbers * as_int(answers >= 0), num_entities + 1)
    path_keys = batch_gather(number_by_entity, end + 1) * stride + last_relation
    key_count, key_offsets = (k + 1) * stride, numbers[:, None] * stride

    targets = tf.expand_dims(answers, -1)
    first, stop = facts.get_group_range(tf.maximum(targets, 0))
    group = first + tf.range(widths.scanned_relations)
    mask = as_int(group < stop * as_int(targets >= 0))
    group *= mask
    outward = facts.gather("group_relations", group)
    inward = facts.invert(outward)
    # The rules of the reciprocal query start with the steps that end those of this one.
    rule = tf.expand_dims(facts.gather("rule_root", facts.invert(relation)), -1) + outward
    has_rule = as_int(tf.equal(facts.gather("rule_relation", rule), outward))
    priority = as_float((has_rule * facts.gather("rule_priority", rule) + 1) * mask)
    found = batch_gather(scatter_max(path_keys, confidence, key_count), key_offsets + inward)
    priority += found * as_float(mask) * (10.0 * CONFIDENCE_SCALE)

    columns = tf.stack([group, inward, mask], -1)
    selected = tf.math.top_k(priority, widths.suffixes).indices
    group, inward, mask = tf.unstack(tf.gather(columns, selected, batch_dims=2), axis=-1)
    start, size = facts.get_span(group, group + mask)
    order = tf.math.top_k(-as_float(size), widths.suffixes).indices  # a hub's set goes last
    columns = tf.gather(tf.stack([start, size, inward], -1), order, batch_dims=2)
    start, size, inward = tf.unstack(columns, axis=-1)

    starts, sizes = (tf.reshape(x, [-1, widths.suffixes]) for x in (start, size))
    rows, members = _expand_spans(facts, starts, sizes, widths.suffix_members)
    members = _mask_ids(members, tf.not_equal(members, tf.reshape(answers, [-1, 1])))
    rows = tf.reshape(rows, [batch, -1, widths.suffix_members])
    rows += (numbers[:, None] - 1) * widths.suffixes

    keys, sizes = (tf.reshape(x, [batch, -1]) for x in (key_offsets + inward, size))
    row_numbers = tf.range(1, k * widths.suffixes + 1) * tf.minimum(sizes, 1)
    path_rows = batch_gather(scatter_add(keys, row_numbers, key_count), path_keys)
    return _Suffixes(
        inward,
        as_int(tf.cumsum(size, 2) > widths.suffix_members),
        tf.concat([tf.reshape(rows, [batch, -1]), tf.maximum(path_rows - 1, 0)], 1),
        tf.concat([tf.reshape(members, [batch, -1]), _mask_ids(previous, path_rows > 0)], 1),
    )


def _number_links(
    members: tf.Tensor, others: tf.Tensor, num_entities: int | tf.Tensor, width: int
) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
    """Numbers the entities that are in both `members` and `others`, from 1 to `width - 1`.

    Returns:
        The numbers of `members` and of `others`, with 0 for none, and `[batch, 1]` flags that are
        1 if the numbers ran out. The earlier of `members` have priority.
    """
    count = members.shape[1]
    keys = tf.range(count, 0, -1) * tf.minimum(members + 1, 1)
    key_by_entity = scatter_max(members + 1, keys, num_entities + 2)
    keys, other_keys = (batch_gather(key_by_entity, x + 1) for x in (members, others))
    is_link = scatter_max(other_keys, tf.minimum(other_keys, 1), count + 1)
    ranks = tf.cumsum(is_link, 1, reverse=True)
    numbers = ranks * is_link * as_int(ranks < width)
    has_overflow = as_int(ranks[:, :1] >= width)
    return batch_gather(numbers, keys), batch_gather(numbers, other_keys), has_overflow


def _weigh_links(
    facts: FactTensors, origin: tf.Tensor, entities: tf.Tensor, uses: tf.Tensor
) -> tf.Tensor:
    """Weighs each link by the fraction of its facts that a prefix `uses`, which discounts hubs."""
    degrees = as_float(tf.maximum(facts.get_edge_span(entities)[1], 1))
    return tf.minimum(tf.sqrt(uses / degrees) + as_float(tf.equal(entities, origin)), 1.0)


def _make_indicators(
    rows: tf.Tensor, columns: tf.Tensor, height: int | tf.Tensor, width: int
) -> tf.Tensor:
    """Counts `[batch, m]` (row, column) pairs into `[batch, height, width]`."""
    cells = scatter_add(rows * width + columns, tf.ones_like(rows, tf.float32), height * width)
    return tf.reshape(cells, [-1, height, width])


def _score_groups(
    facts: FactTensors,
    prefixes: _Prefixes,
    suffixes: _Suffixes,
    answers: tf.Tensor,
    products: tf.Tensor,
) -> list[tf.Tensor]:
    """Returns the `[batch, k, pairs]` score, rule and product of each (suffix, prefix) pair.

    The score is the rule's confidence, times the root of the links' total weight, over the fourth
    root of the prefix's size. That favors many shared links, and discounts a hub at either step.
    """
    suffix_count, prefix_count = suffixes.relation.shape[2], prefixes.size.shape[1]
    shape = [tf.shape(answers)[0], -1, suffix_count, prefix_count]
    products = tf.reshape(products, shape)
    counts, relation = tf.floor(products), tf.expand_dims(suffixes.relation, -1)
    _, size, state, anchor, first_relation, _ = (
        tf.reshape(x, [-1, 1, 1, prefix_count]) for x in prefixes
    )
    rule = state + relation
    confidence = facts.gather("rule_confidence", rule)
    confidence *= as_int(tf.equal(facts.gather("rule_relation", rule), relation))
    is_simple = as_float(tf.not_equal(anchor, tf.reshape(answers, [shape[0], -1, 1, 1])))
    confidence = as_float(confidence) * tf.minimum(counts, is_simple)
    is_long = as_float(first_relation >= 0)
    best_short = tf.reduce_max(confidence * (1.0 - is_long), axis=[2, 3], keepdims=True)
    threshold = _MIN_LONG_PATH_RATIO * best_short * is_long
    confidence *= as_float(confidence > tf.maximum(threshold, _MIN_CONFIDENCE * CONFIDENCE_SCALE))
    scores = confidence * tf.sqrt((products - counts) * tf.math.rsqrt(as_float(size) + 1.0))
    shape = [shape[0], -1, suffix_count * prefix_count]
    return [tf.reshape(x, shape) for x in (scores, rule, products)]


def _select_distinct(
    scores: tf.Tensor, products: tf.Tensor, prefixes: _Prefixes
) -> tuple[tf.Tensor, tf.Tensor]:
    """Returns the `[batch, k, reasons]` indices of the best groups, and a mask of 1 for each.

    A mirrored or parallel relation repeats a reason. So of the groups of three steps through one
    anchor, or the shorter ones with the same links, which have equal `products`, only one is kept.
    """
    scores, indices = tf.math.top_k(scores, _CANDIDATE_COUNT)
    anchor, first_relation = _gather_columns(
        (prefixes.anchor, prefixes.first_relation), indices % prefixes.size.shape[1]
    )
    products = tf.gather(products, indices, batch_dims=2)
    keys = tf.where(first_relation >= 0, -1 - anchor, as_int(products * 2.0**20))
    is_equal = as_float(tf.equal(tf.expand_dims(keys, 3), tf.expand_dims(keys, 2)))
    repeats = tf.reduce_sum(is_equal * np.tri(_CANDIDATE_COUNT, k=-1, dtype=np.float32), 3)
    scores, order = tf.math.top_k(scores * (1.0 - tf.minimum(repeats, 1.0)), _REASON_COUNT)
    mask = as_int(scores > _MIN_SCORE_RATIO * scores[..., :1])
    return tf.gather(indices, order, batch_dims=2), mask


def _find_conflicts(
    facts: FactTensors, origin: tf.Tensor, relation: tf.Tensor, answers: tf.Tensor
) -> tf.Tensor:
    """Finds a known fact that either end has in place of each answer, where a further one is rare.

    Returns:
        `[batch, k, 3]` facts, or -1. There are none without the array `answer_rates`.
    """
    if "answer_rates" not in facts.arrays:
        return tf.stack([tf.minimum(answers, -1)] * 3, -1)
    multiples = [1, tf.shape(answers)[1]]
    ends = tf.stack([tf.tile(origin, multiples), tf.maximum(answers, 0)], -1)
    relations = tf.stack([tf.tile(x, multiples) for x in (relation, facts.invert(relation))], -1)
    start, count = facts.find_answer_span(ends, relations)
    first, last = (facts.gather("answers", x) for x in (start, tf.maximum(start + count - 1, 0)))
    others = tf.reverse(ends, [2])
    table = facts.arrays["answer_rates"]
    cells = relations * table.shape[1] + tf.minimum(count, _MAX_CONFLICT_ANSWERS)
    rates = tf.gather(tf.reshape(table, [-1]), cells)
    is_conflict = (count > 0) & (count <= _MAX_CONFLICT_ANSWERS) & (rates < _MAX_CONFLICT_RATE)
    is_conflict &= tf.not_equal(first, others) & tf.not_equal(last, others)
    relations = _mask_ids(relations, is_conflict & tf.expand_dims(answers >= 0, -1))
    of_entity, of_answer = tf.unstack(_make_facts(facts, ends, relations, first), axis=2)
    return tf.where(of_entity >= 0, of_entity, of_answer)


def _make_facts(
    facts: FactTensors, starts: tf.Tensor, relations: tf.Tensor, ends: tf.Tensor
) -> tf.Tensor:
    """Converts `[...]` directed steps to `[..., 3]` facts. The relation -1 gives a row of -1."""
    is_reciprocal = relations >= facts.num_relations
    heads, tails = tf.where(is_reciprocal, ends, starts), tf.where(is_reciprocal, starts, ends)
    triples = tf.stack([heads, relations % facts.num_relations, tails], -1)
    return _mask_ids(triples, tf.expand_dims(relations >= 0, -1))


def _mask_ids(ids: tf.Tensor, mask: tf.Tensor) -> tf.Tensor:
    """Keeps `ids` where `mask` is true or 1, and gives -1 elsewhere."""
    return (ids + 1) * as_int(mask) - 1


def _gather_columns(columns: tuple[tf.Tensor, ...], indices: tf.Tensor) -> list[tf.Tensor]:
    """Applies `batch_gather` to each of the `[batch, n]` `columns`."""
    return [batch_gather(x, indices) for x in columns]
