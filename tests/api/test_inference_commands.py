"""The inference commands, on a real run and its export."""

import csv
import io
import json
import shutil
import subprocess
import sys

import numpy as np
import openpyxl
import pytest
from synthetic import to_labels

import tfkge
from tfkge import UserError, convert, describe, discover, evaluate, neighbours, predict
from tfkge.storage.run_directory import RUN_FILES

pytestmark = pytest.mark.slow

HEAVY_PACKAGES = {"tensorflow", "keras", "pyarrow", "psutil", "filelock", "pandas", "scipy"}
QUERY = ["--head=France", "--relation=borders"]


@pytest.fixture(scope="module")
def trained(geo_run):
    return tfkge.load(geo_run)


@pytest.fixture(params=["geo_run", "geo_export"])
def model_path(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def run_copy(geo_run, tmp_path):
    return shutil.copytree(geo_run, tmp_path / "run")


@pytest.fixture
def run_command(capsys):
    def run(command, model_path, *flags):
        command.main([f"--model_path={model_path}", *flags, "--format=jsonl"])
        return list(map(json.loads, capsys.readouterr().out.splitlines()))

    return run


def parse_tsv(text):
    return list(csv.DictReader(io.StringIO(text), delimiter="\t"))


def get_triple(row):
    return row["head"], row["relation"], row["tail"]


def run_in_subprocess(command, *flags):
    """Returns the finished process, its messages, and the packages that it imported."""
    arguments = [sys.executable, "-X", "importtime", "-m", f"tfkge.{command}", *flags]
    process = subprocess.run(arguments, capture_output=True, text=True)
    lines = process.stderr.splitlines()
    imports = [line for line in lines if line.startswith("import time:")]
    packages = {line.rpartition("|")[2].strip().partition(".")[0] for line in imports}
    assert "tfkge" in packages
    return process, [line for line in lines if not line.startswith("import time:")], packages


@pytest.mark.parametrize("command", ["predict", "evaluate", "discover", "neighbours", "convert"])
def test_help_imports_no_heavy_package(command):
    process, _, packages = run_in_subprocess(command, "--help")
    assert "--model_path" in process.stdout
    assert not packages & HEAVY_PACKAGES


def test_run_and_export_agree_without_heavy_imports(trained, model_path):
    flags = f"--model_path={model_path}", *QUERY, "--explain"
    process, messages, packages = run_in_subprocess("predict", *flags)
    assert process.stdout.startswith(
        "query\trank\thead\trelation\ttail\tscore\tprobability\tbecause\n"
    )
    rows, expected = parse_tsv(process.stdout), trained.predict("France", "borders")
    assert len({row["tail"] for row in rows} & set(expected["tail"])) >= 8
    probabilities = trained.score(map(get_triple, rows))["probability"]
    np.testing.assert_allclose(
        [float(row["probability"]) for row in rows], probabilities, atol=0.02
    )
    assert messages == [trained.assumption]
    assert not packages & HEAVY_PACKAGES


def test_neighbours_imports_no_heavy_package(trained, geo_export, run_command):
    flags = "--entity=France", "--top_k=5"
    process, _, packages = run_in_subprocess(
        "neighbours", f"--model_path={trained.run.path}", *flags
    )
    nearest = [row["neighbour"] for row in parse_tsv(process.stdout)]
    assert nearest == trained.neighbours("France", top_k=5)["neighbour"]
    assert (
        len({row["neighbour"] for row in run_command(neighbours, geo_export, *flags)} & {*nearest})
        >= 4
    )
    assert not packages & HEAVY_PACKAGES


def test_user_error_prints_one_line_with_flags(geo_run):
    for flag, message in [
        ("--head=Frnace", "Did you mean 'France'"),
        ("--top_k=0", "--top_k must"),
    ]:
        process, messages, _ = run_in_subprocess("predict", f"--model_path={geo_run}", *QUERY, flag)
        assert (process.returncode, process.stdout, len(messages)) == (1, "", 1)
        assert message in messages[0]


def test_probability_is_independent_of_query_form(model_path, run_command):
    model = tfkge.load(model_path)
    for flags, relation in [([], "borders"), ([], "speaks"), (["--noevidence"], "borders")]:
        query = f"--relation={relation}", "--heads=observed", "--top_k=4"
        result, options = run_command(discover, model_path, *query, *flags), {"evidence": not flags}
        probabilities = [row["probability"] for row in result]
        assert probabilities == sorted(probabilities, reverse=True) and probabilities[-1] > 0.02
        for row in result:
            head, _, tail = triple = get_triple(row)
            assert not model.predict(*triple)["known"].any()
            tables = [
                model.predict(head, relation, top_k=50, **options),
                model.predict(None, relation, tail, top_k=200, **options),
                model.predict(head, None, tail, **options),
                model.predict(*triple, **options),
                model.score([triple], **options),
            ]
            matches = [
                x["probability"] for table in tables for x in table if get_triple(x) == triple
            ]
            assert len(matches) == len(tables)
            del matches[1]  # the head query, whose own order caps or moves it
            assert matches == pytest.approx([row["probability"]] * len(matches), abs=0.02)


def test_discover_scores_every_pair_with_few_tails(trained):
    tails, heads = ["Spanish", "French", "Arabic"], trained.entities.labels[:300]
    result = trained.discover("speaks", heads=heads, tails=tails, top_k=5)
    scored = trained.score([(head, "speaks", tail) for head in heads for tail in tails])
    best = sorted(
        (row for row in scored if row["probability"] < 1), key=lambda x: -x["probability"]
    )
    assert list(map(get_triple, result)) == list(map(get_triple, best[:5]))
    first = next(iter(result))
    query = trained.predict(first["head"], "speaks", candidates=tails)
    assert first["score"] == pytest.approx(query["score"][query["tail"].index(first["tail"])])


@pytest.mark.parametrize("split", ["train", "test"])
def test_recorded_fact_is_marked_known(trained, model_path, split):
    graph, model = trained.run.graph, tfkge.load(model_path)
    facts = to_labels(graph, graph.split(split)[:40])
    for evidence in (True, False):
        result = model.predict_many(facts, evidence=evidence)
        assert result["known"].all() and (result["probability"] == 1).all()
    heads = model.predict(None, "in_continent", "Europe", top_k=1000, include_known=True)
    assert "France" in heads["head"][: heads["known"].sum()]


def test_relations_are_found_in_either_direction_with_reasons(model_path, run_command):
    for ends in (["--head=Lyon", "--tail=Europe"], ["--head=Europe", "--tail=Lyon"]):
        best, *_ = run_command(predict, model_path, *ends, "--include_known", "--explain")
        assert (*get_triple(best), best["known"]) == ("Lyon", "in_continent", "Europe", True)
        assert best["because"][0]["confidence"] > 0.9


def test_reasons_are_paths_of_recorded_facts_from_head_to_tail(trained, model_path, run_command):
    graph = trained.run.graph
    recorded = set(to_labels(graph, graph.all_triples()))
    rows = run_command(
        predict, model_path, "--relation=borders", "--tail=Peru", "--explain", "--top_k=3"
    )
    rows += run_command(discover, model_path, "--relation=speaks", "--heads=observed", "--explain")
    assert sum(bool(row["because"]) for row in rows) > len(rows) / 2
    for row in rows:
        for path in row["because"]:
            current = row["head"]
            for head, relation, tail in path["facts"]:
                assert (head, relation, tail) in recorded and current in (head, tail)
                current = tail if current == head else head
            assert current == row["tail"]


def test_valid_queries_are_answered_before_invalid_lines_raise(geo_export, tmp_path):
    queries, output = tmp_path / "queries.tsv", tmp_path / "answers.jsonl"
    queries.write_text(
        "France\tborders\t?\nAtlantis\tborders\t?\n?\tborders\tPeru\nPeru\t?\tFiji\n"
    )
    flags = [f"--model_path={geo_export}", f"--queries={queries}", "--top_k=2"]
    with pytest.raises(UserError, match="No answer to 1 line"):
        predict.main([*flags, f"--output={output}"])
    numbers = [json.loads(line)["query"] for line in output.read_text().splitlines()]
    assert numbers == [1, 1, 3, 3, 4, 4]
    with pytest.raises(UserError, match="would replace queries"):
        predict.main([*flags, f"--output={queries}"])


def test_workbook_output_has_answers_and_reasons(trained, tmp_path):
    flags = f"--model_path={trained.run.path}", *QUERY, "--explain"
    predict.main([*flags, f"--output={tmp_path}/x.xlsx"])
    header, first, *_ = openpyxl.load_workbook(tmp_path / "x.xlsx").active.values
    expected = next(iter(trained.predict("France", "borders", explain=True)))
    row = dict(zip(header, first, strict=True))
    assert (row["rank"], row["tail"]) == (1, expected["tail"])
    assert row["probability"] == pytest.approx(expected["probability"], rel=1e-5)
    assert row["because"] == str(expected["because"])


def test_output_never_overwrites_model_file(run_copy, geo_export, tmp_path):
    export, link = shutil.copy(geo_export, tmp_path), tmp_path / "link.tsv"
    link.symlink_to(run_copy / "weights.npz")
    before = {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}
    commands = [(predict, QUERY), (discover, QUERY[1:]), (neighbours, ["--entity=Peru"])]
    for command, flags in commands:
        for output in [export, link, *(run_copy / name for name in RUN_FILES)]:
            paths = f"--model_path={run_copy}", f"--output={output}", "--format=tsv"
            with pytest.raises(UserError, match="would replace"):
                command.main([*paths, *flags])
    assert {path: path.read_bytes() for path in before} == before
    predict.main([f"--model_path={run_copy}", *QUERY, f"--output={run_copy}/answers.tsv"])
    assert len(parse_tsv((run_copy / "answers.tsv").read_text())) == 10


def test_evaluate_reproduces_metrics_from_before_refit(trained, capsys):
    def run_evaluate(*flags):
        evaluate.main([f"--model_path={trained.run.path}", *flags])
        return capsys.readouterr().out

    result, embedding_only = (
        json.loads(run_evaluate("--json", x)) for x in ("--evidence", "--noevidence")
    )
    embedding = trained.metrics["embedding"]["test"]
    for metrics, expected in [(result, trained.metrics["test"]), (embedding_only, embedding)]:
        assert {key: metrics[key] for key in expected} == pytest.approx(expected, rel=2e-3)
    assert result["embedding"] == pytest.approx(embedding, rel=2e-3)
    assert result["mrr"] > embedding_only["mrr"] > 2 * result["popularity"]["mrr"]
    assert sum(row["queries"] for row in result["per_relation"].values()) == result["queries"]
    assert result["seconds"] > 0
    assert "Restricted to each relation's range" in run_evaluate(
        "--candidates=observed", "--split=valid"
    )


def test_external_facts_are_ranked_with_run_filter(trained, tmp_path):
    graph, expected = trained.run.graph, trained.evaluate()
    test = tfkge.Table.from_rows(
        dict(zip(("head", "relation", "tail"), fact, strict=True))
        for fact in to_labels(graph, graph.test)
    )
    test.write(tmp_path / "my_test.csv")
    from_file = trained.evaluate(dataset=tmp_path / "my_test.csv")
    assert (from_file.metrics, from_file.popularity) == (expected.metrics, expected.popularity)
    for facts, count in [(test.to_pandas()[:50], 50), (to_labels(graph, graph.test[:3]), 3)]:
        ranks = expected.ranks.reshape(2, -1)[:, :count].ravel()
        assert trained.evaluate(dataset=facts).ranks.tolist() == ranks.tolist()


def test_validation_facts_are_scored_out_of_fold(trained, caplog):
    graph = trained.run.graph
    result = trained.evaluate(dataset=to_labels(graph, graph.valid))
    assert result.metrics == pytest.approx(trained.metrics["valid"], rel=1e-3)
    assert "was validated on" in caplog.text


def test_evaluation_on_learnt_or_stored_facts_raises(trained, geo_export):
    graph, export = trained.run.graph, tfkge.load(geo_export)
    embedding_only = trained.evaluate(evidence=False).metrics
    assert trained.evaluate(dataset="geo", evidence=False).metrics == embedding_only
    for dataset, options in [("geo", {"split_seed": 1}), (to_labels(graph, graph.train[:3]), {})]:
        with pytest.raises(UserError, match="was trained on"):
            trained.evaluate(dataset=dataset, **options)
    with pytest.raises(UserError, match="split_seed describes a dataset"):
        trained.evaluate(split_seed=1)
    for dataset in ("geo", trained.run.path, to_labels(graph, graph.test[:3])):
        for evidence in (True, False):
            with pytest.raises(UserError, match="exported with held_out=True"):
                export.evaluate(dataset=dataset, evidence=evidence)
    assert export.evaluate(dataset=[("Peru", "borders", "Fiji")]).metrics["queries"] == 2


def test_new_entity_similar_to_known_one_logs_warning(trained, caplog):
    trained.with_facts(
        [
            ("Annecy", "in_country", "France"),
            ("peru", "borders", "Chile"),
            ("Argnetina", "borders", "Chile"),
        ]
    )
    warnings = [record.message for record in caplog.records if record.levelname == "WARNING"]
    assert len(warnings) == 2
    assert "'peru' is taken to be new. If you meant 'Peru'" in caplog.text
    assert "'Argnetina' is taken to be new. If you meant 'Argentina'" in caplog.text


def test_describe_reads_run(geo_run, capsys):
    describe.main([f"--dataset={geo_run}"])
    from_run = capsys.readouterr().out
    describe.main(["--dataset=geo"])
    assert from_run == capsys.readouterr().out != ""


def test_unfinished_run_names_resume_command(run_copy, run_command, caplog):
    (run_copy / "metrics.json").unlink()
    assert len(run_command(predict, run_copy, *QUERY)) == 10
    assert "has not finished" in caplog.text and f"--run_dir={run_copy} --resume" in caplog.text
    (run_copy / "weights.npz").unlink()
    with pytest.raises(UserError, match="--resume"):
        run_command(predict, run_copy, *QUERY)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [("run.json", None, r"run\.json is missing"), ("calibration.json", "{}", "is damaged")],
)
def test_corrupt_run_names_cause(run_copy, name, content, message):
    (run_copy / name).write_text(content) if content else (run_copy / name).unlink()
    with pytest.raises(UserError, match=message):
        predict.main([f"--model_path={run_copy}", *QUERY])


