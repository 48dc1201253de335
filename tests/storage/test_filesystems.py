import pytest

from durabench.records.errors import BadInputError
from durabench.records.schema import Target
from durabench.storage.filesystems import FilesystemSpec, like_target, parse_filesystem


@pytest.mark.parametrize(
    ("text", "name", "options", "shown"),
    [
        ("XFS", "xfs", (), "xfs"),
        ("btrfs:", "btrfs", (), "btrfs"),
        ("Btrfs:compress=zstd:3", "btrfs", ("compress=zstd:3",), "btrfs:compress=zstd:3"),
        ("ext4:barrier=0, sync", "ext4", ("barrier=0", "sync"), "ext4:barrier=0,sync"),
    ],
)
def test_a_filesystem_is_a_name_and_options(text, name, options, shown):
    assert parse_filesystem(text) == FilesystemSpec(name, options)
    assert str(parse_filesystem(text)) == shown


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("ext3", "Did you mean ext4"),
        ("", "Choose from: ext4, xfs, btrfs"),
        ("ext4:errors=panic", "halt this machine"),
        ("btrfs:fatal_errors=panic", "halt this machine"),
        ("xfs:logdev=/dev/other", "names a device"),
        ("ext4:journal_dev=2049", "names a device"),
        ("ext4:source=other", "names a device"),
        ("ext4:noload", "recovery under test"),
        ("ext4:data=a b", "not a mount option"),
    ],
)
def test_what_cannot_work_or_could_do_harm_is_refused(text, message):
    with pytest.raises(BadInputError, match=message):
        parse_filesystem(text)


@pytest.mark.parametrize(
    ("filesystem", "options", "expected"),
    [
        ("ext4", "rw,relatime,discard,resv_strict,resuid=65534,errors=panic", "ext4:discard"),
        ("ext4", "rw,nobarrier,stripe=32,data=writeback", "ext4:nobarrier,data=writeback"),
        ("xfs", "rw,attr2,inode64,sunit=1024,swidth=2048,noquota,wsync", "xfs:wsync"),
        ("btrfs", "rw,ssd,compress=zstd:1,space_cache=v2,subvolid=256", "btrfs:compress=zstd:1"),
        ("overlay", "rw", "None"),
    ],
)
def test_only_options_that_bear_on_a_crash_carry_over(filesystem, options, expected):
    target = Target(name="t", filesystem=filesystem, mount_options=options)
    assert str(like_target(target)) == expected
