"""Asks a model for the reasons of answers, and formats them. The model has selected them."""

import collections
import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from tfkge.data import Vocabulary
from tfkge.data.facts import to_forward_triples
from tfkge.features.reason_codes import format_reason
from tfkge.retrieval.tiles import parallel_map
from tfkge.serving.loaded_model import LoadedModel, make_query_inputs
from tfkge.serving.program import call_in_batches
from tfkge.serving.protocol import NO_ID
from tfkge.utils.tables import DescribedList

_OUTPUTS = "because", "confidences", "cases", "path_counts", "set_sizes", "truncated"
_ANSWERS_PER_CALL = 10  # fixed, because LiteRT plans its memory again for each new shape
_FORMAT_2_BATCH_SIZE = 4
_MIN_NOTE_RATIO, _MIN_NOTE_DIFFERENCE = 2, 0.25  # between a reason's figure and the probability
_NO_PATH_TEXT = "No path supports this."

Fact = Sequence[int]


class Reason(NamedTuple):
    """A group of paths that differ only in the entity next to the answer."""

    facts: list[Fact]  # of one of them, from head to tail
    confidence: float  # of their rule
    cases: int
    path_count: int = 1
    set_size: int = 0  # the number of entities that could take that position; 0 if unknown
    is_truncated: bool = False  # whether `path_count` is only a lower bound

    @property
    def is_anonymous(self) -> bool:
        """Whether the text omits the example, whose link is no neighbor of the query entity."""
        return len(self.facts) == 3 and self.path_count > 1


class Sentence(NamedTuple):
    """The text of one reason."""

    clauses: list[str]
    support: str  # the rule's figure, or "" if the clauses have their own

    def __str__(self) -> str:
        return "; ".join(filter(None, [", ".join(self.clauses), self.support])) + "."


class Explanation(DescribedList):
    """A cell of the column `because`.

    Attributes:
        sentences: those of the path reasons.
        remarks: the sentences after those: other reasons, and any note on the probability.
    """

    def __init__(self, items: list[dict], sentences: list[Sentence], remarks: list[str]) -> None:
        super().__init__(items, " ".join(map(str, [*sentences, *remarks])))
        self.sentences, self.remarks = sentences, remarks


def compute_reasons(
    model: LoadedModel, queries: np.ndarray
) -> list[tuple[list[Reason], Fact | None, list[list[int]]]]:
    """Finds the reasons of `[n, 3]` (entity, relation, answer).

    Returns:
        For each: the path reasons, any conflicting fact, and the codes of reasons from features.
    """
    program, num_relations = model.program, len(model.relations)
    if "explain_answers" not in program.signatures:  # format version 2 has single paths
        triples, names = to_forward_triples(queries, num_relations), _OUTPUTS[:3]
        outputs = call_in_batches(program, "explain", triples, _FORMAT_2_BATCH_SIZE, names)
        return [(reasons, None, []) for reasons in _parse_reasons(outputs)]

    rows = queries.tolist()
    answers: dict[tuple[int, int], dict[int, Any]] = collections.defaultdict(dict)
    for entity, relation, answer in rows:
        answers[entity, relation][answer] = None
    calls = [
        (query, ids[start : start + _ANSWERS_PER_CALL])
        for query, ids in zip(answers, map(list, answers.values()), strict=True)
        for start in range(0, len(ids), _ANSWERS_PER_CALL)
    ]

    def explain_answers(call: tuple[tuple[int, int], list[int]]) -> None:
        query, ids = call
        inputs = make_query_inputs(np.array([query]), num_relations)
        padded = ids + [NO_ID] * (_ANSWERS_PER_CALL - len(ids))
        outputs = program.call("explain_answers", **inputs, answers=[padded])
        reasons = _parse_reasons([outputs[name][: len(ids)] for name in _OUTPUTS])
        conflicts = [None if x[0] == NO_ID else x for x in outputs["conflicts"].tolist()]
        codes = outputs.get("feature_reasons", np.zeros((len(ids), 0, 4), np.int32)).tolist()
        codes = [[code for code in row if code[0] != NO_ID] for row in codes]
        answers[query].update(zip(ids, zip(reasons, conflicts, codes, strict=False), strict=True))

    parallel_map(explain_answers, calls)
    return [answers[entity, relation][answer] for entity, relation, answer in rows]


def format_name(vocabulary: Vocabulary, index: int) -> str:
    """Returns the display name of an id, followed by its label if the name does not identify it."""
    name, (label,) = vocabulary.readable(index), vocabulary.get_labels([index])
    return name if name == label or vocabulary.ids([name])[0] == index else f"{name} [{label}]"


