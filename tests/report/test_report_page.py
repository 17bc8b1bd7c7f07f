"""The report's content, compared with the run's files and its answers in Python."""

import dataclasses
import json
import re
import shutil
from html.parser import HTMLParser
from pathlib import Path
from xml.etree.ElementTree import TreeBuilder

import numpy as np
import pytest
from scipy.stats import binomtest

from tfkge.data import Graph, Vocabulary
from tfkge.inference.evaluation import evaluate
from tfkge.inference.pipeline import Pipeline
from tfkge.models.link_model import LinkModel
from tfkge.report import Stop, write_report
from tfkge.report.verdict import describe_accuracy
from tfkge.storage import Run
from tfkge.storage.run_model import RunModel
from tfkge.workflows.conversion import convert_run, import_model

FIXTURES = Path(__file__).parents[1] / "fixtures"
pytestmark = pytest.mark.slow
MARKUP_NAMES = ["</title><script>alert(1)</script>", '"><img src=x>', "{{ 7 * 7 }}", "W" * 90]
FIND_SCROLLING_ELEMENTS = """all => all
    .filter(x => x.scrollWidth > x.clientWidth || x.scrollHeight > x.clientHeight)
    .map(x => x.closest("section").id)"""


class Page(HTMLParser):
    """A report as a tree of elements. Every tag must be closed in order."""

    def __init__(self, run):
        super().__init__()
        self.path, self._tree = run.path / "report.html", TreeBuilder()
        self.feed(self.path.read_text(encoding="utf-8"))
        self.root = self._tree.close()

    def handle_starttag(self, tag, attributes):
        self._tree.start(tag, dict(attributes))
        if tag in ("meta", "wbr"):
            self._tree.end(tag)

    def handle_endtag(self, tag):
        assert self._tree.end(tag).tag == tag

    def handle_data(self, data):
        self._tree.data(data)

    @property
    def sections(self):
        return [section.get("id") for section in self.root.iter("section")]

    def find(self, section, path="."):
        return self.root.find(f".//section[@id='{section}']").findall(path)

    def get_texts(self, section, path="."):
        return [get_text(element) for element in self.find(section, path)]

    def get_rows(self, section):
        return [[get_text(cell) for cell in row] for row in self.find(section, ".//tbody/tr")]


def get_text(element):
    return " ".join("".join(element.itertext()).split())


def copy_run(path, directory):
    return Run.open(shutil.copytree(path, directory / "run"))


def evaluate_valid(run, **protocol):
    return evaluate(Pipeline(RunModel(run, True), out_of_fold=True), run.graph, "valid", **protocol)


def render_report(run, validation, stop=None):
    write_report(run, validation, stop)
    return Page(run)


@pytest.fixture(scope="module")
def geo(geo_run, tmp_path_factory):
    return copy_run(geo_run, tmp_path_factory.mktemp("report"))


@pytest.fixture(scope="module")
def validation(geo):
    return evaluate_valid(geo)


@pytest.fixture(scope="module")
def page(geo, validation):
    return render_report(geo, validation)


@pytest.fixture(scope="module")
def markup_page(geo_run, validation, tmp_path_factory):
    """The report of the same run, with markup and very long words as names."""
    run = copy_run(geo_run, tmp_path_factory.mktemp("markup_page"))
    entities, relations = (
        Vocabulary(words.labels, words.kind, [MARKUP_NAMES[id % 4] for id in range(len(words))])
        for words in (run.graph.entities, run.graph.relations)
    )
    run.graph = dataclasses.replace(run.graph, entities=entities, relations=relations)
    return render_report(run, validation, Stop(1, MARKUP_NAMES[0]))


def make_graph_with_relations(relation_count):
    triples = np.random.default_rng(0).integers(30, size=(900, 3), dtype=np.int32)
    triples[:, 1] = np.arange(900) % relation_count
    entities = Vocabulary([f"e{id}" for id in range(30)])
    labels = [f"/film/performance./a_very_long_relation/{id}" for id in range(relation_count)]
    return Graph(entities, Vocabulary(labels, "relation"), triples[300:], triples[:300])


@pytest.fixture(scope="module")
def many_relations_page():
    model, graph = LinkModel("distmult", 30, 300, 4), make_graph_with_relations(300)
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(RunModel, "save_program", lambda self: None)
        run = import_model(model, graph, evidence=False, test=False)
    yield Page(run)  # a temporary run is deleted with its last reference


