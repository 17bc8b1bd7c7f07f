"""Beam search from a query's entity along the facts that match a rule.

Fixed beam widths bound the work, even at a hub. When a beam is full, the steps of the most
confident rules have priority.
"""

from collections.abc import Sequence
from typing import NamedTuple

from tfkge.backend import tf
from tfkge.ops.rows import as_float, as_int, batch_gather, expand_counts
from tfkge.reranking.facts import FactTensors
from tfkge.reranking.index_arrays import CONFIDENCE_SCALE

_TARGET_SEARCH_BITS = 12  # a step to over 4,096 entities says little about any one


class BeamConfig(NamedTuple):
    """The widths of one step of the search."""

    scanned_groups: int  # groups of facts that are looked up in the rule trie
    expanded_groups: int  # the best of those
    paths: int = 0  # 0 for a last step to a target, where a group gives at most one path


class Paths(NamedTuple):
    """`[batch, beam width]` simple paths of one length, by descending priority."""

    end: tf.Tensor  # the entity reached; -1 for padding
    previous: tf.Tensor  # the entity before it
    parent: tf.Tensor  # the index of the path, one step shorter, that this one extends
    relation: tf.Tensor  # of the last step
    rule: tf.Tensor  # the slot of the rule trie that it has reached
    state: tf.Tensor  # of the rule trie; 0 if no rule continues from here
    confidence: tf.Tensor  # of its rule; 0 if it is only the prefix of one
    probability: tf.Tensor  # that a random walk along the same relations takes this path


class Groups(NamedTuple):
    """`[batch, expanded_groups]` sets of paths that differ only in their last entity."""

    start: tf.Tensor  # of the span of those entities
    size: tf.Tensor  # of that span, however few of them the beam holds; 0 for padding
    priority: tf.Tensor  # float: the maximum confidence of the rules that start with these steps
    previous: tf.Tensor  # this field and the following are those of `Paths`
    parent: tf.Tensor
    relation: tf.Tensor
    state: tf.Tensor


def search_paths(
    facts: FactTensors,
    entities: tf.Tensor,
    relations: tf.Tensor,
    beams: Sequence[BeamConfig],
    targets: tf.Tensor | None = None,
) -> list[Paths]:
    """Finds the paths that support an answer to each query.

    Args:
        facts: the graph and its rules.
        entities: `[batch]`, where the paths start.
        relations: `[batch]`, which select the rules.
        beams: the widths of each step, up to three.
        targets: `[batch, 1]`, the only entities that a step with `paths=0` may reach.

    Returns:
        The `Paths` of each length.
    """
    return search_groups(facts, entities, relations, beams, targets)[0]


def search_groups(
    facts: FactTensors,
    entities: tf.Tensor,
    relations: tf.Tensor,
    beams: Sequence[BeamConfig],
    targets: tf.Tensor | None = None,
) -> tuple[list[Paths], list[Groups]]:
    """Runs `search_paths`, and also returns the `Groups` that each step expanded."""
    start = tf.expand_dims(entities, 1)
    state = tf.expand_dims(facts.gather("rule_root", relations), 1)
    ones = tf.ones_like(start, tf.float32)
    paths = [Paths(start, start, start, start, start, state, ones, ones)]
    groups: list[Groups] = []
    for beam in beams:
        extended, expanded = _extend_paths(facts, paths[-1], start, targets, beam, not groups)
        paths.append(extended)
        groups.append(expanded)
    return paths[1:], groups


def _extend_paths(
    facts: FactTensors,
    paths: Paths,
    origin: tf.Tensor,
    targets: tf.Tensor | None,
    beam: BeamConfig,
    is_first: bool,
) -> tuple[Paths, Groups]:
    """Adds one step. The first also takes facts with no rule, because other features read them."""
    width = min(paths.end.shape[1], beam.scanned_groups // 2)
    state = paths.state[:, :width]
    first, stop = facts.get_group_range(tf.maximum(paths.end[:, :width], 0))
    counts = stop - first if is_first else (stop - first) * tf.minimum(state, 1)
    parent, offset, mask = expand_counts(counts, beam.scanned_groups)
    group = (batch_gather(first, parent) + offset) * mask
    relation = facts.gather("group_relations", group)
    rule = batch_gather(state, parent) + relation
    has_rule = as_int(tf.equal(facts.gather("rule_relation", rule), relation)) * mask
    priority = has_rule * facts.gather("rule_priority", rule)

    priority = as_float(priority + mask if is_first else priority)
    priority, selected = tf.math.top_k(priority, beam.expanded_groups)
    parent, group, relation, rule, has_rule = (
        batch_gather(x, selected) for x in (parent, group, relation, rule, has_rule)
    )
    start, size = facts.get_span(group, group + 1)
    confidence = as_float(facts.gather("rule_confidence", rule) * has_rule) * (1 / CONFIDENCE_SCALE)
    probability = batch_gather(paths.probability, parent) / as_float(tf.maximum(size, 1))
    state = facts.gather("rule_next", rule) * has_rule
    previous, second_previous = (batch_gather(x, parent) for x in (paths.end, paths.previous))
    size *= as_int(priority > 0)
    groups = Groups(start, size, priority, previous, parent, relation, state)

    columns = [second_previous, previous, parent, relation, rule, state, confidence, probability]
    if beam.paths:
        source, offset, mask = expand_counts(tf.minimum(size, beam.paths // 4), beam.paths)
        end = facts.gather("answers", batch_gather(start, source) * mask + offset)
        columns = [batch_gather(x, source) for x in columns]
    else:
        end, mask = targets, as_int(facts.span_contains(start, size, targets, _TARGET_SEARCH_BITS))
    mask *= as_int(
        tf.not_equal(end, columns[1]) & tf.not_equal(end, columns[0]) & tf.not_equal(end, origin)
    )
    extended = Paths((end + 1) * mask - 1, *columns[1:])
    return extended._replace(state=extended.state * mask), groups
