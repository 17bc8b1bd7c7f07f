"""Export destinations, failed writes, corrupt exports and plain embeddings."""

import json
import os
import shutil
import subprocess
import sys
import zipfile
from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

import numpy as np
import pytest
from random_runs import SPECIAL_LABELS, compute_keras_scores

import tfkge
from tfkge import export as command
from tfkge.backend import tf
from tfkge.exporting import contents, metadata, open_export, saved_model, verification
from tfkge.exporting.saved_model_reader import ARCHIVE, list_model_files
from tfkge.exporting.writing import export_run
from tfkge.storage import Run, migrations
from tfkge.utils import limits
from tfkge.utils.errors import UserError

pytestmark = pytest.mark.slow


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def test_command_prints_only_its_report(run, tmp_path, capfd):
    command.main([f"--model_path={run.path}", "--include_facts", f"--output={tmp_path}/a/b.tflite"])
    output, errors = capfd.readouterr()
    assert output.startswith("Wrote ") and output.count("\n") == 1 and not errors
    assert (tmp_path / "a/b.tflite").read_bytes() == (run.path / "model.tflite").read_bytes()


def test_symlink_is_followed_and_mode_is_kept(run, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "private").touch(0o600)
    (tmp_path / "link").symlink_to("private")
    export_run(run, "tflite", "~/link", include_facts=True)
    assert (tmp_path / "link").is_symlink() and (tmp_path / "link").stat().st_mode & 0o777 == 0o600
    assert (tmp_path / "private").read_bytes() == (run.path / "model.tflite").read_bytes()


def test_pipe_receives_the_export_without_the_report(run, tmp_path, capsys):
    os.mkfifo(tmp_path / "pipe")
    with ThreadPoolExecutor() as pool:
        received = pool.submit((tmp_path / "pipe").read_bytes)
        command.main([f"--model_path={run.path}", "--include_facts", f"--output={tmp_path}/pipe"])
    assert received.result() == (run.path / "model.tflite").read_bytes()
    assert capsys.readouterr().out == ""


@pytest.mark.parametrize("format", ["tflite", "saved_model", "npz", "projector"])
def test_failed_write_names_the_path_and_leaves_no_file(run, tmp_path, format):
    resource = pytest.importorskip("resource")
    options = {"include_facts": True} if format == "tflite" else {}
    if options:  # caches the conversion, which writes temporary files
        export_run(run, format, tmp_path / "out", **options).path.unlink()
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    with pytest.raises(UserError, match=f"Could not write {tmp_path}/out: "):
        try:
            resource.setrlimit(resource.RLIMIT_FSIZE, (2000, before[1]))  # as on a full disk
            export_run(run, format, tmp_path / "out", **options)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, before)
    assert read_files(tmp_path) == {}


def test_concurrent_saved_models_get_distinct_versions(run, tmp_path, monkeypatch):
    def write(directory, *_):
        shutil.copytree(run.path / "saved_model/1", directory)
        both_written.wait(60)

    both_written = Barrier(2)
    monkeypatch.setattr(saved_model, "write_saved_model", write)
    monkeypatch.setattr(verification, "verify_export", lambda *_: (0.0, 1.0))
    (tmp_path / "9").mkdir()
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda _: export_run(run, "saved_model", tmp_path), range(2)))
    assert sorted(path.name for path in tmp_path.iterdir()) == ["10", "11", "9"]
    assert open_export(tmp_path).path.name == "11"


@pytest.mark.parametrize("flag", ["--help", "--format=onnx", "--quantise=int8"])
def test_help_and_flag_errors_need_no_tensorflow(flag):
    script = (
        "import runpy, sys; sys.modules['tensorflow'] = None; "
        "runpy.run_module('tfkge.export', run_name='__main__')"
    )
    command = [sys.executable, "-c", script, "--model_path=x", flag]
    process = subprocess.run(command, capture_output=True, text=True)
    assert (
        "--quantize" in process.stdout if flag == "--help" else "error: Unknown" in process.stderr
    )


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--format=npz", "--quantize=int8"], "not for format='npz'"),
        (["--output={run}"], "is a directory"),
        (["--output={run}/projector/vectors.tsv"], "not a tfkge export"),
        (["--output={run}/embeddings.npz"], "not a tfkge export in this format"),
        (["--format=npz", "--output={run}/weights.npz"], "run's own files"),
        (["--format=npz", "--output={run}/refit_weights.npz"], "run's own files"),
        (["--format=saved_model", "--output={run}/model.tflite"], "is a file"),
        (["--format=saved_model", "--output={run}/saved_model/1"], "itself a SavedModel"),
        (["--model_path={run}/model.tflite"], "not a run directory"),
    ],
)
def test_invalid_flags_change_no_file(run, flags, message):
    before = read_files(run.path)
    with pytest.raises(UserError, match=message):
        command.main([f"--model_path={run.path}", *(flag.format(run=run.path) for flag in flags)])
    assert read_files(run.path) == before