def test_invalid_flags_name_cause(geo_run, geo_export, tmp_path):
    run, export = f"--model_path={geo_run}", f"--model_path={geo_export}"
    for command, flags, message in [
        (predict, [run], "Give two of"),
        (predict, [run, *QUERY, "--queries=q.tsv"], "Give two of"),
        (predict, [run, f"--queries={tmp_path}/q.tsv"], "q.tsv"),
        (predict, QUERY, "--model_path is required"),
        (predict, [f"--model_path={tmp_path}/none", *QUERY], "does not exist"),
        (predict, [f"--model_path={tmp_path}", *QUERY], "SavedModel"),
        (predict, [run, *QUERY, "--delimiter=tab"], "--delimiter describes a file"),
        (predict, [run, *QUERY, "--names=n.tsv"], "Give --names when training"),
        (predict, [run, *QUERY, f"--output={tmp_path}"], "is a directory"),
        (predict, [run, *QUERY, f"--output={tmp_path}/x.xls"], ".xlsx"),
        (discover, [run, "--relation=borders", "--explain", "--noevidence"], "needs the evidence"),
        (evaluate, [export], "Give --dataset"),
        (evaluate, [run, "--split=tset"], "Did you mean 'test'"),
        (evaluate, [run, f"--dataset={geo_run}", "--columns=1,3,2"], "does not apply"),
        (convert, [run, "--to=hole", f"--run_dir={tmp_path}/new"], "Cannot convert"),
        (convert, [run, "--to=hole", f"--run_dir={geo_run}"], "not empty"),
        (convert, [export, "--to=hole", "--run_dir=new"], "is an export"),
    ]:
        with pytest.raises(UserError) as raised:
            command.main(flags)
        assert message in raised.value.message
    assert not any(tmp_path.iterdir())
