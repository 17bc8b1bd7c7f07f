"""The page's search and queries, against Python's predictions from the same file."""

import json
import re
import zipfile
from pathlib import Path
from urllib.parse import urlencode

import numpy as np
import pytest

import tfkge

pytestmark = pytest.mark.slow

FIXTURES = Path(__file__).parents[1] / "fixtures"
DUPLICATE_NAME_COUNT = 70  # more than one page of the listbox

# Returns the words of the rendered names that wrap onto a second line.
FIND_WRAPPED_WORDS = """names => names.flatMap(name => {
    const wrapped = [], walker = document.createTreeWalker(name, NodeFilter.SHOW_TEXT);
    while (walker.nextNode()) for (const word of walker.currentNode.data.matchAll(/\\p{L}+/gu)) {
        const range = new Range();
        range.setStart(walker.currentNode, word.index);
        range.setEnd(walker.currentNode, word.index + word[0].length);
        if (range.getClientRects().length > 1) wrapped.push(word[0]);
    }
    return wrapped;
})"""


def assert_results_match(app, expected, column="tail"):
    """Asserts that the page lists the names, scores and probabilities of the table `expected`."""
    names, expected_names = app.get_texts(".name"), list(expected[column])
    assert sorted(names) == sorted(expected_names)
    order = [expected_names.index(name) for name in names]
    scores, probabilities = (np.array(expected[key]) for key in ("score", "probability"))
    # The runtimes round int8 products differently, so they may order near ties differently.
    np.testing.assert_allclose(scores[order], scores, atol=2e-3)
    np.testing.assert_allclose(app.get_scores(), scores, rtol=1e-3, atol=0.02)
    percents = [int(text.strip("<>%")) for text in app.get_texts(".value")]
    np.testing.assert_allclose(percents, 100 * probabilities[order], atol=1.01)


def copy_with_vocabularies(export, path, **overrides):
    """Copies `export` to `path`, with the JSON members in `overrides`."""
    with zipfile.ZipFile(export) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    members |= {f"{name}.json": json.dumps(content) for name, content in overrides.items()}
    length = json.loads(members["tfkge.json"])["checksums"]["model"]["bytes"]
    path.write_bytes(export.read_bytes()[:length])
    with zipfile.ZipFile(path, "a") as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return path


@pytest.fixture(scope="class")
def model(app, geo_export):
    app.select_file(geo_export)
    return tfkge.load(geo_export)


