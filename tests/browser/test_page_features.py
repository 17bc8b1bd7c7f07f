"""A new entity's text and attributes, in the page and in the Python example."""

import runpy
from pathlib import Path

import numpy as np
import pytest

import tfkge
from tfkge.data.entity_features import EntityFeatures, FeatureColumn
from tfkge.features.preprocessing import prepare_raw_input
from tfkge.features.schema import FeatureSchema

pytestmark = pytest.mark.slow

PYTHON_EXAMPLE = Path(__file__).parents[2] / "export" / "python" / "entity_features.py"
NAME = "Ｓt. James’s İsle of 𝒳-rays, glass " + "and more " * 6
TEXT = "Dogs, as bus_stops: 東京タワー हिन्दी ΟΔΟΣ 𠀀𠀁 😀 ½ " + "word " * 130
# A column's name and kind, its value in the library, and its texts in a form or on a command line.
COLUMNS = [
    ("site", "location", [-33.5, 151.25], ["-33.5", "151.25"]),
    ("name", "name", NAME, [NAME]),
    ("founded", "date", 2024 + 60 / 366, ["2024-03-01"]),
    ("hidden", "categories", ("Sci-Fi", "é, x"), ["Sci-Fi", "é, x"]),
    ("summary", "text", TEXT, [TEXT]),
    ("height", "number", np.nan, []),
    ("type", "category", ("city",), ["city"]),
    ("area", "number", 0.0, ["0"]),
    ("vector", "vector", [np.nan] * 3, []),
]
# Fills a form, reads it back, and prepares the inputs.
PREPARE_IN_PAGE = """async ([schema, name, pairs]) => {
    const { FeatureForm, parseCells } = await import("./feature-form.js");
    const { prepareFeatures } = await import("./features.js");
    const categories = Object.fromEntries(pairs);
    const form = new FeatureForm(document.createElement("form"), { schema, categories });
    form.value = pairs;
    return prepareFeatures(schema, parseCells(schema, { name, features: form.value }));
}"""


def test_both_clients_prepare_the_same_input_as_the_library(app):
    columns = []
    for name, kind, value, _ in COLUMNS:
        is_object = isinstance(value, str | tuple)
        values = np.fromiter([value], object) if is_object else np.array([value])
        columns.append(FeatureColumn(name, kind, values))
    features = EntityFeatures(tuple(columns))
    schema = FeatureSchema.from_features(features)
    terms, values = prepare_raw_input(schema, features)

    cells = {name: texts for name, _, _, texts in COLUMNS if texts}
    actual = app.page.evaluate(
        PREPARE_IN_PAGE, [schema.to_json(), NAME, list(map(list, cells.items()))]
    )
    np.testing.assert_array_equal([actual["terms"]], terms)
    np.testing.assert_array_equal(np.float32([actual["values"]]), values)

    prepare_features = runpy.run_path(str(PYTHON_EXAMPLE))["prepare_features"]
    actual = prepare_features(schema.to_json(), cells | {"site": ["-33.5, 151.25"]})
    np.testing.assert_array_equal(actual["terms"], terms)
    np.testing.assert_array_equal(actual["values"], values)


def test_new_entity_is_answered_and_explained_by_its_features(app, films_export):
    app.select_file(films_export)
    assert app.search_entities("drama story 7")[0] == "drama story 7"
    assert app.get_texts("[role=option] small")[0].startswith("drama · ")
    app.page.click("#mode-new")
    app.page.get_by_label("genre").select_option("horror")
    app.page.get_by_label("year").fill("1980")
    app.page.wait_for_url("**1980**")
    app.select_query("… likes Newcomer?")

    app.page.reload()
    app.select_file(films_export)
    assert app.page.get_by_label("genre").input_value() == "horror"
    row = {"label": "new", "genre": "horror", "year": 1980}
    model = tfkge.load(films_export).with_entities([row])
    expected = model.predict(relation="likes", tail="new")
    names = app.get_texts(".name")
    assert {int(name.split()[1]) % 6 for name in names} == {2}  # the users who like horror
    assert len({*names} & {*expected["head"]}) >= 8  # the runtimes round differently
    app.page.set_viewport_size({"width": 390, "height": 800})
    assert app.page.evaluate("document.documentElement.scrollWidth") <= 390

    app.page.click("#mode-existing")
    app.run_query("user 2", "user 2 likes …?")
    expected = tfkge.load(films_export).predict("user 2", "likes", top_k=20, explain=True)
    texts = {x["text"] for row in expected for x in row["because"] if "feature" in x}
    assert texts and {*app.get_texts(".feature")} <= texts and app.get_texts(".feature")
