"""The programs under `export/`, which must work without tfkge."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from random_runs import SPECIAL_LABELS, compute_keras_scores

import tfkge
from tfkge.exporting import open_export

pytestmark = pytest.mark.slow

EXAMPLES = Path(__file__).parents[2] / "export"
ANDROID_JSON = Path("/usr/share/java/com.android.json.jar")  # Debian's libandroid-json-java


def run_command(*command):
    process = subprocess.run(list(map(str, command)), capture_output=True, encoding="utf-8")
    assert process.returncode == 0, process.stderr
    return process.stdout


def run_example(name, *arguments, blocked=("tfkge", "tensorflow")):
    script = (
        f"import runpy, sys; sys.modules.update(dict.fromkeys({blocked})); "
        f"sys.path.insert(0, {str((EXAMPLES / name).parent)!r}); "
        f"runpy.run_path({str(EXAMPLES / name)!r})"
    )
    return [
        x.split("\t") for x in run_command(sys.executable, "-c", script, *arguments).splitlines()
    ]


@pytest.mark.parametrize(
    ("directory", "path", "blocked"),
    [
        ("python", "model.tflite", ["tfkge", "tensorflow"]),
        ("saved_model", "saved_model/1", ["tfkge"]),
    ],
)
def test_top_k(run, directory, path, blocked):
    lines = run_example(f"{directory}/top_k.py", run.path / path, "e20", "likes", blocked=blocked)
    scores = np.delete(compute_keras_scores(run, [20], [0], [0])[0], 20)
    actual = [float(line[-1]) for line in lines if len(line) > 1]
    np.testing.assert_allclose(actual, -np.sort(-scores)[:5], atol=1e-3)


def test_recommendations_are_new_and_explained_by_the_given_facts(geo_export):
    liked = ["Germany", "Austria", "Poland"]
    lines = run_example("python/recommend.py", geo_export, "borders", *liked)
    assert len(lines) == 5 and not {line[0] for line in lines} & {*liked}
    assert "Czechia" in [line[0] for line in lines]
    assert any(lines[0][2].startswith(f"(you, borders, {name})") for name in liked)


def test_recommendations_need_no_facts_in_the_file(geo_plain_export):
    lines = run_example("python/recommend.py", geo_plain_export, "borders", "Germany", "Austria")
    assert [line[2] for line in lines] == [""] * 5


def test_recommendations_follow_from_features(films_export):
    features = "--feature=name=horror story", "--feature=genre=horror"
    lines = run_example("python/recommend.py", films_export, "likes", *features)
    model = tfkge.load(films_export).with_entities(
        [{"label": "new", "name": "horror story", "genre": "horror"}]
    )
    expected = model.predict("new", "likes", top_k=7)["tail_name"]  # near ties may swap
    assert len(lines) == 5 and {line[0] for line in lines} <= {*expected}
    assert all(line[0].startswith("horror") for line in lines)


def test_recommendations_take_and_print_names(run):
    path = run.path / "model.tflite"
    labels = open_export(path).entities.labels
    expected = tfkge.load(path).predict("e10", "likes", top_k=len(labels))
    names = {"e10": "ten", "e11": "twin [e11]", "e12": "twin [e12]"}
    lines = run_example("python/recommend.py", path, "likes", "--to", "ten", "--count=200")
    assert {*names.values()} <= {line[0] for line in lines}
    assert lines[0][0] == names.get(expected["tail"][0], expected["tail"][0])


def test_predict_needs_only_the_packages_that_the_docs_name(geo_export):
    blocked = [
        "tensorflow",
        "keras",
        "scipy",
        "pyarrow",
        "psutil",
        "filelock",
        "jinja2",
        "threadpoolctl",
        "tqdm",
    ]
    script = (
        f"import runpy, sys; sys.modules.update(dict.fromkeys({blocked})); "
        "runpy.run_module('tfkge.predict', run_name='__main__')"
    )
    flags = [f"--model_path={geo_export}", "--head=Spain", "--relation=borders", "--explain"]
    assert "France" in run_command(sys.executable, "-c", script, *flags)


def test_tflite_file_opens_silently_without_heavy_imports(run):
    script = (
        "import json, sys; from tfkge.exporting import open_export; "
        "open_export(sys.argv[1]).call('score_triples', triples=[[1, 0, 2]]); "
        "print(json.dumps(list(sys.modules)))"
    )
    command = [sys.executable, "-c", script, run.path / "model.tflite"]
    process = subprocess.run(command, capture_output=True, text=True)
    assert process.stderr == ""
    assert not {"tensorflow", "keras", "pyarrow", "psutil", "filelock"} & {
        *json.loads(process.stdout)
    }


@pytest.mark.skipif(
    not (shutil.which("kotlinc") and ANDROID_JSON.exists()), reason="needs Kotlin and org.json"
)
@pytest.mark.extended
def test_kotlin_reads_the_archive_and_detects_corruption(run, tmp_path):
    (tmp_path / "Main.kt").write_text("""
        fun main(paths: Array<String>) = paths.forEach { path ->
            val file = java.nio.ByteBuffer.wrap(java.io.File(path).readBytes())
            val read = runCatching { org.json.JSONArray(example.Archive(file).entities) }
            System.out.write("${read.getOrElse { it.message }}\\n".encodeToByteArray())
        }
    """)
    damaged = bytearray((run.path / "model.tflite").read_bytes())
    damaged[1000] ^= 1
    (tmp_path / "damaged").write_bytes(damaged)
    sources = tmp_path / "Main.kt", EXAMPLES / "android/Archive.kt"
    quick_start = "-J-XX:TieredStopAtLevel=1"
    run_command("kotlinc", quick_start, *sources, "-cp", ANDROID_JSON, "-d", tmp_path)
    classes = os.pathsep.join(map(str, [tmp_path, ANDROID_JSON]))
    files = run.path / "model.tflite", tmp_path / "damaged"
    labels, error = run_command("kotlin", "-cp", classes, "MainKt", *files).splitlines()
    assert json.loads(labels) == open_export(files[0]).entities.labels
    assert SPECIAL_LABELS[4] in labels and error == "The model is damaged."
