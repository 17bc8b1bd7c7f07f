"""The column `because`, from fake paths."""

import io
import json

import numpy as np
import pytest
from synthetic import RELATIONS, make_fake_model, make_random_graph, make_random_table

from tfkge import Predictor
from tfkge.data import Vocabulary
from tfkge.inference.reasons import Reason, ReasonFormatter, compute_reasons

GRAPH, NO_FACT = make_random_graph(), [-1, -1, -1]


def explain_triple(paths, confidences, **overrides):
    """Explains (e1, r0, e2) with a model of format version 2 that returns these three `paths`."""
    model = make_fake_model(make_random_table(), GRAPH, **overrides)
    model.program.signatures.append("explain")
    model.program.explain = lambda triples: {
        "because": np.array([[path + [NO_FACT] * (3 - len(path)) for path in paths]]),
        "confidences": np.float32([confidences]),
        "cases": np.array([[1100] * 3]),
    }
    return Predictor(model).predict("e1", "r0", "e2", explain=True)


def format_table(table, format):
    stream = io.StringIO()
    table.write(stream, format)
    return stream.getvalue()


def test_paths_are_grouped_by_rule_in_text_but_not_in_json():
    paths = [[[1, 1, via], [2, 2, via]] for via in (5, 6, 7)]
    table = explain_triple(paths, [0.97] * 3)
    sentence = "e1 r1 e5, e2 r2 e5 (likewise through e6, or e7); held in 97% of 1,100 cases."
    assert format_table(table, "tsv").endswith(f"\t{sentence}\n")
    assert format_table(table, "csv").endswith(f',"{sentence}"\n')
    assert str(table).endswith(sentence)
    assert json.loads(format_table(table, "jsonl"))["because"] == [
        {"facts": [["e1", "r1", via], ["e2", "r2", via]], "confidence": 0.97, "cases": 1100}
        for via in ("e5", "e6", "e7")
    ]


def test_grouping_respects_direction_and_lists_differing_entities():
    paths = [
        [[1, 1, 5], [5, 1, 6], [6, 2, 2]],
        [[5, 1, 1], [5, 1, 6], [6, 2, 2]],
        [[1, 1, 5], [5, 1, 8], [8, 2, 2]],
    ]
    assert str(explain_triple(paths, [0.5] * 3)["because"][0]) == (
        "e1 r1 e5, e5 r1 e6, e6 r2 e2 (likewise through e8); held in 50% of 1,100 cases. "
        "e5 r1 e1, e5 r1 e6, e6 r2 e2; held in 50% of 1,100 cases."
    )


def test_text_uses_display_names_and_json_uses_labels():
    entities = Vocabulary(GRAPH.entities.labels, names=[f"=N{i}" for i in range(30)])
    table = explain_triple([[[2, 1, 1]], [], []], [0.5, 0, 0], entities=entities)
    assert "\"'=N2 r1 =N1; held" in format_table(table, "csv")
    assert table["because"][0][0]["facts"] == [["e2", "r1", "e1"]]


def test_answer_without_paths_has_placeholder_text():
    table = explain_triple([[], [], []], [0, 0, 0])
    assert format_table(table, "tsv").endswith("\tNo path supports this.\n")
    assert json.loads(format_table(table, "jsonl"))["because"] == []


def format_reasons(query, reasons, *arguments, **overrides):
    model = make_fake_model(make_random_table(), GRAPH, **overrides)
    return ReasonFormatter(model).format_reasons(query, reasons, *arguments)


def test_three_step_group_omits_its_link_from_text_but_not_from_json():
    reason = Reason([[1, 0, 5], [6, 0, 5], [6, 0, 2]], 0.18, 1100, 61, 120)
    cell = format_reasons([1, 0, 2], [reason])
    assert str(cell) == "e1 r0 e5, and for 61 of the 120 X where X r0 e5, X r0 e2."
    facts = [["e1", "r0", "e5"], ["e6", "r0", "e5"], ["e6", "r0", "e2"]]
    counts = {"cases": 1100, "path_count": 61, "set_size": 120, "truncated": False}
    assert cell == [{"facts": facts, "confidence": 0.18, **counts}]
    cell = format_reasons([2, RELATIONS, 1], [reason._replace(is_truncated=True)])
    assert str(cell) == "e6 r0 e2, and for at least 61 of the 120 X where e6 r0 X, e1 r0 X."


def test_two_step_group_counts_its_other_links():
    cell = format_reasons([1, 0, 2], [Reason([[1, 1, 5], [5, 2, 2]], 0.27, 90, 3, 4)])
    assert str(cell) == "e1 r1 e5, e5 r2 e2 (likewise through 2 more); held in 27% of 90 cases."


def test_shared_names_are_followed_by_labels():
    names = [{1: "mixture", 5: "mixture", 2: "blend"}.get(i, "") for i in range(30)]
    entities = Vocabulary(GRAPH.entities.labels, names=names)
    cell = format_reasons([1, 0, 2], [Reason([[1, 1, 5], [5, 2, 2]], 0.5, 9)], entities=entities)
    assert str(cell).startswith("mixture [e1] r1 mixture [e5], mixture [e5] r2 blend;")


@pytest.mark.parametrize(
    ("confidence", "probability", "conflict", "expected"),
    [
        (0.97, 0.02, [1, 0, 7], "But e1 r0 e7 already, and another is rare."),
        (0.97, None, [1, 0, 7], "But e1 r0 e7 already, and another is rare."),
        (0.97, 0.02, None, "That is an average; on all the evidence, this answer is less likely."),
        (0.05, 0.9, None, "The probability rests on other evidence."),
        (0.97, 0.9, [1, 0, 7], None),
        (0.18, 0.05, None, None),
        (0.05, 1.0, None, None),
    ],
)
def test_note_explains_a_figure_far_from_the_probability(
    confidence, probability, conflict, expected
):
    cell = format_reasons([1, 0, 2], [Reason([[2, 1, 1]], confidence, 9)], conflict, probability)
    assert cell[0].get("note") == expected
    assert str(cell).endswith(f"cases. {expected}" if expected else "cases.")
    assert cell[0].get("conflict") == (conflict and ["e1", "r0", "e7"])


def test_each_query_is_searched_once_for_every_ten_distinct_answers():
    model, calls = make_fake_model(make_random_table(), GRAPH), []

    def explain_answers(entities, relations, directions, answers):
        calls.append(answers)
        because = np.full((10, 1, 1, 3), [entities[0], relations[0] + 10 * directions[0], 0])
        because[:, 0, 0, 2] = answers[0]
        names = "confidences", "cases", "path_counts", "set_sizes", "truncated"
        figures = dict.fromkeys(names, np.ones((10, 1), int))
        return figures | {"because": because, "conflicts": np.full((10, 3), -1)}

    model.program.signatures.append("explain_answers")
    model.program.explain_answers = explain_answers
    queries = [[1, 0, x] for x in range(12)] + [[2, RELATIONS, 4], [1, 0, 3]]
    results = compute_reasons(model, np.array(queries))
    assert [x[0].facts[0] for x, *_ in results] == [*queries[:12], [2, 10, 4], [1, 0, 3]]
    assert len(calls) == 3
