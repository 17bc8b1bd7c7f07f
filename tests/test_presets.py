from pathlib import Path

import pytest

from tfkge import cli, train
from tfkge.layers.registry import get_scorer_class
from tfkge.training.config import TrainingConfig

DATASETS = Path(__file__).parents[1] / "datasets"
# A preset may omit these: they do not affect its metrics, or only with a feature it disables.
OPTIONAL_SETTINGS = {"teacher", "warm_start", "add_facts", "refit", "direct_links", "model_options"}
OPTIONAL_SETTINGS |= {"missing_fraction", "feature_epochs", "feature_dim", "text_encoder"}


def parametrize_presets(pattern):
    presets = sorted(DATASETS.glob(pattern))
    assert presets
    return pytest.mark.parametrize("preset", presets, ids=lambda p: f"{p.parent.name}/{p.stem}")


@pytest.fixture
def flags(preset, tmp_path, monkeypatch):
    """Parses the preset's flags from a different working directory."""
    monkeypatch.chdir(tmp_path)
    return cli.parse([f"--flagfile={preset}"], "", *train.GROUPS)


@parametrize_presets("*/*.cfg")
def test_preset_parses_from_any_directory_and_overrides_all_defaults(preset, flags):
    config = TrainingConfig.take(flags)
    layer = get_scorer_class(config.model)
    layer.check_options(config.options())
    assert flags["dataset"] == preset.parent.name
    assert all(Path(teacher).is_file() for teacher in config.teacher)

    optional = OPTIONAL_SETTINGS | (set() if config.teacher else {"teacher_weight"})
    if config.model == "affe" or preset.stem == "teacher":
        optional |= {"eval_candidates"}
    else:  # a row of the paper's tables
        assert (flags["workers"], config.evidence, config.implied) == (1, False, 0)
        assert not config.teacher and config.dim == 32
        assert config.model == preset.stem.partition("_")[0]
    assert set(config.field_names()) - optional - set(flags) == set()

    options = {name: getattr(layer, name) for name in layer.options}
    numeric_options = {name for name, default in options.items() if not isinstance(default, bool)}
    unused = set() if config.options().get("mid", True) else {"gamma"}
    assert numeric_options - unused - {"initial_alpha"} <= set(config.options())
    assert options.get("initial_alpha", 1) == 1  # presets that omit it rely on the paper's value


@parametrize_presets("*/best.cfg")
def test_best_preset_is_32_dimensional_affe_with_reranking(flags):
    assert (flags["model"], flags["dim"], flags["evidence"]) == ("affe", 32, True)


@parametrize_presets("*/rot*l_paper.cfg")
def test_protocol_preset_uses_loss_optimizer_and_grid_of_paper(flags):
    config = TrainingConfig.take(flags)
    assert config.optimizer == {"wn18rr": "dense_adam", "fb15k237": "adagrad"}[flags["dataset"]]
    assert (config.loss, config.filter_negatives, config.bias_rate) == ("bce", True, 1)
    assert config.negative_weight == config.damping == config.averaging == config.self_negative == 0
    assert config.learning_rate in (0.0005, 0.005, 0.05)
    assert config.batch_size in (100, 200, 500)
    assert config.negatives in (50, 200, 500)
