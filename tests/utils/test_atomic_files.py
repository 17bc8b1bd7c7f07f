"""Atomic writes to files, symlinks, pipes and devices, and writes that fail."""

import errno
import os
import stat
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tfkge import Table, UserError
from tfkge.utils.files import write_atomically

TABLE, TEXT = Table({"tail": ["Spain"]}), "tail\nSpain\n"

pytestmark = pytest.mark.skipif(os.name != "posix", reason="needs links, pipes and modes")


def test_symlink_is_followed_and_mode_is_kept(tmp_path):
    private, link = tmp_path / "private.tsv", tmp_path / "link.tsv"
    private.touch(0o600)
    link.symlink_to(private)
    TABLE.write(link)
    assert link.is_symlink()
    assert private.read_text() == TEXT
    assert stat.S_IMODE(private.stat().st_mode) == 0o600
    assert sorted(tmp_path.iterdir()) == [link, private]


def test_named_pipe_is_not_replaced(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    with ThreadPoolExecutor() as pool:
        received = pool.submit(pipe.read_text)
        TABLE.write(pipe)
        assert received.result() == TEXT
    assert pipe.is_fifo()


def test_process_substitution_receives_the_table():
    read_end, write_end = os.pipe()
    TABLE.write(f"/dev/fd/{write_end}")
    os.close(write_end)
    with os.fdopen(read_end) as received:
        assert received.read() == TEXT


def test_device_is_not_replaced():
    controller, terminal = os.openpty()
    device = Path(os.ttyname(terminal))
    TABLE.write(device)
    assert os.read(controller, 4) == b"tail"
    assert device.is_char_device()
    os.close(controller)
    os.close(terminal)


def test_tilde_is_expanded(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path)
    TABLE.write("~/x.tsv")
    assert (tmp_path / "home" / "x.tsv").read_text() == TEXT
    assert not (tmp_path / "~").exists()


def test_interrupted_write_keeps_the_old_file(tmp_path):
    TABLE.write(path := tmp_path / "x.tsv")
    with pytest.raises(KeyboardInterrupt), write_atomically(path) as temporary:
        temporary.write_text("half")
        raise KeyboardInterrupt
    assert (list(tmp_path.iterdir()), path.read_text()) == ([path], TEXT)


@pytest.mark.parametrize("name", ["x.tsv", "x.jsonl", "x.xlsx"])
def test_failed_write_names_the_path_and_keeps_the_old_file(tmp_path, name):
    resource = pytest.importorskip("resource")
    (path := tmp_path / name).write_text("old")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    with pytest.raises(UserError, match=f"Could not write {path}: File too large") as error:
        try:
            resource.setrlimit(resource.RLIMIT_FSIZE, (2000, limits[1]))  # as on a full disk
            Table({"tail": ["Spain"] * (1 if name == "x.xlsx" else 1000)}).write(path)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert isinstance(error.value, OSError) and error.value.errno == errno.EFBIG
    assert (list(tmp_path.iterdir()), path.read_text()) == ([path], "old")
