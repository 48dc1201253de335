import pytest

from durabench.records.errors import BadInputError
from durabench.storage.filesystems import FilesystemSpec, parse_filesystem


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
