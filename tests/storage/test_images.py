import os
import shutil

import pytest

from durabench.records.errors import BadInputError, UntestableError
from durabench.records.sizes import MIB
from durabench.storage.facts import free_bytes
from durabench.storage.filesystems import parse_filesystem
from durabench.storage.images import evict_image, image_io_mode, image_target
from durabench.system.linux import mounts
from durabench.system.linux.cache import cached_pages, evict_tree, flush_tree
from durabench.system.linux.mount_table import mount_of
from tests.engines.block.subjects import FILESYSTEMS, left_behind, payload, require


@pytest.mark.parametrize("name", FILESYSTEMS)
def test_an_image_has_the_room_and_goes_cold(tmp_path, name):
    require(name)
    filesystem = parse_filesystem(f"{name}:noatime")
    with image_target(tmp_path, filesystem, 2048 * MIB, reserve=False) as directory:
        mount = mount_of(directory)
        assert (mount.filesystem, "noatime" in mount.options) == (name, True)
        assert (os.listdir(directory), free_bytes(directory) > 2048 * MIB) == ([], True)
        (directory / "file").write_bytes(payload(0, MIB))
        flush_tree(directory)
        if mount_of(tmp_path).filesystem in FILESYSTEMS:
            assert image_io_mode(directory) == "direct"
            assert evict_tree(directory)
            assert evict_image(directory)
            assert (directory / "file").read_bytes() == payload(0, MIB)
            with next(tmp_path.glob("*/backing/image")).open("rb") as image:
                assert cached_pages(image.fileno()) == 0
    assert (os.listdir(tmp_path), left_behind(tmp_path)) == ([], [])


@pytest.mark.parametrize(
    ("complaint", "passes"),
    [
        ("cannot check mount status of $device: No such device or address", True),
        ("unable to open $device: Input/output error", False),
    ],
)
def test_mkfs_is_run_again_only_if_another_loop_device_got_in_its_way(
    tmp_path, monkeypatch, complaint, passes
):
    """The race lasts microseconds, so a wrapper fails the first run as mkfs.btrfs then does."""
    require("btrfs")
    wrapper = tmp_path / "mkfs.btrfs"
    wrapper.write_text(
        f'#!/bin/sh\nmkdir "$0.ran" 2>/dev/null || exec {shutil.which(wrapper.name)} "$@"\n'
        f'for device; do :; done\necho "ERROR: {complaint}" >&2\nexit 1\n'
    )
    wrapper.chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    making = image_target(tmp_path, parse_filesystem("btrfs"), 0, reserve=False)
    if passes:
        with making as directory:
            assert mount_of(directory).filesystem == "btrfs"
    else:
        with pytest.raises(UntestableError, match="Input/output error"), making:
            pass


def test_an_image_in_memory_is_never_cold(tmp_path):
    require()
    with (
        mounts.mounted("ramfs", "memory", (), tmp_path),
        image_target(tmp_path, parse_filesystem("ext4"), 0, reserve=False) as directory,
    ):
        assert image_io_mode(directory) == "buffered"
        assert not evict_image(directory)


def test_an_image_that_does_not_fit_is_refused_at_once(tmp_path):
    require()
    with mounts.mounted("tmpfs", "small", ["size=1m"], tmp_path):
        with (
            pytest.raises(BadInputError, match="cannot hold"),
            image_target(tmp_path, parse_filesystem("ext4"), MIB),
        ):
            pass
        assert os.listdir(tmp_path) == []


def test_a_file_left_open_does_not_keep_the_mount(tmp_path):
    require()
    with image_target(tmp_path, parse_filesystem("ext4"), 0, reserve=False) as directory:
        descriptor = os.open(directory, os.O_RDONLY)
    os.close(descriptor)
    assert (os.listdir(tmp_path), left_behind(tmp_path)) == ([], [])
