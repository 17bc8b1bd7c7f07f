"""The report's examples: the best rules, and explained answers to some validation queries."""

import collections
from typing import NamedTuple

import numpy as np

from tfkge.data import Graph
from tfkge.data.facts import FactIndex, isin_rows
from tfkge.inference.columns import make_explanation_column
from tfkge.inference.pipeline import Pipeline
from tfkge.inference.reasons import Explanation
from tfkge.reranking.index_arrays import CONFIDENCE_SCALE
from tfkge.reranking.mining import NO_STEP, Rules
from tfkge.storage.run_model import RunModel

MAX_RULES, MAX_RULES_PER_RELATION = 12, 2
STEP_DISCOUNT = 0.6  # a long rule is mostly a detour of a short one
SAMPLE_COUNT, ANSWERS_PER_SAMPLE = 6, 5


class Rule(NamedTuple):
    """X has `relation` to Y if `path` links them."""

    relation: int
    path: list[tuple[str, int, str]]  # with variable names for entities
    confidence: float
    cases: int


class Answer(NamedTuple):
    entity: int
    score: float
    probability: float | None
    is_held_out: bool
    explanation: Explanation | None  # only for the first answer and the held-out ones


class Sample(NamedTuple):
    fact: list[int]  # held out; its tail is asked for
    rank: float  # of that tail, in the list that `answers` starts
    answers: list[Answer]


def select_rules(rules: Rules, num_relations: int) -> list[Rule]:
    """Selects short rules of high confidence and support, a few per relation."""
    rules = rules.take(rules.relations[:, 0] < num_relations)  # the others are their reciprocals
    lengths = (rules.relations[:, 1:] != NO_STEP).sum(1)
    priorities = rules.confidences * np.log1p(rules.hits) * STEP_DISCOUNT**lengths
    confidences = np.ceil(CONFIDENCE_SCALE * rules.confidences) / CONFIDENCE_SCALE  # as in reasons
    selected: list[Rule] = []
    counts: collections.Counter[int] = collections.Counter()
    for row in np.argsort(-priorities, kind="stable"):
        relation, *steps = rules.relations[row, : 1 + lengths[row]].tolist()
        counts[relation] += 1
        if counts[relation] <= MAX_RULES_PER_RELATION:
            variables = ["X", *"ABCDEFGH"[: len(steps) - 1], "Y"]
            path = [
                (start, step, end) if step < num_relations else (end, step - num_relations, start)
                for start, step, end in zip(variables, steps, variables[1:], strict=False)
            ]
            selected.append(Rule(relation, path, confidences[row], round(rules.cases[row])))
        if len(selected) == MAX_RULES:
            break
    return sorted(selected, key=lambda rule: -rule.confidence)


def predict_samples(model: RunModel, graph: Graph) -> list[Sample]:
    """Answers one random validation triple of each of the most frequent relations.

    `model` must know the training facts alone.
    """
    facts = np.random.default_rng(0).permutation(graph.valid)
    _, firsts, sizes = np.unique(facts[:, 1], return_index=True, return_counts=True)
    order = [*firsts[np.argsort(-sizes, kind="stable")], *range(min(len(facts), SAMPLE_COUNT))]
    facts, pipeline = (
        facts[list(dict.fromkeys(order))[:SAMPLE_COUNT]],
        Pipeline(model, out_of_fold=True),
    )
    best = pipeline.select_top_k(
        facts[:, :2], ANSWERS_PER_SAMPLE, pipeline.get_known_index(facts[:, 0])
    )
    samples, recorded = [], graph.train[np.isin(graph.train[:, 0], facts[:, 0])]
    for fact in facts:
        # Unlike a filtered rank, this one counts the other held-out answers, as the list does.
        excluded = FactIndex.from_triples(np.vstack([recorded, fact]), len(graph.relations))
        samples.append(Sample(fact.tolist(), pipeline.compute_ranks(fact[None], excluded)[0], []))
    if not len(best.answer):
        return samples
    triples = np.column_stack([facts[best.query, :2], best.answer])
    probabilities, is_held_out = (
        pipeline.compute_list_probabilities(facts[:, :2], best),
        isin_rows(triples, graph.valid),
    )
    explanations: dict[int, Explanation] = {}
    if model.evidence:
        rows = np.flatnonzero(is_held_out | (np.diff(best.query, prepend=-1) > 0))
        selected = None if probabilities is None else probabilities[rows]
        cells = make_explanation_column(pipeline, triples[rows], selected)["because"]
        explanations = dict(zip(rows.tolist(), cells, strict=True))
    for row, (query, entity, score) in enumerate(zip(*best, strict=True)):
        probability = None if probabilities is None else probabilities[row]
        answer = Answer(entity, score, probability, is_held_out[row], explanations.get(row))
        samples[query].answers.append(answer)
    return samples
