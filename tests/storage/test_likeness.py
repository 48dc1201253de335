"""An image that stands for a target has its features and mount options, or is refused."""

import errno
import os
import re
import shutil
from pathlib import Path

import pytest

from durabench.records.errors import UntestableError
from durabench.records.schema import Target
from durabench.storage.facts import describe_target
from durabench.storage.filesystems import FILESYSTEMS, FilesystemSpec, ext4_superblock, like_target
from durabench.storage.filesystems.row import CannotCopyError, switches
from durabench.storage.images import image_target
from durabench.system.linux.mount_table import mount_of
from tests.engines.block.subjects import left_behind, require
from tests.storage.targets import made_target, run, sparse_device
from tests.support.small_mounts import call_unprivileged

#: For each filesystem, arguments of mkfs that depart from its defaults.
ODD = {
    "ext4": [
        "-O ^has_journal,^metadata_csum,^metadata_csum_seed",
        "-O fast_commit,inline_data,orphan_file -I 1024",
        "-O bigalloc -C 32768",
        "-O ^extent,^64bit,^flex_bg,^dir_index,^filetype -b 1024 -I 128",
        "-O uninit_bg,^metadata_csum,^metadata_csum_seed -b 2048 -I 512",
    ],
    "xfs": [
        "-m reflink=0,rmapbt=1,finobt=0,inobtcount=0 -i sparse=0",
        "-b size=2048 -s size=1024 -i size=1024 -n size=8192 -m rmapbt=0",
    ],
    "btrfs": [
        "-m single -d dup --csum xxhash --nodesize 32768 -O ^no-holes,^extref,^skinny-metadata",
        "--mixed",
    ],
}
#: For each filesystem, its own tool for describing a device, and the features in what that prints.
#: They check the copy independently of the code that reads the features.
DESCRIPTIONS = {
    "ext4": (
        "dumpe2fs -h",
        r"\b(?:has_journal|fast_commit|orphan_file|inline_data|bigalloc|extent|64bit|flex_bg"
        r"|dir_index|filetype|uninit_bg|metadata_csum)\b|(?:Block|Cluster|Inode) size:\s+\d+",
    ),
    "xfs": (
        "xfs_info",
        r"\b(?:isize|sectsz|bsize|crc|finobt|sparse|rmapbt|reflink|lazy-count|exchange|parent)=\d+",
    ),
    "btrfs": (
        "btrfs inspect-internal dump-super",
        r"(?m)^(?:sectorsize|nodesize|csum_type|incompat_flags)\s+\w+",
    ),
}


@pytest.fixture(autouse=True)
def _leaves_nothing(tmp_path):
    yield
    assert left_behind(tmp_path) == []


def described(directory):
    mount = mount_of(directory)
    command, pattern = DESCRIPTIONS[mount.filesystem]
    features = re.findall(pattern, run(command, mount.source))
    if mount.filesystem == "btrfs":
        features += re.findall(r"(?m)^\S*[dD]ata, \w+", run("btrfs filesystem df", directory))
    return features


def options_in_effect(directory):
    device = Path(mount_of(directory).source).name
    return Path("/proc/fs/ext4", device, "options").read_text().split()


def like(directory):
    before = os.listdir(directory)
    try:
        return like_target(directory, describe_target(directory, "t"))
    finally:
        assert os.listdir(directory) == before


def image(folder, spec):
    return image_target(folder, spec, 0, reserve=False)


@pytest.mark.parametrize(
    ("name", "mkfs"), [(name, mkfs) for name in FILESYSTEMS for mkfs in ["", *ODD[name]]]
)
def test_an_image_has_the_features_of_its_target(tmp_path, name, mkfs):
    with made_target(tmp_path, name, mkfs) as target:
        wanted, spec = described(target), like(target)
    with image(tmp_path, spec) as copy, image(tmp_path, FilesystemSpec(name)) as plain:
        assert described(copy) == wanted
        assert (described(plain) == wanted) == (mkfs == "")


@pytest.fixture
def old_kernel(monkeypatch):
    """Asks for the features by a request that the kernel does not know, as an old one does not."""
    monkeypatch.setattr(ext4_superblock, "_GET_TUNE_SB_PARAM", 0x80E866FF)


@pytest.mark.parametrize("mkfs", ODD["ext4"])
def test_an_old_kernel_has_the_features_read_from_the_device(tmp_path, old_kernel, mkfs):
    with made_target(tmp_path, "ext4", mkfs) as target:
        wanted, spec = described(target), like(target)
    with image(tmp_path, spec) as copy:
        assert described(copy) == wanted


def test_an_old_kernel_and_a_device_out_of_reach_give_no_image(tmp_path, old_kernel, monkeypatch):
    monkeypatch.setattr("durabench.storage.devices.device_name", lambda number: "null")
    with made_target(tmp_path, "ext4") as target, pytest.raises(UntestableError) as raised:
        like(target)
    assert f"cannot be read ({os.strerror(errno.ENODEV)})" in raised.value.reason
    assert "--fs ext4" in raised.value.remedy


