"""The selection of reasons, against set intersections in Python."""

import numpy as np
import pytest
from synthetic import ENTITIES, RELATIONS, list_answers, make_random_graph

from tfkge.backend import tf
from tfkge.data.facts import FactIndex, reciprocal
from tfkge.reranking import explanations
from tfkge.reranking.answer_rates import compute_answer_rates
from tfkge.reranking.config import SearchConfig
from tfkge.reranking.evidence import Evidence
from tfkge.reranking.facts import FactTensors
from tfkge.reranking.index_arrays import build_fact_arrays


def find_reasons(facts, queries, answers, dense=False):
    """Returns the reasons as arrays, and each rule's (confidence, cases)."""
    facts = np.array(facts, np.int32)
    sizes = max(ENTITIES, facts.max() + 1), RELATIONS
    evidence, index = Evidence.from_facts(facts, *sizes), FactIndex.from_triples(facts, RELATIONS)
    arrays = evidence.arrays | build_fact_arrays(index, sizes[0])
    arrays["answer_rates"] = compute_answer_rates(index, *sizes)
    tensors = FactTensors(tf.nest.map_structure(tf.constant, arrays), RELATIONS)
    inputs = (tf.constant(x, tf.int32) for x in (*np.transpose(queries), answers))
    reasons = explanations.find_reasons(tensors, SearchConfig(dense), sizes[0], *inputs)
    rules = evidence.rules
    keys = (tuple(x[x >= 0].tolist()) for x in rules.relations)
    figures = dict(zip(keys, zip(rules.confidences, rules.cases, strict=True), strict=True))
    return tf.nest.map_structure(np.array, reasons), figures


def list_steps(path):
    return [fact for fact in path.tolist() if fact[0] >= 0]


@pytest.mark.parametrize("is_narrow", [False, True])
def test_groups_are_simple_paths_with_their_counts_and_directed_rules(is_narrow, monkeypatch):
    if is_narrow:
        widths = explanations._Widths(48, 64, 32, 5, 8, 16)
        monkeypatch.setattr(explanations, "_SPARSE_WIDTHS", widths)
    facts = np.concatenate([make_random_graph(triples=300).all_triples(), [[2, 1, 2], [3, 0, 3]]])
    queries = [(entity, entity % (2 * RELATIONS)) for entity in range(12)]
    reasons, rules = find_reasons(facts, queries, [[*range(ENTITIES), -1]] * len(queries))
    rows = np.argwhere(reasons.confidences > 0)
    assert len(rows) > 300 and reasons.path_counts.max() > 2
    assert reasons.truncated.any() == is_narrow
    assert (reasons.because[reasons.confidences == 0] == -1).all()
    for row, column in rows:
        (entity, relation), answer = queries[row // (ENTITIES + 1)], row % (ENTITIES + 1)
        because, confidence, cases, count, size, truncated = (x[row, column] for x in reasons[:6])
        nodes, steps = [entity], []
        for head, step, tail in list_steps(because)[:: 1 if relation < RELATIONS else -1]:
            steps.append(step if head == nodes[-1] else step + RELATIONS)
            nodes.append(tail if head == nodes[-1] else head)
            assert nodes[-1] in list_answers(facts, nodes[-2], steps[-1])
        assert nodes[-1] == answer and len(set(nodes)) == len(nodes)
        assert (confidence, cases) == pytest.approx(rules[relation, *steps], abs=1e-4)
        if len(steps) > 1:
            members = set(list_answers(facts, nodes[-3], steps[-2]))
            links = members & set(list_answers(facts, answer, reciprocal(steps[-1], RELATIONS)))
            expected = len(links - {entity, nodes[-3], answer})
            assert size == len(members) and (count <= expected if truncated else count == expected)


def test_specific_anchor_and_link_outrank_hubs():
    drug, hub_drug, similar_drug, hub_target, target, answer = range(6)
    facts = [(drug, 0, hub_target), (drug, 0, target)]
    facts += [(x, 0, y) for x in (hub_drug, similar_drug) for y in (target, answer)]
    facts += [(x, 0, hub_target) for x in (hub_drug, *range(10, 50))]
    facts += [(x, 0, answer) for x in (10, 11, 12)] + [(hub_drug, 0, y) for y in range(50, 70)]
    reasons, _ = find_reasons(facts, [(drug, 0)], [[answer]], dense=True)
    expected = [[drug, 0, target], [similar_drug, 0, target], [similar_drug, 0, answer]]
    assert list_steps(reasons.because[0, 0]) == expected
    assert reasons.path_counts[0].tolist() == [2, 4, 0]


def test_path_to_a_hub_and_conflicts_at_either_end():
    """Cities are in (0) countries and in (1) a continent. A country has one capital (2)."""
    continent, countries, cities = 0, range(1, 41), range(41, 841)
    facts = [(city, 0, 1 + city % 40) for city in cities]
    facts += [(x, 1, continent) for x in (*countries, *cities[:-1])]
    facts += [(1 + city % 40, 2, city) for city in cities[:40]]
    queries = [(840, 1), (1, 2), (840, 2 + RELATIONS), (1, 2)]
    reasons, _ = find_reasons(facts, queries, [[continent], [840], [1], [80]])
    assert list_steps(reasons.because[0, 0]) == [[840, 0, 1], [1, 1, continent]]
    assert reasons.conflicts.tolist() == [[-1] * 3, [1, 2, 80], [1, 2, 80], [-1] * 3]


def test_mirrored_facts_give_one_reason():
    pairs = [(x, y) for x in range(12) for y in range(12) if x != y and x // 4 == y // 4]
    facts = [(x, 0, y) for x, y in pairs] + [(x, 1, 20 + x // 4) for x in range(1, 12)]
    reasons, _ = find_reasons(facts, [(0, 1)], [[20]])
    lengths = [len(list_steps(path)) for path in reasons.because[0]]
    assert lengths.count(2) == 1 and reasons.path_counts[0, lengths.index(2)] == 3