class TestWithFacts:
    @pytest.fixture
    def geo(self, app, model):
        app.page.click("#mode-existing")
        return app

    def test_initial_query_has_known_and_explained_answers(self, geo, geo_export):
        geo.page.evaluate("history.replaceState(null, '', '#entity=Nowhere')")
        geo.select_file(geo_export)
        assert geo.get_text("#query-title").startswith(geo.page.input_value("#entity"))
        assert 2 <= len(geo.get_texts("#known li")) <= 6
        assert geo.get_texts(".reason")

    @pytest.mark.parametrize(
        ("text", "expected"),
        [
            ("sao paulo", ["São Paulo"]),
            ("koln", ["Köln"]),
            ("xi'an", ["Xi’an"]),
            ("XIAN", ["Xi’an"]),
            ("lodz", ["Łódź"]),
            ("  new   york ", ["New York City", "America/New_York"]),
            ("bogota", ["Bogotá", "America/Bogota"]),
            ("Brasil", ["Brazil", "Brasília"]),
            ("st petersburg", ["Saint Petersburg"]),
            ("london (can", ["London (Canada)"]),
        ],
    )
    def test_search_ranks_the_likeliest_match_first(self, geo, text, expected):
        assert geo.search_entities(text)[: len(expected)] == expected
        assert not geo.get_texts("#matches [role=status]")

    @pytest.mark.parametrize(
        ("text", "expected"),
        [
            ("Frnace", "France"),
            ("germny", "Germany"),
            ("Nyrobi", "Nairobi"),
            ("Lodnon", "London ("),
        ],
    )
    def test_search_tolerates_typos(self, geo, text, expected):
        assert geo.search_entities(text)[0].startswith(expected)
        assert "Did you mean" in geo.get_text("#matches [role=status]")

    def test_search_reports_no_match(self, geo):
        assert geo.search_entities("qqqqqqq") == []
        assert "No entity" in geo.get_text("#matches [role=status]")

    def test_suggested_queries_match_entity_type(self, geo):
        geo.select_entity("Europe")
        assert (
            geo.get_texts("#suggested-queries button")
            == [geo.get_text("#query-title")]
            == ["… is in continent Europe?"]
        )
        geo.select_entity("France")
        suggested = geo.get_texts("#suggested-queries button")
        assert {"France borders …?", "France is in which continent?"} < set(suggested)
        assert not {"… borders France?", "… speaks France?"} & set(suggested)
        geo.page.get_by_role("button", name="France borders …?").click()
        geo.select_entity("Spain")
        assert geo.get_text("#query-title") == "Spain borders …?"

    def test_every_answer_is_reachable_and_counted(self, geo, model):
        geo.select_entity("Asia")
        expected = model.predict(relation="in_continent", tail="Asia", top_k=len(model.entities))
        known_count = len(model.entities) - len(expected)
        assert geo.get_text("#known-title") == f"{known_count} recorded answers"
        assert geo.get_text("#answer-count") == f"10 of {len(expected):,} candidates."
        geo.show_all("#more-known")
        assert geo.get_focused() == geo.get_texts("#known a")[12]
        geo.show_all("#more")
        known_names, names = geo.get_texts("#known a"), geo.get_texts(".name")
        assert len(known_names) == known_count > 400
        assert sorted(names) == sorted(expected["head"])
        assert sorted(known_names + names) == sorted(model.entities.labels)
        assert geo.get_text("#answer-count").startswith(f"{len(names):,} of {len(names):,} ")

    def test_paginated_results_match_python(self, geo, model):
        geo.run_query("German", "… speaks German?")
        geo.page.click("#more")
        assert_results_match(geo, model.predict(relation="speaks", tail="German", top_k=20), "head")
        percents = [int(text.strip("<>%")) for text in geo.get_texts(".value")]
        assert percents == sorted(percents, reverse=True)
        assert model.assumption in geo.get_text("#footnotes")

    def test_groups_and_caveats_match_python(self, geo, model):
        for entity, query_text, query in [
            ("Samara", "Samara is in which time zone?", ("Samara", "in_time_zone")),
            ("Nantes", "… has capital Nantes?", (None, "has_capital", "Nantes")),
        ]:
            geo.run_query(entity, query_text)
            rows = geo.page.locator("#answers > li").evaluate_all(
                "rows => rows.map(row => [row.firstChild.textContent, row.lastChild.textContent])"
            )
            column, cited = "tail" if query[0] else "head", []
            expected = {x[column]: x["because"] for x in model.predict(*query, explain=True)}
            for name, text in rows[:5]:
                figures = [
                    re.findall(r"[\d,]+ of the [\d,]+ X", str(x)) for x in (text, expected[name])
                ]
                assert figures[0] == figures[1]
                assert ("another is rare" in text) == ("another is rare" in str(expected[name]))
                cited += figures[0]
            assert cited
        assert "But France has capital Paris already" in dict(rows)["France"]

    def test_explanations_are_known_paths_from_head_to_tail(self, geo, model):
        geo.run_query("Belgium", "Belgium borders …?")
        graph = tfkge.load_graph("geo")
        names, relations = graph.entities.labels, graph.relations.labels
        recorded = {(names[h], relations[r], names[t]) for h, r, t in graph.all_triples()}
        paths = geo.page.locator(".reason:has(.support)").evaluate_all(
            """paths => paths.map(path => [
                path.closest("li").querySelector(".name").textContent,
                [...path.querySelectorAll(".fact")].map(({ children: [head, link, tail] }) =>
                    [head.textContent, link.textContent, tail.textContent]),
                path.querySelector(".support").textContent,
            ])"""
        )
        assert len(paths) >= 5
        for answer, facts, confidence in paths:
            facts = [(h, r.removeprefix("is ").replace(" ", "_"), t) for h, r, t in facts]
            assert set(facts) <= recorded
            assert "Belgium" in facts[0] and answer in facts[-1]
            assert re.fullmatch(r"(Likewise .* more\. )?Held in \d+% of [\d,]+ cases\.", confidence)
        assert len(geo.get_texts(".reasons")) == 10

    def test_new_fact_follows_the_answer_or_reports_a_mismatch(self, geo):
        geo.page.click("#mode-new")
        assert not geo.page.is_visible("#results")
        geo.page.fill("#new-name", "Testville")
        geo.page.click("#add")
        assert "Choose the entity" in geo.get_text("#new-note")
        geo.page.fill("#new-answer", "Japan")
        geo.page.click("#add")
        assert geo.get_texts("#new-facts .fact") == ["Testville is in country Japan"]
        geo.select_query("Testville is in which continent?")
        assert geo.get_texts(".name")[0] == "Asia" and not geo.page.is_visible("#known")

        geo.page.select_option("#new-query", label="Testville is in continent …")
        geo.page.fill("#new-answer", "France")
        geo.page.press("#new-answer", "Escape")
        geo.page.click("#add")
        note = "France is an unusual answer for this relation. Usual ones are Asia, "
        assert geo.get_text("#new-note").startswith(note)
        assert len(geo.get_texts("#new-facts li")) == 1
        geo.page.click("#add")
        assert geo.get_text("#known-title") == "1 fact of yours"
        assert geo.get_texts("#known li") == ["France"] and not geo.get_text("#new-note")
        for _ in range(2):
            geo.page.locator("#new-facts button").first.press("Enter")
            assert geo.get_focused() == "add"

    def test_new_entity_query_survives_a_reload(self, geo, geo_export):
        geo.page.click("#mode-new")
        geo.page.fill("#new-name", name := "<b>Atlantis</b>")
        geo.page.select_option("#new-query", label=f"{name} speaks …")
        geo.page.click("#new-answer")
        assert geo.get_texts("#new-matches bdi")[:2] == ["English", "French"]
        for neighbour in ["Peru", "Chile", "Chile", "Laos"]:
            geo.add_fact(neighbour, f"{name} borders {neighbour}")
        geo.page.get_by_label(f"Remove {name} borders Laos").click()
        geo.page.get_by_role("button", name=f"{name} is in which continent?").click()

        geo.page.reload()
        geo.select_file(geo_export)
        assert len(geo.get_texts("#new-facts li")) == 2
        assert geo.get_texts(".name")[0] == "South America"
        assert re.fullmatch(f"{name} borders (Peru|Chile)", geo.get_texts(".reason .fact")[0])
        geo.page.get_by_role("button", name=f"{name} borders …?").click()
        assert sorted(geo.get_texts("#known li")) == ["Chile", "Peru"]
        assert geo.page.locator("main b").count() == 0

    def test_address_holds_the_query(self, geo):
        geo.run_query("Spain", "Spain borders …?")
        assert geo.page.url.endswith("#entity=Spain&relation=borders&predict=tail")
        expected = ["Andorra", "France", "Gibraltar", "Morocco", "Portugal"]
        assert sorted(geo.get_texts("#known li")) == expected
        geo.page.get_by_role("link", name="Portugal").press("Enter")
        geo.wait_for_title("Portugal borders …?")
        assert geo.get_focused() == "query-title"
        geo.page.go_back()
        geo.wait_for_title("Spain borders …?")
        geo.page.evaluate("location.hash = 'entity=French&relation=speaks&predict=head'")
        geo.wait_for_title("… speaks French?")
        geo.page.evaluate("location.hash = 'new=%7B&entity=Peru&relation=speaks'")
        geo.wait_for_title("Peru speaks …?")

    def test_keyboard_operates_the_comboboxes(self, geo):
        geo.run_query("Spain", "Spain borders …?")
        keyboard = geo.page.keyboard
        geo.page.focus("#entity")
        keyboard.type("ital")
        keyboard.press("Escape")
        assert geo.page.input_value("#entity") == "ital" and not geo.page.is_visible("#matches")
        keyboard.press("ArrowDown")
        keyboard.press("Tab")
        assert geo.get_text("#query-title") == "Italy borders …?"
        assert geo.get_focused() == geo.get_texts("#suggested-queries button")[0]

        geo.page.focus("#other-query")
        keyboard.press("ArrowDown")
        keyboard.press("ArrowDown")
        assert geo.get_text("#query-title") == "Italy borders …?"
        assert geo.get_texts("#query-matches [aria-selected=true]") == [
            "Italy is in which country?"
        ]
        keyboard.press("Tab")
        assert geo.get_focused() == geo.get_texts("#known a")[0]
        geo.page.focus("#other-query")
        keyboard.type("curr")
        keyboard.press("Enter")
        assert geo.get_text("#query-title") == "Italy uses currency …?"
        assert geo.get_focused() == "other-query"

    def test_next_query_clears_a_file_error(self, geo):
        geo.select_file(__file__)
        assert geo.page.is_visible("#error")
        geo.page.locator("#suggested-queries button").first.click()
        assert not geo.page.is_visible("#error")

    def test_words_do_not_wrap_in_narrow_viewport(self, geo):
        geo.page.set_viewport_size({"width": 390, "height": 800})
        for entity, phrase in [("France", "borders"), ("Argentina", "has time zone")]:
            geo.run_query(entity, f"{entity} {phrase} …?")
            assert geo.page.locator(".name").evaluate_all(FIND_WRAPPED_WORDS) == []
            assert geo.page.evaluate("document.documentElement.scrollWidth") <= 390
        geo.page.click("#mode-new")
        assert geo.page.evaluate("document.documentElement.scrollWidth") <= 390
        geo.page.set_viewport_size({"width": 1280, "height": 720})