@pytest.mark.parametrize(
    ("tune", "options", "expected"),
    [
        ("-o journal_data_writeback,nobarrier,discard", "", "data=writeback nobarrier discard"),
        ("-o journal_data -e remount-ro", "", "data=journal errors=remount-ro"),
        ("-E mount_opts=noauto_da_alloc", "commit=30", "noauto_da_alloc commit=30"),
        ("-o journal_data_writeback,nobarrier", "data=ordered barrier", "data=ordered barrier"),
        ("-O ^has_journal -o journal_data_writeback", "nodelalloc", "nodelalloc"),
    ],
)
def test_options_that_the_superblock_sets_carry_over(tmp_path, tune, options, expected):
    with made_target(tmp_path, "ext4", "-O fast_commit", options, tune) as target:
        wanted, spec = options_in_effect(target), like(target)
    assert set(expected.split()) <= set(wanted)
    with image(tmp_path, spec) as copy:
        assert options_in_effect(copy) == wanted


@pytest.mark.parametrize(
    ("name", "listed", "expected"),
    [
        ("ext4", "rw,relatime,discard,resv_strict,resuid=65534", "discard"),
        ("ext4", "rw,errors=panic", "errors=remount-ro"),
        ("ext4", "rw,nobarrier,stripe=32,data=writeback", "nobarrier data=writeback"),
        ("xfs", "rw,attr2,inode64,sunit=1024,swidth=2048,noquota,wsync", "wsync"),
        ("btrfs", "rw,ssd,compress=zstd:1,space_cache=v2,subvolid=256", "compress=zstd:1"),
    ],
)
def test_only_options_that_bear_on_a_crash_carry_over(tmp_path, name, listed, expected):
    with made_target(tmp_path, name) as target:
        usual = like_target(target, Target(name="t", filesystem=name)).options
        spec = like_target(target, Target(name="t", filesystem=name, mount_options=listed))
    assert spec.options == (*expected.split(), *usual)


@pytest.mark.parametrize(
    ("name", "options", "attribute", "expected"),
    [
        ("btrfs", "compress=zstd", "+C", "nodatacow"),
        ("ext4", "", "+D", "dirsync"),
        ("xfs", "", "+S", "sync"),
    ],
)
def test_an_attribute_of_the_directory_carries_over(tmp_path, name, options, attribute, expected):
    with made_target(tmp_path, name, options=options) as target:
        (target / "marked").mkdir()
        run("chattr", attribute, target / "marked")
        assert expected not in like(target).options
        spec = like(target / "marked")
    with image(tmp_path, spec) as copy:
        assert expected in mount_of(copy).options


def test_another_type_of_filesystem_gives_no_image(tmp_path):
    with pytest.raises(UntestableError, match=r"No image can be made of overlay.*--fs"):
        like_target(tmp_path, Target(name="t", filesystem="overlay"))


def test_without_root_there_is_no_image(open_path):
    with pytest.raises(UntestableError, match="needs root"):
        call_unprivileged(lambda: like_target(open_path, Target(name="t", filesystem="ext4")))


@pytest.mark.parametrize(
    ("name", "prepare", "mkfs", "options", "reason"),
    [
        ("ext4", "mke2fs -q -O journal_dev", "-J device={}", "", "journal on another device"),
        ("xfs", "", "-l logdev={},size=64m", "logdev={}", "log on another device"),
        ("btrfs", "", "{}", "device={}", "spans 2 devices"),
    ],
)
def test_a_target_on_two_devices_gives_no_image(tmp_path, name, prepare, mkfs, options, reason):
    require(name)
    with sparse_device(tmp_path / "second.image") as second:
        if prepare:
            run(prepare, second)
        with (
            made_target(tmp_path, name, mkfs.format(second), options.format(second)) as target,
            pytest.raises(UntestableError, match=reason),
        ):
            like(target)


def test_a_feature_that_is_not_known_is_not_assumed_harmless():
    assert switches(0b011, {"a": 0b001, "c": 0b100}, {"b": 0b010}) == {"a": True, "c": False}
    with pytest.raises(CannotCopyError, match="0x8"):
        switches(0b1001, {"a": 0b001}, {"b": 0b010})


@pytest.mark.parametrize(
    ("replacement", "reason"),
    [
        ("never_heard_of", "Invalid filesystem option.*Upgrade e2fsprogs"),
        ("extent", "in fast_commit"),
    ],
    ids=["rejects it", "ignores it"],
)
def test_an_mkfs_that_cannot_make_a_feature_gives_no_image(
    tmp_path, monkeypatch, replacement, reason
):
    with made_target(tmp_path, "ext4", "-O fast_commit") as target:
        old = tmp_path / "mkfs.ext4"
        real = shutil.which(old.name)
        old.write_text(f'#!/bin/bash\nexec {real} "${{@//fast_commit/{replacement}}}"\n')
        old.chmod(0o755)
        monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
        with pytest.raises(UntestableError, match=reason):
            like(target)