def test_results_table_matches_metrics(page, geo, validation):
    def format_row(ranker, values):
        fractions = [
            f"{values[x]:.3f}" for x in ("hits@1", "hits@3", "hits@10", "ndcg@10", "recall@10")
        ]
        return [ranker, f"{values['mrr']:.3f}", f"{values['mr']:,.1f}", *fractions]

    metrics = geo.metrics
    assert page.get_rows("results") == [
        [f"Validation {2 * len(geo.graph.valid):,} queries · 0 leaked triples"],
        format_row("Full model", metrics["valid"]),
        format_row("Embedding alone", metrics["embedding"]["valid"]),
        format_row("Popularity", validation.popularity),
        format_row("Neighborhood", validation.neighborhood),
        [f"Test {2 * len(geo.graph.test):,} queries · 0 leaked triples"],
        format_row("Full model", metrics["test"]),
        format_row("Embedding alone", metrics["embedding"]["test"]),
    ]


def test_relation_bars_match_metrics(page, validation):
    assert page.get_texts("relations", "ul/li") == [
        "full model",
        "embedding alone",
        "popularity",
        "neighborhood",
    ]
    displayed = {
        get_text(row[0][0]): [get_text(bar) for side in row[1:] for bar in side]
        for row in page.find("relations", ".//div[@class='row']")
    }
    keys = ["mrr", "embedding_mrr", "popularity_mrr", "neighborhood_mrr"]
    assert displayed == {
        label: [f"{values[side][key]:.3f}" for side in ("tail", "head") for key in keys]
        for label, values in validation.as_dict()["per_relation"].items()
    }


@pytest.mark.parametrize("stop", [Stop(20, "Stopped early."), None])
def test_the_kept_epoch_is_marked_and_not_the_last(geo_run, tmp_path, stop):
    run = copy_run(geo_run, tmp_path)
    mrr_by_epoch = {10: 0.5, 20: 0.8, 30: 0.7, 40: 0.6}
    run.save_history(
        [
            {"epoch": epoch, "loss": 10 / epoch, "valid": {"mrr": mrr, "queries": 100}}
            for epoch, mrr in mrr_by_epoch.items()
        ]
    )
    page = render_report(run, None, stop)
    assert page.get_texts("training", ".//text[@class='kept']") == [
        "kept: epoch 20, 0.500",
        "kept: epoch 20, 0.800",
    ]
    assert [mark.get("cx") for mark in page.find("training", ".//circle[@class='kept']")] == [
        "50.0%"
    ] * 2
    reason, note = page.get_texts("training", "p")
    assert reason == (stop.reason if stop else "The weights are from epoch 20 of 40.")
    assert "asked 100 queries" in note


def test_verdict_compares_with_both_baselines_and_reports_no_leak(page, geo, validation):
    accuracy, leaks, _ = page.get_texts("verdict", "p")
    assert page.sections[0] == "verdict"
    assert accuracy.endswith(
        f"an MRR of {geo.metrics['valid']['mrr']:.3f}: "
        f"better than popularity ({validation.popularity['mrr']:.3f}) and "
        f"better than common neighbours ({validation.neighborhood['mrr']:.3f})."
    )
    assert leaks.startswith("The split does not leak")

    ranks = validation.popularity_ranks
    for model_ranks, expected in [
        (ranks + 1, ": worse than popularity"),
        (np.where(np.arange(len(ranks)) == ranks.argmax(), 1, ranks), ": not clearly better than"),
    ]:
        other = dataclasses.replace(validation, ranks=model_ranks)
        assert expected in describe_accuracy(geo.metrics, other)


def test_reliability_table_has_counts_and_wilson_intervals(geo_run, tmp_path):
    run = copy_run(geo_run, tmp_path)
    counts = [(0, 0.1, 900, 18, 0.02), (0.5, 1, 50, 31, 0.8)]
    keys = "low", "high", "count", "true_count", "stated"
    rows = [dict(zip(keys, row, strict=True)) for row in counts]
    (run.path / "reliability.json").write_text(json.dumps({"splits": ["valid"], "bins": rows}))
    page = render_report(Run.open(run.path), None)
    low, high = binomtest(18, 900).proportion_ci(method="wilson")
    assert page.get_rows("probabilities") == [
        ["0–10%", "2.0%", "18 of 900", "2.0%", f"{100 * low:.1f}–{high:.1%}"],
        ["50–100%", "80%", "31 of 50", "62%", "48–74%"],
    ]
    assert [row.get("class") for row in page.find("probabilities", ".//tbody/tr")] == [None, "miss"]
    (note,) = page.get_texts("probabilities", "p")
    assert run.calibration["held_out"]["assumption"] in note and "Test was not read" in note
    assert page.get_texts("verdict", "p")[2].endswith(
        "in 1 of 2 ranges: in the worst one, 50–100%, 80% of 50 suggestions should be validation "
        "facts, and 62% are."
    )