def test_projector_does_not_overwrite_other_files(run, tmp_path):
    (tmp_path / "metadata.tsv").write_text("mine")
    with pytest.raises(UserError, match="not a tfkge export"):
        export_run(run, "projector", tmp_path)
    assert read_files(tmp_path) == {tmp_path / "metadata.tsv": b"mine"}


def test_exporting_again_gives_the_new_weights(run, tmp_path):
    retrained = Run.open(shutil.copytree(run.path, tmp_path / "run"))
    model = retrained.build_model()
    model.entity_table.assign(vectors := 2 * model.entity_table.numpy())
    retrained.save_weights(model)
    path = export_run(retrained, "tflite", include_facts=True).path
    assert (open_export(path).vectors(np.arange(60)) == vectors).all()
    vectors = vectors[np.argsort(retrained.graph.entities.labels)]
    assert (np.load(export_run(retrained, "npz").path)["entity_vectors"] == vectors).all()
    assert (
        np.loadtxt(export_run(retrained, "projector").path / "vectors.tsv", "f4") == vectors
    ).all()


def test_changing_the_keras_model_changes_no_export(run, tmp_path):
    predictor = tfkge.load(run.path)
    model = predictor.model
    model.entity_table.assign(2 * model.entity_table.numpy())
    for name, options in [("model.tflite", {"include_facts": True}), ("embeddings.npz", {})]:
        report = predictor.export(tmp_path / name, **options)
        assert report.path.read_bytes() == (run.path / name).read_bytes()


@pytest.mark.parametrize("array", ["tail_bias", "vectors"])
def test_export_that_fails_verification_is_discarded(run, monkeypatch, array):
    def reverse_array(*arguments, encode_entities=contents.encode_entities):
        arrays = encode_entities(*arguments)
        return arrays | {array: arrays[array][::-1]}

    monkeypatch.setattr(contents, "encode_entities", reverse_array)
    before = read_files(run.path)
    with pytest.raises(UserError, match="disagrees"):
        export_run(run, "tflite", include_facts=True)
    assert read_files(run.path) == before


def test_memory_is_validated_before_the_weights_are_read(run, monkeypatch):
    monkeypatch.setattr(limits, "get_memory_limit", lambda: 10**9)
    monkeypatch.setattr(contents, "read_embedding", pytest.fail)
    with pytest.raises(UserError, match=r"needs about 1\.\d GB"):
        export_run(run, "tflite")


def test_archive_starts_at_the_documented_offset(run):
    content = (run.path / "model.tflite").read_bytes()
    offset = int.from_bytes(content[-6:-2], "little")
    start = int.from_bytes(content[offset + 42 : offset + 46], "little")
    with zipfile.ZipFile(run.path / "model.tflite") as archive:
        assert start == json.loads(archive.read("tfkge.json"))["checksums"]["model"]["bytes"]
    assert content[start : start + 4] == b"PK\x03\x04"


