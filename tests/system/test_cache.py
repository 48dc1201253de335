import errno
import mmap
import os

import pytest

from durabench.storage.facts import describe_target
from durabench.system.linux.cache import cached_pages, disk_usage_bytes, evict_tree, flush_tree
from tests.support.limited_fuse import limited_filesystem
from tests.support.small_mounts import small_tmpfs

MIB = 2**20


@pytest.fixture
def tree(tmp_path):
    (tmp_path / "step").mkdir()
    (tmp_path / "step/weights").write_bytes(os.urandom(MIB))
    (tmp_path / "empty").touch()
    (tmp_path / "outside").symlink_to(tmp_path.parent)
    os.mkfifo(tmp_path / "pipe")
    return tmp_path


def test_every_file_and_folder_is_flushed_and_a_vanished_one_is_passed_over(tree, monkeypatch):
    (tree / "step/brief").touch()
    (tree / "step/briefer").touch()
    flushed = []

    def spy(descriptor, fsync=os.fsync):
        fsync(descriptor)
        flushed.append(os.path.relpath(os.readlink(f"/proc/self/fd/{descriptor}"), tree))
        for path in tree.glob("step/brief*"):
            path.unlink()

    monkeypatch.setattr(os, "fsync", spy)
    flush_tree(tree)
    assert {name for name in flushed if "brief" not in name} == {
        ".",
        "empty",
        "step",
        "step/weights",
    }
    assert flushed.index("step/weights") < flushed.index("step") < flushed.index(".")


def test_a_failed_flush_is_raised(tree, monkeypatch):
    def fail(descriptor):
        raise OSError(errno.EIO, "Input/output error")

    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(OSError, match="Input/output"):
        flush_tree(tree)


def test_a_target_with_no_directory_flush_is_tolerated(tmp_path):
    with limited_filesystem(tmp_path, refuse=["dirsync"]) as point:
        (point / "file").write_bytes(b"x")
        flush_tree(point)
        descriptor = os.open(point, os.O_RDONLY)
        with pytest.raises(OSError, match="Invalid argument"):
            os.fsync(descriptor)
        os.close(descriptor)


def test_eviction_is_confirmed_and_not_assumed(tree):
    target = describe_target(tree, "temp")
    if target.volatile or target.filesystem == "zfs":
        pytest.skip("Nothing can be evicted from the temporary folder.")
    flush_tree(tree)
    with open(tree / "step/weights", "rb") as file:
        with mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as pinned:
            pinned.read()
            assert not evict_tree(tree)
        assert cached_pages(file.fileno()) > 0
        assert evict_tree(tree)
        assert cached_pages(file.fileno()) == 0


def test_tmpfs_is_never_cold(tmp_path):
    with small_tmpfs(tmp_path):
        (tmp_path / "file").write_bytes(b"x")
        assert not evict_tree(tmp_path)


def test_usage_counts_blocks_and_each_file_once(tree):
    os.link(tree / "step/weights", tree / "latest")
    os.truncate(tree / "empty", 100 * MIB)
    flush_tree(tree)
    assert MIB <= disk_usage_bytes(tree) < 1.1 * MIB
    assert disk_usage_bytes(tree / "missing") == 0
