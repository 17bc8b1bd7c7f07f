"""Distillation, and what a run keeps of its teachers."""

import shutil

import pytest
from processes import assert_same_run, embed

from tfkge import cli, train
from tfkge.storage import Run
from tfkge.utils.errors import UserError

pytestmark = pytest.mark.slow

STUDENT = {"model": "complex", "dim": 8, "teacher_weight": 1, "eval_every": 0}


def test_student_learns_from_teacher_and_resumes_after_move(kinds, tmp_path):
    flagfile = tmp_path / "teacher.cfg"
    flagfile.write_text("--model=distmult\n--epochs=15\n--eval_every=0\n")
    embed(kinds, **STUDENT, epochs=20, teacher=str(flagfile), run_dir=tmp_path / "run")
    flagfile.unlink()
    moved = shutil.move(tmp_path / "run", tmp_path / "moved")
    assert embed(run_dir=moved, resume=True, epochs=40).metrics["valid"]["mrr"] > 0.5
    assert list(Run(moved / "teacher-1").metrics) == ["valid"]

    rerun = embed(**cli.parse([f"--flagfile={moved}/flags.cfg"], "", *train.GROUPS))
    assert_same_run(rerun.path, moved)

    from_directory = tmp_path / "from-directory"
    embed(kinds, **STUDENT, epochs=20, teacher=str(moved / "teacher-1"), run_dir=from_directory)
    teacher = shutil.move(moved / "teacher-1", tmp_path / "teacher")
    with pytest.raises(UserError, match="teacher-1 is gone"):
        embed(run_dir=from_directory, resume=True, epochs=40)
    embed(run_dir=from_directory, resume=True, epochs=40, teacher=str(teacher))
    assert_same_run(from_directory, moved)


def test_teacher_with_leaked_facts_or_other_labels_is_rejected(geo_run, kinds):
    with pytest.raises(UserError, match="facts that this run holds out"):
        embed("geo", split_seed=1, teacher=str(geo_run))
    with pytest.raises(UserError, match="has other entities"):
        embed(kinds, teacher=str(geo_run))