def test_rule_statistics_match_reference_counts(page, geo):
    borders = geo.graph.relations.id("borders")
    pairs = {(head, tail) for head, link, tail in geo.graph.train.tolist() if link == borders}
    heads = {head for head, _ in pairs}
    cases = [(x, y) in pairs for y, x in pairs if x in heads]
    rules = {rule: figures for rule, *figures in page.get_rows("rules")}
    confidence, count = rules["X borders Y if Y borders X"]
    assert int(count) == len(cases)
    assert int(confidence.rstrip("%")) == pytest.approx(100 * sum(cases) / len(cases), abs=2)
    assert "X in_continent Y if X in_country A and A in_continent Y" in rules


def test_samples_cite_train_and_mark_valid_answers(page, geo):
    names, relations = geo.graph.entities.labels, geo.graph.relations.labels
    train, valid = (
        {(names[h], relations[r], names[t]) for h, r, t in facts}
        for facts in (geo.graph.train, geo.graph.valid)
    )
    cards, cited = page.find("samples", ".//article"), []
    assert len(cards) == 6
    for card in cards:
        query, answers = [get_text(x) for x in card.findall("h3/bdi")], card.findall("ol/li")
        assert len(answers) == 5 and answers[0].find("p") is not None
        percents = [int(get_text(x.find("div/span")).strip("<>%")) for x in answers]
        assert percents == sorted(percents, reverse=True)
        for answer in answers:
            triple = (*query, get_text(answer.find("div/bdi")))
            assert triple not in train
            assert (answer.get("class") == "correct") == (triple in valid)
            for reason in answer.findall("p"):
                if "Held in" in get_text(reason):  # a group of long paths names no example
                    cited += [get_text(x).partition(" (likewise")[0] for x in reason.findall("bdi")]
    assert cited and set(cited) <= set(map(" ".join, train))


def test_a_rule_has_one_figure_in_the_table_and_in_the_samples(
    geo_run, validation, tmp_path, monkeypatch
):
    for limit in ("MAX_RULES", "MAX_RULES_PER_RELATION"):
        monkeypatch.setattr(f"tfkge.report.examples.{limit}", 10**6)
    monkeypatch.setattr("tfkge.report.examples.SAMPLE_COUNT", 40)
    page = render_report(copy_run(geo_run, tmp_path), validation)
    table = {(rule.split()[1], *figures) for rule, *figures in page.get_rows("rules")}
    cited = {
        (get_text(card.findall("h3/bdi")[1]), *figures)
        for card in page.find("samples", ".//article")
        for figures in re.findall(r"Held in (\d+%) of ([\d,]+) cases", get_text(card))
    }
    assert len(cited) >= 5 and cited <= table


def test_a_missed_answer_has_its_rank_in_the_list(geo_run, validation, tmp_path, monkeypatch):
    monkeypatch.setattr("tfkge.report.examples.ANSWERS_PER_SAMPLE", 1)
    geo = copy_run(geo_run, tmp_path)
    cards = render_report(geo, validation).find("samples", ".//article[p]")
    pipeline, graph = Pipeline(RunModel(geo, True), out_of_fold=True), geo.graph
    assert cards
    for card in cards:
        tail, rank = re.fullmatch(r"Missed: (.+), at rank ([\d,]+)", get_text(card[-1])).groups()
        head, relation = (get_text(x) for x in card.findall("h3/bdi"))
        query = np.array([[graph.entities.id(head), graph.relations.id(relation)]], np.int32)
        best = pipeline.select_top_k(query, int(rank.replace(",", "")), pipeline.model.known_index)
        assert best.answer[-1] == graph.entities.id(tail)


def test_features_are_listed_with_their_gain(films_run):
    page = Page(run := Run.open(films_run))
    before, after = (x["valid"]["mrr"] for x in (run.metrics["without_features"], run.metrics))
    assert f"from {before:.3f} to {after:.3f} (" in page.get_texts("features", "p")[0]
    assert page.get_rows("features")[1] == ["genre", "category", "60%"]
    assert "with entity features" in page.get_texts("verdict", "p")[0]


def test_names_are_escaped_and_nothing_is_linked(markup_page):
    assert all(name in get_text(markup_page.root) for name in MARKUP_NAMES)
    elements = list(markup_page.root.iter())
    assert not {"script", "img"} & {element.tag for element in elements}
    assert not {"src", "href"} & {name for element in elements for name in element.attrib}


def test_a_run_with_nothing_held_out(geo_run, tmp_path):
    run = copy_run(geo_run, tmp_path)
    for name in ("calibration.json", "reliability.json"):
        (run.path / name).unlink()
    run.finish({})
    run.save_history([{"epoch": 1, "loss": 0.5}])
    manifest = json.loads((run.path / "run.json").read_text())
    manifest["settings"]["dataset"] = str(tmp_path / "facts.csv")
    (run.path / "run.json").write_text(json.dumps(manifest))

    page = render_report(run, None, Stop(1, "It ran one epoch."))
    assert page.sections == ["verdict", "training", "rules", "map"]
    assert page.get_texts("verdict", "p") == [
        "Nothing was held out, so the model's accuracy was not measured.",
        "No split was checked for leaks.",
        "The model gives scores, and no probabilities.",
    ]
    assert "affe on facts.csv" in get_text(page.root) and tmp_path.name not in get_text(page.root)


