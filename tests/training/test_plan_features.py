"""Plans keep the entity features: in flags.cfg, on resuming, in a warm start and a comparison."""

import pytest

from tfkge import UserError, cli, train
from tfkge.training import trainer
from tfkge.training.plan import make_nested_plan, make_plan
from tfkge.workflows.comparison import _load_graphs

pytestmark = pytest.mark.slow

TABLE = {"entity": ["Paris", "Lyon", "Atlantis"], "rank": [3, 5, 7]}


@pytest.mark.parametrize("is_file", [True, False])
def test_flagfile_and_resume_restore_the_features(tmp_path, monkeypatch, is_file):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "table.csv").write_text("entity,rank\nParis,3\nLyon,5\nAtlantis,7\n")
    features = {"entity_features": "table.csv" if is_file else TABLE, "categorical_columns": "rank"}
    plan = make_plan("geo", features | {"run_dir": tmp_path / "run"})
    plan.record(plan.run)
    resume = {"run_dir": tmp_path / "run", "resume": True}
    restored = [make_plan("geo", resume | features)]
    monkeypatch.chdir(tmp_path / "run")
    flags = cli.parse([f"--flagfile={tmp_path}/run/flags.cfg"], "", *train.GROUPS)
    restored += [make_plan(flags.pop("dataset"), flags), make_plan(None, resume)]
    restored += [make_plan(tmp_path / "run", {})]
    assert plan.graph.features.columns[0].kind == "category"
    assert {x.graph.fingerprint() for x in restored} == {plan.graph.fingerprint()}
    for dataset, table in (
        (None, "other.csv"),
        (None, TABLE),
        ("geo", TABLE | {"rank": [1, 2, 3]}),
    ):
        with pytest.raises(UserError, match="features"):
            make_plan(dataset, resume | {"entity_features": table})


def test_warm_start_inherits_the_features(tmp_path):
    small = {"dim": 4, "epochs": 1, "evidence": False, "progress": False, "run_dir": tmp_path}
    source = make_plan("geo", small | {"entity_features": TABLE})
    trainer.train(source, stages=trainer.EMBEDDING_STAGES)
    facts, settings = [("Metz", "in_country", "France")], {"warm_start": source.run.path}
    table = {"entity": ["Lyon", "Metz"], "rank": [6, 8]}
    graph = make_plan(facts, settings | {"entity_features": table}).graph
    ids = graph.entities.ids(["Paris", "Lyon", "Atlantis", "Metz"])
    assert graph.features.columns[0].values[ids].tolist() == [3, 6, 7, 8]
    plan = make_plan(facts, settings | {"entity_features": "none"})
    assert make_nested_plan(plan.graph, plan.options, settings).graph.features is None


def test_compared_models_may_differ_in_features():
    settings = {
        "plain": {"dataset": "geo"},
        "rich": {"dataset": "geo", "entity_features": "catalogue"},
    }
    graphs = _load_graphs(settings)
    assert graphs["plain"].features is None and graphs["rich"].features
