"""Builds the flat int32 arrays that the path search reads: the fact index and the rule trie."""

import numpy as np

from tfkge.data.facts import FactIndex
from tfkge.reranking.mining import MAX_PATH_LENGTH, NO_STEP, Rules

CONFIDENCE_SCALE = 2**15 - 1  # a confidence is stored as an integer multiple of 1 / this

_MAX_DIRECT_LINKS = 8192  # of a hub, that are compared with the candidates
_RULE_COLUMNS = ("rule_relation", "rule_next", "rule_confidence", "rule_cases", "rule_priority")
_SCAN_WINDOW = 512


def build_fact_arrays(index: FactIndex, num_entities: int) -> dict[str, np.ndarray]:
    """Converts an `index` of facts and their reciprocals to two levels of compressed sparse rows.

    Entity `e` has the groups from `first_groups[e]` up to the next entity's, sorted by their
    `group_relations`. Group `g` has the sorted `answers` from `group_starts[g]` up to the next
    group's. `answer_slots` and `edge_slots` count up to the largest group and the largest degree.
    """
    first_groups = index.compute_entity_offsets(num_entities)
    degrees = np.diff(index.starts[first_groups])
    arrays = {
        "first_groups": first_groups,
        # Each ends in a sentinel, to which an empty range at the end may point.
        "group_relations": np.append(index.relations, 0),
        "group_starts": np.append(index.starts, index.starts[-1]),
        "answers": np.append(index.answers, 0),
        "answer_slots": np.arange(np.diff(index.starts).max()),
        "edge_slots": np.arange(min(degrees.max(), _MAX_DIRECT_LINKS)),
    }
    return {name: values.astype(np.int32) for name, values in arrays.items()}


def build_rule_trie(rules: Rules, num_relations: int) -> dict[str, np.ndarray]:
    """Stores `rules` as a double-array trie (Aoe 1989), in which a step costs one gather.

    A state stands for a query's relation and the steps so far. Its child by a relation is at slot
    `state + relation`, if that slot holds this relation. State 0 has no children.

    Returns:
        `rule_root`, the initial state of each of the `[2R]` relations, and for each slot:
        `rule_relation`, which leads to it, or -1 if it is empty; `rule_next`, the next state;
        `rule_confidence` and `rule_cases` of the rule that ends there, else 0; and
        `rule_priority`, the maximum confidence of the rules that pass through it.
    """
    allocator = _StateAllocator(2 * num_relations, MAX_PATH_LENGTH * len(rules.hits))
    table = {name: np.zeros(len(allocator.is_free_slot), np.int32) for name in _RULE_COLUMNS}
    table["rule_relation"][:] = NO_STEP
    root = np.zeros(2 * num_relations, np.int32)
    confidences = np.ceil(CONFIDENCE_SCALE * rules.confidences).astype(np.int32)
    states, parents = root, rules.relations[:, 0].astype(np.int64)
    for step in range(1, MAX_PATH_LENGTH + 1):
        is_active, is_final = rules.lengths >= step, rules.lengths == step
        relations = rules.relations[is_active, step]
        allocator.allocate(parents[is_active], relations, states)
        slots = parents[is_active] = states[parents[is_active]] + relations
        table["rule_relation"][slots] = relations
        table["rule_confidence"][parents[is_final]] = confidences[is_final]
        table["rule_cases"][parents[is_final]] = rules.cases[is_final].clip(max=2**31 - 1).round()
        np.maximum.at(table["rule_priority"], slots, confidences[is_active])
        states = table["rule_next"]
    return {"rule_root": root} | {name: column[: allocator.end] for name, column in table.items()}


class _StateAllocator:
    """Gives each parent, by first fit, a distinct state at which its children's slots are free."""

    def __init__(self, width: int, node_count: int) -> None:
        self.width, self.end = width, width
        self.is_free_slot = np.ones(16 * node_count + 64 * width + _SCAN_WINDOW, bool)
        self.is_free_state = np.arange(len(self.is_free_slot)) > 0

    def allocate(self, parents: np.ndarray, relations: np.ndarray, states: np.ndarray) -> None:
        """Writes into `states` those of `[n]` `parents`, whose children are `[n]` `relations`."""
        parents, relations = np.unique(np.stack([parents, relations]), axis=1)
        distinct, offsets, counts = np.unique(parents, return_index=True, return_counts=True)
        start, child_count = 0, None
        for index in np.argsort(-counts, kind="stable"):
            children = relations[offsets[index] : offsets[index] + counts[index]]
            if len(children) != child_count:  # fewer children may fit where more did not
                start, child_count = 0, len(children)
            while True:
                free = start + np.flatnonzero(self.is_free_state[start : start + _SCAN_WINDOW])
                if len(free := free[self.is_free_slot[free[:, None] + children].all(1)]):
                    break
                start += _SCAN_WINDOW
            states[distinct[index]] = state = free[0]
            self.is_free_state[state] = self.is_free_slot[state + children] = False
            self.end = max(self.end, state + self.width)