def test_a_run_without_evidence_or_test_that_sampled_its_candidates(tmp_path):
    run = copy_run(FIXTURES / "format-1" / "run", tmp_path)
    validation = evaluate_valid(run, sampled_candidates=12)
    metrics = validation.metrics | {"leaked_triples": 3, "unleaked_mrr": 0.25}
    (run.path / "metrics.json").write_text(json.dumps({"valid": metrics}))
    page = render_report(run, validation)
    assert page.sections == ["verdict", "results", "training", "relations", "samples", "map"]
    accuracy, leaks, calibration = page.get_texts("verdict", "p")
    assert "among 12 sampled candidates" in accuracy and "not checked" in calibration
    assert leaks.startswith(f"The split leaks: 3 of {len(run.graph.valid)} validation triples")
    heading, *rows = page.get_rows("results")
    assert "among 12 sampled candidates" in heading[0]
    assert heading[0].endswith("3 leaked triples; the others have MRR 0.250")
    assert [row[0] for row in rows] == ["Model", "Popularity", "Neighborhood"]
    assert page.get_texts("relations", "ul/li") == ["model", "popularity", "neighborhood"]
    assert not page.find("samples", ".//li/p")


def test_a_conversion_of_a_run_without_validation(tmp_path, monkeypatch):
    monkeypatch.setattr(RunModel, "save_program", lambda self: None)
    graph = make_graph_with_relations(2)
    graph = dataclasses.replace(graph, valid=graph.valid[:0], test=graph.valid)
    source = import_model(LinkModel("hole", 30, 2, 4), graph, evidence=False, test=True)
    page = Page(converted := convert_run(source, "complex", None))
    assert page.sections == ["verdict", "results", "map"]
    assert get_text(page.root.find(".//h1")) == "complex"
    assert page.get_texts("verdict", "p")[0].endswith(
        f"an MRR of {converted.metrics['test']['mrr']:.3f}; with no validation split, it was not "
        "compared with the baselines."
    )


def test_hundreds_of_relations_are_all_listed(many_relations_page):
    assert len(many_relations_page.find("relations", "div/div[@class='row']")) == 12
    assert len(many_relations_page.find("relations", "details/div/div[@class='row']")) == 288
    assert many_relations_page.get_texts("relations", "details/summary")[0].startswith("The 288 ")


@pytest.mark.skipif(not shutil.which("chromium"), reason="chromium is not on the PATH")
def test_layout_fits_every_width_and_makes_no_request(page, markup_page, many_relations_page):
    playwright = pytest.importorskip("playwright.sync_api")
    offline = ["--disable-gpu", "--disable-quic", "--disable-background-networking"]
    visible_boxes = (
        """all => all.map(x => x.getBoundingClientRect().toJSON()).filter(x => x.width)"""
    )
    with playwright.sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=shutil.which("chromium"), args=offline)
        tab, requests = browser.new_page(), []
        tab.on("request", lambda request: requests.append(request.url))
        tab.set_viewport_size({"width": 390, "height": 800})
        reports = [markup_page, many_relations_page, page]
        for report in reports:
            tab.goto(report.path.as_uri())
            tab.locator("details").evaluate_all("all => all.forEach(x => x.open = true)")
            assert tab.evaluate("document.documentElement.scrollWidth") <= 390
            assert tab.locator(".frame").evaluate_all(FIND_SCROLLING_ELEMENTS) == []
        lines = tab.locator(".fact").evaluate_all(visible_boxes)
        assert len({box["left"] for box in lines}) == 1 < len(lines)

        for width in (390, 700, 1200):
            tab.set_viewport_size({"width": width, "height": 800})
            assert tab.evaluate("document.documentElement.scrollWidth") <= width
            texts = tab.locator("svg text").evaluate_all(visible_boxes)
            assert min(box["height"] for box in texts) >= 12
            labels = tab.locator(".label").evaluate_all(visible_boxes)
            assert len(labels) >= 5
            assert not any(boxes_overlap(a, b) for i, a in enumerate(labels) for b in labels[:i])
    assert requests == [report.path.as_uri() for report in reports]


def boxes_overlap(a, b):
    sides = ("left", "right"), ("top", "bottom")
    return all(a[low] < b[high] - 1 and b[low] < a[high] - 1 for low, high in sides)
