"""Keras callbacks, schedules, losses and entity encoders in `tfkge.fit`."""

import signal

import numpy as np
import pytest
from processes import assert_same_run, weights
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import tfkge
from tfkge.api.fitting import plan_fit
from tfkge.backend import keras, tf
from tfkge.losses import SelfAdversarialLoss
from tfkge.training.progress import Progress
from tfkge.training.trainer import EMBEDDING_STAGES, train

pytestmark = pytest.mark.slow

# The tests share these shapes, and so one compiled step for each number of workers.
SETTINGS = {"model": "rote", "epochs": 6, "eval_every": 1, "progress": False, "test": False}
every_worker_count = pytest.mark.parametrize("workers", [1, 2])


@pytest.fixture
def fit(kinds):
    def fit_embedding(**arguments):
        return train(*plan_fit(kinds, **SETTINGS | arguments), EMBEDDING_STAGES)

    return fit_embedding


class Recorder(keras.callbacks.Callback):
    """Records each epoch's logs and entity table, then calls `action(model, epoch)`."""

    def __init__(self, action=lambda model, epoch: None):
        super().__init__()
        self.action, self.hooks, self.logs, self.tables = action, [], [], []

    def on_train_begin(self, logs=None):
        self.hooks.append("train_begin")

    def on_epoch_begin(self, epoch, logs=None):
        self.hooks.append(f"epoch_{epoch}")

    def on_train_batch_end(self, batch, logs=None):
        self.last_batch = batch, logs["loss"]

    def on_epoch_end(self, epoch, logs=None):
        self.logs.append(dict(logs))
        self.tables.append(self.model.entity_table.numpy())
        self.action(self.model, epoch)

    def on_train_end(self, logs=None):
        self.hooks.append("train_end")


class StepSchedule(keras.optimizers.schedules.LearningRateSchedule):
    def __init__(self, last_step):
        self.last_step = last_step

    def __call__(self, step):
        return tf.cond(step <= self.last_step, lambda: 0.25, lambda: 0.0)


def make_encoder(graph):
    keras.utils.set_random_seed(0)
    layers = keras.layers
    return keras.Sequential(
        [layers.Embedding(len(graph.entities), 16), layers.Dropout(0.1), layers.Dense(8)]
    )


def interrupt_after_second_epoch(entry):
    if entry["epoch"] == 2:
        signal.raise_signal(signal.SIGINT)


@pytest.mark.extended
@every_worker_count
def test_callback_sees_saved_weights_and_does_not_change_training(fit, workers):
    recorder = Recorder()
    run, expected = fit(callbacks=[recorder], workers=workers), fit(workers=workers)
    assert_same_run(run.path, expected.path)
    assert recorder.hooks == ["train_begin", *(f"epoch_{x}" for x in range(6)), "train_end"]
    for logs, entry in zip(recorder.logs, run.history, strict=True):
        assert (logs["loss"], logs["val_mrr"]) == (entry["loss"], entry["valid"]["mrr"])
    assert recorder.last_batch == (recorder.params["steps"] - 1, run.history[-1]["loss"])
    best = recorder.tables[Progress.load(run).saved_epoch - 1]
    np.testing.assert_array_equal(run.build_model().entity_table, best)


@every_worker_count
def test_early_stopping_restores_its_best_weights(fit, workers):
    """No later epoch beats the first by `min_delta`, though their MRR is higher."""
    stopping = keras.callbacks.EarlyStopping("val_mrr", 1.0, 2, restore_best_weights=True)
    recorder = Recorder()
    run = fit(callbacks=[stopping, recorder], workers=workers)
    scores = [entry["valid"]["mrr"] for entry in run.history]
    assert len(scores) == 3 and run.metrics["valid"]["mrr"] == scores[0] < scores[2]
    assert Progress.load(run).saved_epoch == 1
    np.testing.assert_array_equal(run.build_model().entity_table, recorder.tables[0])