@pytest.fixture(scope="class")
def labels(app, geo_export, tmp_path_factory):
    entities = tfkge.load(geo_export).entities
    labels, names = [f"{7 * id:08}" for id in range(len(entities))], [""] * len(entities)
    names[-DUPLICATE_NAME_COUNT:] = ["bank"] * DUPLICATE_NAME_COUNT
    names_by_label = {  # by degree: continents, then countries, then cities
        "Lyon": "dog",
        "Andorra": "dog",
        "Paris": "dog days",
        "France": "poodle",
        "China": "domestic dog",
        "Asia": "bulldog",
        "Europe": "dogma",
        "Peru": "<img src=x>",
    }
    for label, name in names_by_label.items():
        names[entities.id(label)] = name
    relations = ["_member_meronym", "<i>b</i>", "/a/b/place_of_birth", "http://x.org/partOf"]
    relations += ["/a/name", "/b/name", "consists of", "ACTED_IN"]
    overrides = {
        "entities": {"labels": labels, "names": names},
        "relations": {"labels": relations},
        "descriptions": [f"<b>once</b> {label}" for label in entities.labels],
    }
    path = tmp_path_factory.mktemp("browser") / "words.tflite"
    app.select_file(copy_with_vocabularies(geo_export, path, **overrides))
    return dict(zip(entities.labels, labels, strict=True))


