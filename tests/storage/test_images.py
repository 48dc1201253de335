import os

import pytest

from durabench.records.errors import BadInputError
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