@every_worker_count
def test_reduce_lr_on_plateau_changes_step_size(fit, workers):
    plateau = keras.callbacks.ReduceLROnPlateau("val_mrr", 1e-12, patience=2, min_delta=1.0)
    recorder = Recorder()
    fit(callbacks=[plateau, recorder], workers=workers, averaging=0)
    changes = np.abs(np.diff(recorder.tables, axis=0)).max(axis=(1, 2))
    assert (changes > 1e-6).tolist() == [True, True, False, False, False]
    assert recorder.logs[3]["learning_rate"] == pytest.approx(0.25e-12)


@every_worker_count
def test_training_continues_from_weights_that_callback_sets(fit, workers):
    def shift_entities(model, epoch):
        if epoch == 2:
            model.entity_table.assign(np.arange(model.num_entities)[:, None] * np.ones(32) / 100)
            model.optimizer.learning_rate = 0.0

    recorder = Recorder(shift_entities)
    fit(callbacks=[recorder], workers=workers, epochs=5)
    table = recorder.tables[-1]
    np.testing.assert_allclose(table[:, 0], np.arange(len(table)) / 100, atol=1e-5)


def test_tensorboard_checkpoint_and_progress_bar(fit, tmp_path, capsys, recwarn):
    path = tmp_path / "best.keras"
    callbacks = [
        keras.callbacks.TensorBoard(tmp_path / "logs", histogram_freq=3),
        keras.callbacks.ModelCheckpoint(path, "val_mrr", save_best_only=True),
    ]
    run = fit(callbacks=callbacks, run_dir=tmp_path / "run", eval_every=2, progress=True)
    expected = {x["epoch"] - 1: x["valid"]["mrr"] for x in run.history if "valid" in x}
    for directory in (tmp_path / "logs", run.path / "tensorboard"):
        events = EventAccumulator(str(directory / "validation")).Reload().Tensors("epoch_mrr")
        logged = {event.step: float(tf.make_ndarray(event.tensor_proto)) for event in events}
        assert logged == pytest.approx(expected)
    saved = keras.saving.load_model(path)
    np.testing.assert_array_equal(saved.entity_table, run.build_model().entity_table)
    output = capsys.readouterr()
    assert not output.out and "6/6" in output.err and "best val_mrr" in output.err
    assert "\x1b" not in output.err and "\b" not in output.err
    assert not [warning for warning in recwarn if warning.category is UserWarning]


def test_stop_and_learning_rate_survive_resume(fit, tmp_path, caplog):
    def stop(model, epoch):
        model.optimizer.learning_rate, model.stop_training = 0.0, epoch == 2

    recorder = Recorder(stop)
    settings = {"run_dir": tmp_path, "resume": True, "eval_every": 2, "averaging": 0}
    history = fit(**settings, callbacks=[recorder]).history
    assert len(history) == 3 and "valid" in history[-1]
    assert fit(**settings).history == history
    assert "started with the callbacks Recorder" in caplog.text
    resumed = Recorder()
    assert len(fit(**settings, epochs=7, callbacks=[resumed]).history) == 7
    np.testing.assert_array_equal(resumed.tables[-1], recorder.tables[0])


def test_schedule_applies_per_step_and_must_be_repeated_to_resume(fit, tmp_path):
    recorder = Recorder()
    constant = fit(learning_rate=StepSchedule(10**6), callbacks=[recorder])
    assert_same_run(constant.path, fit(learning_rate=0.25).path)
    last_step = 3 * recorder.params["steps"] - 1
    settings = {"averaging": 0, "eval_every": 0}
    expected = weights(fit(**settings, epochs=3, run_dir=tmp_path / "short").path)

    settings |= {"run_dir": tmp_path / "run", "resume": True}
    with pytest.raises(KeyboardInterrupt):
        fit(
            **settings, learning_rate=StepSchedule(last_step), on_epoch=interrupt_after_second_epoch
        )
    for other in (None, StepSchedule(5)):
        with pytest.raises(tfkge.UserError, match=rf"with StepSchedule\(last_step={last_step}\)"):
            fit(**settings, learning_rate=other)
    run = fit(**settings, learning_rate=StepSchedule(last_step))
    np.testing.assert_array_equal(weights(run.path), expected)