class TestDuplicateNames:
    """The same model, with numeric labels and many duplicate names."""

    def test_search_ranks_by_match_and_degree_and_describes_each(self, app, labels):
        matches = app.search_entities("dog")
        assert matches == ["domestic dog", "dog", "dog", "dog days", "dogma", "bulldog"]
        assert app.get_texts("[role=option] small")[1].startswith("<b>once</b> Andorra · ")

    def test_listbox_paginates_and_disambiguates_duplicates(self, app, labels):
        assert len(app.search_entities("bank")) < DUPLICATE_NAME_COUNT
        for _ in range(2):
            option_count = app.page.locator("#matches li").count()
            app.page.locator("#matches").evaluate("list => list.scrollTo(0, list.scrollHeight)")
            app.page.locator("#matches li").nth(option_count).wait_for(state="attached")
        assert len(set(app.get_texts("#matches li"))) == DUPLICATE_NAME_COUNT

    def test_search_matches_labels(self, app, labels):
        assert app.search_entities(labels["Lyon"]) == ["dog"]

    def test_keyboard_selects_among_duplicates(self, app, labels):
        app.search_entities("dog")
        for key in ("ArrowDown", "ArrowDown", "Enter"):
            app.page.press("#entity", key)
        app.select_query("dog <i>b</i> …?")
        assert app.get_texts("#known li") == ["poodle"]  # Lyon's country
        assert app.get_text("#query-description") == "<b>once</b> Lyon"
        assert len(app.get_texts(".description")) == 10

    def test_relations_are_formatted_and_markup_is_escaped(self, app, labels):
        app.select_entity("<img")
        phrases = ["member meronym", "<i>b</i>", "place of birth", "is part of"]
        phrases += ["/a/name", "/b/name", "consists of", "acted in"]
        app.page.click("#other-query")
        assert app.get_texts("#query-matches li")[:8] == [
            f"<img src=x> {phrase} …?" for phrase in phrases
        ]
        assert app.page.locator("main img, main b, nav i, h2 i").count() == 0


def test_export_without_facts(app, cached_artifact, geo_run):
    path = cached_artifact(
        "geo-plain.tflite", lambda path: tfkge.load(geo_run).export(path, quantize="int8")
    )
    app.select_file(path)
    app.select_entity("Europe")
    assert app.get_texts("#suggested-queries button")[0] == "… is in continent Europe?"
    app.run_query("France", "France borders …?")
    assert_results_match(app, tfkge.load(path).predict("France", "borders"))
    assert not app.get_texts(".reasons") and "--include_facts" in app.get_text("#footnotes")

    app.page.click("#mode-new")
    app.select_entity("Japan", "#new-answer")
    app.page.press("#new-answer", "Enter")
    assert app.get_texts("#new-facts .fact") == ["Newcomer is in country Japan"]
    app.select_query("Newcomer is in which continent?")
    assert app.get_texts(".name")[0] == "Asia"


def test_format_1_export(app):
    path = FIXTURES / "format-1-vacancies" / "model.tflite"
    app.select_file(path)
    app.run_query("town 2", "… lives in town 2?")
    assert app.get_texts("#known li")
    assert not app.page.is_visible("#mode-new")
    app.page.click("#more")
    expected = tfkge.load(path).predict(relation="lives in", tail="town 2", top_k=20)
    assert_results_match(app, expected, "head")
    app.show_all("#more")
    assert len(set(app.get_texts(".name"))) == len(app.get_texts(".name")) > 100


def test_format_2_export(app):
    model = tfkge.load(path := FIXTURES / "format-2" / "model.tflite")
    entity, relation = model.entities.labels[0], model.relations.labels[0]
    app.page.evaluate(
        "x => { location.hash = x }", urlencode({"entity": entity, "relation": relation})
    )
    app.select_file(path)
    assert_results_match(app, model.predict(entity, relation))
    assert app.get_texts(".reason")
