import csv
import io
import re
import shutil

import numpy as np
import pytest

import tfkge
from tfkge import UserError, compare
from tfkge.api.comparison import Comparison
from tfkge.storage import Run
from tfkge.training import trainer

pytestmark = pytest.mark.slow

SHARED = {"dim": 4, "epochs": 2, "progress": False}
FLAGS = ["--dataset=geo", "--dim=4", "--epochs=2", "--noprogress", "--seeds=2"]


@pytest.fixture(scope="module")
def finished(cached_artifact):
    """A directory with the flagfile `slow.cfg`, and two seeds of it and of DistMult in `runs`."""

    def make(directory):
        directory.mkdir()
        (directory / "slow.cfg").write_text("--model=distmult\n--learning_rate=0.01\n--dim=64\n")
        models = ["distmult", directory / "slow.cfg"]
        tfkge.compare_models(models, "geo", seeds=2, run_dir=directory / "runs", **SHARED)

    return cached_artifact("comparison", make)


@pytest.fixture
def run_command(finished, capsys, monkeypatch):
    """Returns what the command prints for the finished comparison, which it may not train again."""
    monkeypatch.delattr(trainer, "train_embedding")

    def run(*flags):
        models = f"--models=distmult,{finished / 'slow.cfg'}"
        compare.main([*FLAGS, models, f"--run_dir={finished / 'runs'}", *flags])
        return capsys.readouterr().out

    return run


def get_runs(finished, name):
    return [Run(finished / "runs" / name / f"seed-{seed}") for seed in (0, 1)]


@pytest.mark.parametrize("split", ["valid", "test"])
def test_row_aggregates_its_runs(finished, run_command, split):
    rows = list(csv.DictReader(io.StringIO(run_command("--format=csv", f"--split={split}"))))
    assert [row["model"] for row in rows] == ["distmult", "slow"]
    for row in rows:
        runs = get_runs(finished, row["model"])
        for metric in ("mrr", "hits@10"):
            values = [run.metrics[split][metric] for run in runs]
            assert float(row[metric]) == pytest.approx(np.mean(values), rel=1e-5)
            assert float(row[f"{metric}_std"]) == pytest.approx(np.std(values, ddof=1), rel=1e-5)
        assert float(row["mrr_std"]) > 0
        graph = runs[0].graph
        assert int(row["parameters"]) == 4 * (len(graph.entities) + 2 * len(graph.relations))
        seconds = sum(line["train_seconds"] for run in runs for line in run.history)
        assert float(row["seconds"]) == pytest.approx(seconds / 2, rel=1e-5)


def test_shared_flags_override_flagfile(finished):
    settings = get_runs(finished, "slow")[1].settings
    assert (settings["dim"], settings["learning_rate"], settings["seed"]) == (4, 0.01, 1)


def test_text_and_latex_show_the_same_figures(run_command, tmp_path):
    text = run_command()
    run_command(f"--output={tmp_path / 'table.tex'}")
    latex = (tmp_path / "table.tex").read_text()
    figures = re.findall(r"(\d\.\d{3}) ± (\d\.\d{3})", text)
    assert len(figures) == 2 * 4 and "Test MRR" in text
    assert re.findall(r"(\d\.\d{3}) \$\\pm\$ (\d\.\d{3})", latex) == figures
    assert latex.startswith(r"\begin{tabular}{lrrrrrrrr}")
    assert [line.count("&") for line in latex.splitlines() if line.endswith(r"\\")] == [8] * 3


def test_model_name_is_escaped(finished):
    table = Comparison({r"=a_b & \input{x} 5%": get_runs(finished, "slow")[:1]}, "test")
    assert r"=a\_b \& \textbackslash{}input\{x\} 5\% & 1 & " in table.to_latex()
    table.write(written := io.StringIO(), "csv")
    assert written.getvalue().splitlines()[1].startswith("'=a_b")
    assert table["mrr_std"] == [None] and "±" not in str(table)


def test_table_has_embedding_mrr_for_model_with_evidence(finished, geo_run):
    full, plain = Run(geo_run), get_runs(finished, "slow")[0]
    table = Comparison({"full": [full], "plain": [plain]}, "test")
    assert table["mrr"][0] == full.metrics["test"]["mrr"]
    assert table["embedding_mrr"] == [full.metrics["embedding"]["test"]["mrr"], table["mrr"][1]]


def test_interrupted_comparison_resumes_and_reads_test_only_when_asked(
    finished, tmp_path, monkeypatch
):
    def call(**more):
        models = {"../up": {"flagfile": finished / "slow.cfg", "seed": 1}}
        return tfkge.compare_models(models, "geo", seeds=1, run_dir=tmp_path, **SHARED, **more)

    def interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt, match="same command"):
        patch.setattr(Run, "finish", interrupt)
        call(split="valid")
    (run,) = call(split="valid").runs["../up"]
    assert run.path.resolve().parent.parent == tmp_path.resolve()
    assert list(run.metrics) == ["valid"]
    assert call()["mrr"] == [get_runs(finished, "slow")[1].metrics["test"]["mrr"]]


@pytest.mark.parametrize(
    ("change", "message"),
    [({"dim": None}, "trained with dim=4, not dim=32"), ({"split_seed": 1}, "other data")],
)
def test_stored_runs_with_other_settings_raise(finished, tmp_path, change, message):
    directory = shutil.copytree(finished / "runs", tmp_path / "runs")
    with pytest.raises(UserError, match=message):
        tfkge.compare_models("distmult", "geo", run_dir=directory, **SHARED | change)
    assert not (directory / "distmult" / "seed-2").exists()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--dataset=geo", "--models is required"),
        ("--models=rote", "--dataset is required"),
        ("--dataset=geo --models=rote,rotll", "Did you mean 'rotl'"),
        ("--dataset=geo --models=rote,gone.cfg", "gone.cfg is no file"),
        ("--dataset=geo --models=rote,rote", "twice"),
        ("--dataset=geo --models=rote --model=rotl", "takes no --model"),
        ("--dataset=geo --models=rote --notest", "--split"),
        ("--dataset=geo --models=rote --test_fraction=0", "no test split"),
        ("--dataset=geo --models=rote --output=.", "is a directory"),
        (
            "--dataset=geo --models=a/best.cfg,b/best.cfg",
            "'a/best.cfg' and 'b/best.cfg' have other",
        ),
    ],
)
def test_a_mistake_is_named_before_anything_is_trained(tmp_path, monkeypatch, flags, message):
    monkeypatch.chdir(tmp_path)
    for seed, name in enumerate("ab"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "best.cfg").write_text(f"--model=rote\n--split_seed={seed}\n")
    with pytest.raises(UserError) as refusal:
        compare.main([*flags.split(), "--run_dir=runs"])
    assert message in refusal.value.message
    assert not (tmp_path / "runs").exists()