def test_keras_loss_trains_and_builtin_loss_is_stored_as_settings(fit, tmp_path):
    run = fit(loss=keras.losses.CategoricalCrossentropy(from_logits=True), run_dir=tmp_path)
    expected = fit(loss="softmax")
    np.testing.assert_allclose(weights(run.path), weights(expected.path), atol=1e-3)
    with pytest.raises(tfkge.UserError, match="started with CategoricalCrossentropy"):
        fit(run_dir=tmp_path, resume=True, epochs=7)
    run = fit(loss=SelfAdversarialLoss(negative_weight=2, temperature=1))
    assert_same_run(run.path, fit(negative_weight=2, temperature=1).path)


def test_entity_encoder_trains_resumes_and_is_materialized(fit, kinds, tmp_path):
    encoder, ids = make_encoder(kinds), np.arange(len(kinds.entities))
    expected = fit(entity_encoder=encoder, epochs=12)
    assert expected.metrics["valid"]["mrr"] > 0.8
    np.testing.assert_allclose(expected.build_model().entity_table, encoder(ids), atol=1e-6)

    settings = {"run_dir": tmp_path, "resume": True, "epochs": 12}
    with pytest.raises(KeyboardInterrupt):
        fit(**settings, entity_encoder=make_encoder(kinds), on_epoch=interrupt_after_second_epoch)
    with pytest.raises(tfkge.UserError, match=r"Sequential.* as entity_encoder"):
        fit(**settings)
    fit(**settings, entity_encoder=make_encoder(kinds))
    assert_same_run(tmp_path, expected.path)


@pytest.mark.usefixtures("skip_report_and_conversion")
def test_refit_with_decayed_schedule_updates_encoder_and_answers_without_it(kinds, tmp_path):
    # 12 epochs have about 200 steps, so the rate is 0 before the refit.
    schedule = keras.optimizers.schedules.PiecewiseConstantDecay([180], [0.3, 0.0])
    encoder = make_encoder(kinds)
    settings = SETTINGS | {"epochs": 12, "run_dir": tmp_path}
    tfkge.fit(kinds, **settings, entity_encoder=encoder, learning_rate=schedule)
    loaded = tfkge.load(tmp_path)
    vectors = loaded.vectors(kinds.entities.labels)
    np.testing.assert_allclose(vectors, encoder(np.arange(len(vectors))), atol=1e-6)
    assert np.abs(vectors - loaded.run.build_model(held_out=True).entity_table).max() > 0.01
    assert loaded.predict("3:0", "likes", include_known=True)["tail"][0].startswith("3-")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"callbacks": [print]}, "Callback instances.*on_epoch"),
        ({"callbacks": [keras.callbacks.EarlyStopping()]}, "monitor='val_mrr'"),
        (
            {
                "callbacks": [keras.callbacks.ReduceLROnPlateau("loss")],
                "learning_rate": StepSchedule(1),
            },
            "cannot change a schedule",
        ),
        ({"learning_rate": lambda step: 0.1}, "number or a Keras LearningRateSchedule"),
        ({"loss": keras.losses.CategoricalCrossentropy()}, "from_logits=True"),
        ({"loss": keras.losses.Hinge}, "Loss instance"),
        ({"loss": keras.losses.Hinge(), "margin": 2}, "margin applies only"),
        ({"entity_encoder": len}, "must be a Keras layer"),
        ({"entity_encoder": keras.layers.Embedding(9, 8)}, "ids from 0 to 143"),
        ({"entity_encoder": keras.layers.Embedding(144, 8), "dim": 4}, r"dim=4.*\[3, 8\]"),
        ({"entity_encoder": keras.layers.Embedding(144, 8), "workers": 2}, "workers=2"),
    ],
)
def test_invalid_keras_object_is_reported_before_any_write(fit, tmp_path, arguments, message):
    with pytest.raises(tfkge.UserError, match=message):
        fit(**arguments, run_dir=tmp_path / "run")
    assert not (tmp_path / "run").exists()
