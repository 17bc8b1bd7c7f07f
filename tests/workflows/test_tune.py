import os
import re
import types

import pytest

import tfkge
from tfkge import UserError, cli, tune
from tfkge.training import trainer
from tfkge.training.config import Source
from tfkge.training.plan import GROUPS, make_plan

pytest.importorskip("optuna")

FLAGS = ["--dataset=geo", "--model=transe", "--dim=4", "--epochs=2", "--eval_every=1"]


@pytest.mark.slow
def test_search_resumes_and_best_flagfile_reproduces_its_mrr(tmp_path, caplog, monkeypatch):
    monkeypatch.delattr(os, "symlink")  # as on Windows, for most users
    trained, train = [], trainer.train

    def record_run(*arguments, **options):
        run = train(*arguments, **options)
        trained.append((run.settings["model"], run.settings.get("workers"), list(run.metrics)))
        return run

    monkeypatch.setattr(trainer, "train", record_run)
    flags = [*FLAGS, "--learning_rate=1e-9", "--workers=1", f"--study_dir={tmp_path}"]
    ranges = "--search=learning_rate=0.1:1,margin=1|2"
    with caplog.at_level("INFO", "tfkge"):
        tune.main([*flags, ranges, "--trials=1"])
        assert "--learning_rate=1e-09" in (tmp_path / "best.cfg").read_text()
        tune.main([*flags, ranges, "--trials=2"])
        tune.main([*flags, ranges, "--trials=2"])
    assert re.findall(r"Trial (\d)", caplog.text) == ["0", "1"]
    assert trained == [("transe", 1, ["valid"])] * 2

    best = (tmp_path / "best.cfg").read_text()
    assert re.search(r"--model_options=margin=[12]\.0\n", best)
    again = tfkge.compare_models([tmp_path / "best.cfg"], seeds=1, split="valid", progress=False)
    assert f"MRR of {again['mrr'][0]:.4f}" in best
    with pytest.raises(UserError, match="searches other data, settings or ranges"):
        tune.main([*flags, "--search=noise=0:1", "--trials=3"])


def test_trial_trains_configuration_of_best_flagfile(tmp_path, monkeypatch):
    configs = []

    def record_config(plan, *_):
        configs.append(plan.config)
        return types.SimpleNamespace(metrics={"valid": {"mrr": len(configs) / 10}})

    monkeypatch.setattr(trainer, "train", record_config)
    tune.main(["--dataset=geo", "--self_training", "--trials=2", f"--study_dir={tmp_path}"])
    flags = cli.parse([f"--flagfile={tmp_path}/best.cfg"], "", Source, *GROUPS)
    assert make_plan(flags.pop("dataset"), flags).config == configs[1] != configs[0]
    assert configs[1].self_training


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--search=noise=0:1", "budget"),
        ("--trials=1 --search=noize=0:1", "Did you mean 'noise'"),
        ("--trials=1 --search=noise=much", "low:high"),
        ("--trials=1 --search=noise=1:0", "low:high"),
        ("--trials=1 --search=dropout=0:2", "at most 0.9"),
        ("--trials=1 --search=loss=bce|sotfmax", "Did you mean 'softmax'"),
        ("--trials=1 --search=evidence=true|false", "cannot vary evidence"),
        ("--trials=1 --valid_fraction=0", "needs a validation split"),
        ("--trials=1 --run_dir=run", "takes no --run_dir"),
    ],
)
def test_invalid_search_raises_before_creating_study(tmp_path, flags, message):
    with pytest.raises(UserError) as refusal:
        tune.main([*FLAGS, f"--study_dir={tmp_path / 'study'}", *flags.split()])
    assert message in refusal.value.message
    assert not (tmp_path / "study").exists()