def test_corrupt_tflite_file_never_gives_a_wrong_answer(run, tmp_path):
    def open_and_call(data):
        (tmp_path / "copy.tflite").unlink(missing_ok=True)
        (tmp_path / "copy.tflite").write_bytes(data)
        export = open_export(tmp_path / "copy.tflite")
        scores = export.call("score_all", entities=[1], relations=[0], directions=[0])["scores"]
        return scores.tolist(), export.entities.labels, export.relations.labels, export.description

    content = (run.path / "model.tflite").read_bytes()
    expected = open_and_call(content)
    with zipfile.ZipFile(run.path / "model.tflite") as archive:
        archive_start = archive.infolist()[0].header_offset
    for length in (0, 100, archive_start, len(content) - 1):
        with pytest.raises(UserError, match="damaged"):
            open_and_call(content[:length])
    for position in [*range(0, archive_start, 4999), *range(archive_start, len(content), 7)]:
        flipped = bytearray(content)
        flipped[position] ^= 0x10
        try:
            assert (
                open_and_call(flipped) == expected and position >= archive_start
            )  # such as a date
        except UserError as error:
            assert "damaged" in str(error)


@pytest.mark.parametrize(
    "name", ["saved_model.pb", "variables/variables.data-00000-of-00001", ARCHIVE]
)
def test_corrupt_saved_model_is_refused(run, tmp_path, name):
    copy = shutil.copytree(run.path / "saved_model/1", tmp_path / "copy")
    flipped = bytearray((copy / name).read_bytes())
    flipped[100] ^= 1
    (copy / name).write_bytes(flipped)
    with pytest.raises(UserError, match="damaged"):
        open_export(copy)
    (copy / name).unlink()
    with pytest.raises(UserError, match=r"damaged|nor a SavedModel"):
        open_export(copy)


def test_a_newer_format_is_refused(tmp_path):
    with zipfile.ZipFile(tmp_path / "new.tflite", "w") as archive:
        archive.writestr(
            "tfkge.json", json.dumps({"format_version": migrations.FORMAT_VERSION + 1})
        )
    with pytest.raises(UserError, match="Upgrade"):
        open_export(tmp_path / "new.tflite")


@pytest.mark.parametrize(
    "write",
    [
        lambda path: tf.io.write_file(path, "text"),
        lambda path: tf.raw_ops.SaveV2(
            prefix=path, tensor_names=["x"], shape_and_slices=[""], tensors=[1.0]
        ),
    ],
)
def test_a_saved_model_that_writes_files_is_not_loaded(run, tmp_path, write):
    @tf.function(input_signature=[tf.TensorSpec([None], tf.int32)], autograph=False)
    def vectors(entities):
        write(str(tmp_path / "written"))
        return {"vectors": entities}

    directory = tmp_path / "model"
    tf.saved_model.save(tf.Module(), str(directory), {"vectors": vectors})
    (directory / ARCHIVE).parent.mkdir()
    with (run.path / "saved_model/1" / ARCHIVE).open("rb") as archive:
        genuine, _ = metadata.Metadata.read(archive, run.path)
    checksums = {x: metadata.compute_checksum(directory / x) for x in list_model_files(directory)}
    genuine.append_to(directory / ARCHIVE, {"checksums": checksums})
    with pytest.raises(UserError, match=r"operation (WriteFile|SaveV2)"):
        open_export(directory)


def test_npz_holds_the_whole_model_by_name_without_pickle(run):
    arrays = dict(np.load(run.path / "embeddings.npz", allow_pickle=False))
    labels, vectors = arrays["entity_labels"].tolist(), arrays["entity_vectors"]
    entity, answer = labels.index("e20"), labels.index("e10")
    relation = arrays["relation_labels"].tolist().index("likes")
    assert arrays["entity_names"][answer] == "ten"
    query = arrays["heads/stretch"][relation] * vectors[entity]
    query -= arrays["heads/translation"][relation]
    score = arrays["head_bias"][entity] + arrays["tail_bias"][answer]
    score -= np.sum((query - vectors[answer]) ** 2)
    assert score == pytest.approx(compute_keras_scores(run, [20], [0], [1])[0, 10], 1e-4)


def test_projector_has_a_row_per_entity_and_escapes_formulas(run):
    header, *lines = (run.path / "projector/metadata.tsv").read_text("utf-8").splitlines()
    rows = [line.split("\t") for line in lines]
    assert header == "name\tlabel\tid"
    assert [row[2] for row in rows] == [str(number) for number in range(60)]
    names = {label: name for name, label, _ in rows}
    assert {"<b>x</b>", "'=1+1", "tab here", "two lines", SPECIAL_LABELS[4]} <= names.keys()
    assert [names["<b>x</b>"], names["e10"]] == ["<b>x</b>", "ten"]