class ReasonFormatter:
    """Formats facts and reasons with the labels and names of `model`, which it looks up once."""

    def __init__(self, model: LoadedModel) -> None:
        entities, relations = model.entities, model.relations
        self._model, self._relation_labels = model, relations.labels
        self._get_label = functools.cache(lambda index: entities.get_labels([index])[0])
        self._get_name = functools.cache(functools.partial(format_name, entities))
        self._get_relation_name = functools.cache(functools.partial(format_name, relations))

    def format_fact(self, fact: Fact, variable: int = NO_ID) -> str:
        """Formats a `fact` of three ids with display names, and the entity `variable` as X."""
        head, relation, tail = fact
        head_name = "X" if head == variable else self._get_name(head)
        tail_name = "X" if tail == variable else self._get_name(tail)
        return f"{head_name} {self._get_relation_name(relation)} {tail_name}"

    def format_feature_reason(self, query: Sequence[int], code: Sequence[int]) -> dict[str, str]:
        """Formats one of the codes of `compute_reasons`."""
        model, names = self._model, (self._model.entities.readable, self._get_name)
        assert model.feature_schema
        return format_reason(
            code, query[0], query[2], model.feature_schema, model.categories, *names
        )

    def format_reasons(
        self,
        query: Sequence[int],
        reasons: Sequence[Reason],
        conflict: Fact | None = None,
        probability: float | None = None,
        feature_reasons: Sequence[Mapping[str, str]] = (),
    ) -> Explanation:
        """Formats the reasons for one answer.

        Args:
            query: the ids of the entity, the relation or its reciprocal, and the answer.
            reasons: from `compute_reasons`.
            conflict: from `compute_reasons`.
            probability: of the answer. A note says why it is far from the reasons' figures.
            feature_reasons: items with a `feature` and a `text`, which follow the paths.
        """
        items = [self._make_item(reason) for reason in reasons]
        remarks = [x["text"] for x in feature_reasons]
        if not reasons and not feature_reasons:
            remarks.append(_NO_PATH_TEXT)
        elif note := self._format_note(reasons, conflict, probability):
            remarks.append(note)
            items[0]["note"] = note
        if conflict and items:
            items[0]["conflict"] = self._to_labels(conflict)
        sentences = self._format_sentences(query, reasons)
        return Explanation([*items, *map(dict, feature_reasons)], sentences, remarks)

    def _to_labels(self, fact: Fact) -> list[str]:
        return [self._get_label(fact[0]), self._relation_labels[fact[1]], self._get_label(fact[2])]

    def _make_item(self, reason: Reason) -> dict[str, Any]:
        facts = list(map(self._to_labels, reason.facts))
        item = {"facts": facts, "confidence": round(reason.confidence, 4), "cases": reason.cases}
        if reason.set_size:
            item |= {"path_count": reason.path_count, "set_size": reason.set_size}
            item["truncated"] = bool(reason.is_truncated)
        return item

    def _format_sentences(self, query: Sequence[int], reasons: Sequence[Reason]) -> list[Sentence]:
        """Writes a sentence for each group, and one for all the single paths of a rule."""
        by_rule: dict[object, list[Reason]] = {}
        for index, reason in enumerate(reasons):
            rule: object = index
            if reason.path_count == 1 and len(reasons) > 1:
                nodes = _list_nodes(query, reason)
                rule = tuple([(nodes.index(h), r, nodes.index(t)) for h, r, t in reason.facts])
            by_rule.setdefault(rule, []).append(reason)
        return [self._format_sentence(query, *group) for group in by_rule.values()]

    def _format_sentence(self, query: Sequence[int], reason: Reason, *others: Reason) -> Sentence:
        bound = "at least " if reason.is_truncated else ""
        if reason.is_anonymous:
            is_head_query = query[1] >= len(self._relation_labels)
            own, middle, last = reason.facts[::-1] if is_head_query else reason.facts
            link = last[0] if last[2] == query[2] else last[2]
            share = f"{bound}{reason.path_count:,} of the {reason.set_size:,} X"
            condition = f"and for {share} where {self.format_fact(middle, link)}"
            return Sentence([self.format_fact(own), condition, self.format_fact(last, link)], "")
        clauses = list(map(self.format_fact, reason.facts))
        if reason.path_count > 1:
            clauses[-1] += f" (likewise through {bound}{reason.path_count - 1:,} more)"
        elif others:
            nodes = _list_nodes(query, reason)
            alternatives = (
                " and ".join(
                    self._get_name(x)
                    for x, reference in zip(_list_nodes(query, other), nodes, strict=True)
                    if x != reference
                )
                for other in others
            )
            clauses[-1] += f" (likewise through {', or '.join(alternatives)})"
        return Sentence(clauses, f"held in {reason.confidence:.0%} of {reason.cases:,} cases")

    def _format_note(
        self, reasons: Sequence[Reason], conflict: Fact | None, probability: float | None
    ) -> str:
        """Says why `probability` is far from the highest figure of `reasons`, or returns ""."""
        if not reasons:
            return ""
        figure = max(x.path_count / x.set_size if x.is_anonymous else x.confidence for x in reasons)
        if conflict and figure > _MIN_NOTE_RATIO * (probability or 0.0):
            return f"But {self.format_fact(conflict)} already, and another is rare."
        if probability is None or abs(figure - probability) <= _MIN_NOTE_DIFFERENCE:
            return ""
        if figure > _MIN_NOTE_RATIO * probability:
            return "That is an average; on all the evidence, this answer is less likely."
        is_known = probability == 1
        if probability > _MIN_NOTE_RATIO * figure and not is_known:
            return "The probability rests on other evidence."
        return ""


def _parse_reasons(outputs: Sequence[np.ndarray]) -> list[list[Reason]]:
    """Converts the first three or all of the `_OUTPUTS` to a list for each answer."""
    return [
        [
            Reason([fact for fact in facts if fact[0] != NO_ID], *figures)
            for facts, *figures in zip(*columns, strict=True)
            if figures[0]
        ]
        for columns in zip(*(x.tolist() for x in outputs), strict=True)
    ]


def _list_nodes(query: Sequence[int], reason: Reason) -> list[int]:
    """Lists the two ends of the path of `reason`, and then the entities between them."""
    return list(dict.fromkeys([*query[::2], *(x for fact in reason.facts for x in fact[::2])]))
