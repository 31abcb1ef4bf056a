"""Saving replaces a file whole or not at all."""

import contextlib
import errno
import os
import resource
import stat
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL import Image

from calotype import Result

NOISE = Image.fromarray(np.random.default_rng(0).integers(0, 256, (128, 128, 3), np.uint8))
RESULT = Result(images=[NOISE], seeds=[0], prompt="noise")


@contextlib.contextmanager
def full_disk():
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (4096, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


@pytest.mark.parametrize(("name", "overwrite"), [("old.png", True), ("new.png", True), ("new.png", False)])
def test_a_full_disk_leaves_the_old_file_and_nothing_else(tmp_path, name, overwrite):
    (tmp_path / "old.png").write_bytes(b"the old picture")
    with pytest.raises(OSError, match=name), full_disk():
        RESULT.save(tmp_path / name, overwrite=overwrite)
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == {"old.png": b"the old picture"}


def test_a_link_and_permissions_outlast_the_replacement(tmp_path):
    real = tmp_path / ("n" * 251 + ".png")
    real.touch(mode=0o600)
    owner = os.getuid() or 1234  # root writes to others' files
    os.chown(real, owner, -1)
    (tmp_path / "link.png").symlink_to(real)
    RESULT.save(tmp_path / "link.png")
    assert (tmp_path / "link.png").is_symlink()
    assert (stat.S_IMODE(real.stat().st_mode), real.stat().st_uid) == (0o600, owner)
    with Image.open(real) as saved:
        np.testing.assert_array_equal(saved, NOISE)


def test_a_pipe_is_written_to_and_not_replaced(tmp_path):
    pipe = tmp_path / "pipe.png"
    os.mkfifo(pipe)
    with ThreadPoolExecutor(1) as thread:
        content = thread.submit(pipe.read_bytes)
        RESULT.save(pipe)
    assert content.result().startswith(b"\x89PNG") and pipe.is_fifo()


@pytest.mark.parametrize("number", [errno.EBUSY, errno.EPERM])
def test_a_file_that_can_be_written_but_not_replaced_is_written(tmp_path, monkeypatch, number):
    def refuse(*paths):
        raise OSError(number, os.strerror(number))

    monkeypatch.setattr(os, "replace", refuse)
    (tmp_path / "mounted.png").write_bytes(b"the old picture")
    RESULT.save(tmp_path / "mounted.png")
    (path,) = tmp_path.iterdir()
    with Image.open(path) as saved:
        np.testing.assert_array_equal(saved, NOISE)
