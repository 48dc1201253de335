"""States that the engine takes to be the same do hold the same files, on real filesystems."""

import os

import pytest

from durabench.engines.block import schedules
from durabench.engines.block.digests import tree_digest
from durabench.engines.block.disk import DIRECTORY, attached_disk
from durabench.engines.block.epochs import split
from durabench.engines.block.log import read_log, replayed
from durabench.engines.block.recorder import DiskContents, recorder
from durabench.engines.block.redundant import redundant_requests
from durabench.engines.block.schedules import SCHEDULES, record
from durabench.engines.block.trace import BASE_LOG
from durabench.records.sizes import GIB, KIB
from durabench.records.verdicts import Verdict
from durabench.storage.filesystems import parse_filesystem
from durabench.system.linux import mounts
from durabench.system.processes.children import call_forked
from tests.engines.block.subjects import Replacing, findings, require
from tests.support.searches import verdict


def changes_by_kind_of_write(filesystem, folder):
    """Let each write arrive alone. Return whether it was called redundant, and whether files changed."""
    subject, base_log, log = Replacing("rename+fsync", 16 * KIB, 1), folder / "base", folder / "log"
    with recorder(GIB) as served:
        mounts.keep_mounts_private()
        with attached_disk(served, filesystem, folder) as disk:
            disk.format(base_log)
            with disk.mounted() as root:
                (root / DIRECTORY).mkdir()
                subject.prepare(root / DIRECTORY)
            base = replayed(read_log(base_log), BASE_LOG)
            disk.load(DiskContents(base, (base_log,), log))
            trace = record(disk, subject, SCHEDULES[-1], log, lambda: None)
            redundant = redundant_requests(trace, log, filesystem.row, ())

            def files(cut):
                disk.load(DiskContents(trace.disk(base, cut), (base_log, log), disk.overlay, False))
                with disk.mounted() as root:
                    return tree_digest(root / DIRECTORY)

            found = set()
            for epoch in split(trace, lambda output: True):
                before = files(epoch.cut())
                for place, index in enumerate(epoch.requests):
                    found.add((index in redundant, files(epoch.cut(1 << place)) != before))
            return found


@pytest.mark.parametrize(
    "filesystem",
    [
        "ext4",
        "btrfs",
        pytest.param("ext4:data=journal", marks=pytest.mark.long),
        pytest.param("ext4:data=writeback,journal_async_commit", marks=pytest.mark.long),
    ],
)
def test_a_redundant_write_changes_no_file(tmp_path, monkeypatch, filesystem):
    # The run is short, and should still have its journal emptied.
    monkeypatch.setattr(schedules, "_REQUESTS_PER_JOURNAL", 20)
    require(filesystem)
    found = call_forked(
        lambda: changes_by_kind_of_write(parse_filesystem(filesystem), tmp_path), 300
    )
    assert found - {(False, False)} == {(True, False), (False, True)}


class KeepsItsTimes(Replacing):
    """Overwrites its file and puts the times back, so that only the data tells two states apart."""

    def prepare(self, directory):
        super().prepare(directory)
        os.utime(directory / "model", ns=(0, 0))

    def save(self, directory, data):
        with (directory / "model").open("r+b", buffering=0) as file:
            file.write(data)
            os.utime(file.fileno(), ns=(0, 0))
            os.fsync(file.fileno())


@pytest.mark.parametrize(
    ("filesystem", "expected"),
    [("ext4", Verdict.LOST), ("xfs", Verdict.LOST), ("ext4:data=journal", Verdict.INTACT)],
)
def test_files_that_differ_only_in_their_data_each_get_a_verdict(tmp_path, filesystem, expected):
    found = findings(KeepsItsTimes("", 16 * KIB, 1), filesystem, tmp_path, Verdict.LOST, states=24)
    assert verdict(found) is expected
