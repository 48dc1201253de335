"""Power cuts on an ext4 without a journal, which e2fsck must repair before it is mounted."""

import os
import shutil
from contextlib import contextmanager
from pathlib import Path

import pytest

from durabench.engines.block.disk import NEIGHBOUR, attached_disk
from durabench.engines.block.log import Kind, read_log, replayed
from durabench.engines.block.recorder import DiskContents, recorder
from durabench.engines.block.selfcheck import self_check
from durabench.records.errors import UntestableError
from durabench.records.schema import Outcome
from durabench.records.sizes import GIB, KIB
from durabench.records.verdicts import EngineName, Verdict
from durabench.storage.devices import device_name
from durabench.storage.filesystems import FILESYSTEMS, FilesystemSpec
from durabench.system.linux.cache import flush_tree
from durabench.system.linux.mounts import MountError
from tests.engines.block.subjects import left_behind, payload, require
from tests.storage.targets import made_target, run
from tests.support import commands

NO_JOURNAL = FilesystemSpec("ext4", features=(("has_journal", False),))
DATA = payload(0, 64 * KIB)

SETUP = "echo old > {dir}/f"
REPLACE = "echo new > {dir}/t && sync {dir}/t && mv {dir}/t {dir}/f && sync {dir}"
EITHER = "grep -qxE 'old|new' {dir}/f"


@pytest.fixture(autouse=True)
def _leaves_nothing(tmp_path):
    require()
    yield
    assert left_behind(tmp_path) == []


def audit(folder, mkfs, program, check):
    """Cut the power under ``program`` in every planned state, on a target that ``mkfs`` describes."""
    with made_target(folder, "ext4", mkfs) as target:
        done = commands.durabench(
            *("audit", target, "--setup", SETUP, "--run", program, "--check", check),
            *("--engine", "block", "--budget", "0", "--out", "r.jsonl"),
            cwd=folder,
        )
    outcomes = commands.records(folder / "r.jsonl", Outcome)
    assert {outcome.engine for outcome in outcomes} == {EngineName.BLOCK}, done.stdout
    return done.returncode, [outcome for outcome in outcomes if outcome.verdict != Verdict.INTACT]


def test_the_journal_is_what_makes_a_flushed_rename_atomic(tmp_path):
    """Without it, the old file's inode can be freed on the disk while the name still points to it."""
    journalled, bare = tmp_path / "journalled", tmp_path / "bare"
    journalled.mkdir()
    bare.mkdir()
    assert audit(journalled, "", REPLACE, EITHER) == (0, [])
    status, failures = audit(bare, "-O ^has_journal", REPLACE, EITHER)
    assert (status, {outcome.verdict for outcome in failures}) == (1, {Verdict.FAILED})

    replay = commands.durabench("replay", "r.jsonl", failures[0].id, "--keep", "left", cwd=bare)
    assert replay.returncode == 0, replay.stderr
    assert {path.name: path.read_text() for path in (bare / "left").iterdir()} == {"t": "new\n"}


@pytest.mark.long
@pytest.mark.parametrize(("strategy", "status"), [("marker+fsync+dirsync", 0), ("saver", 1)])
def test_only_a_name_for_each_save_survives_a_second_save_of_a_step(tmp_path, strategy, status):
    """The manual and the reports say what to use without a journal, and this holds them to it."""
    with made_target(tmp_path, "ext4", "-O ^has_journal") as target:
        done = commands.durabench(
            *("crash", target, "--strategy", strategy, "--fault", "power-cut", "--size", "16KiB"),
            *("--engine", "block", "--out", "r.jsonl"),
            cwd=tmp_path,
        )
    assert done.returncode == status, done.stdout
    failures = [o for o in commands.records(tmp_path / "r.jsonl", Outcome) if o.verdict.unsafe]
    assert all("second save" in outcome.scenario for outcome in failures)


def test_a_file_that_the_program_leaves_alone_survives_every_cut(tmp_path):
    program = "echo new > {dir}/t && sync {dir}/t && rm {dir}/t && echo new > {dir}/u"
    assert audit(tmp_path, "-O ^has_journal", program, "grep -qx old {dir}/f") == (0, [])


@contextmanager
def new_disk(folder, filesystem):
    require(filesystem.name)
    with recorder(GIB) as served, attached_disk(served, filesystem, folder) as disk:
        disk.format(folder / "log")
        yield disk


def cut_power(disk, folder, act):
    """Call ``act`` on the mounted disk, and leave the disk with only what had been flushed by then."""
    with disk.mounted() as root:
        act(root)
        count = disk.recorder.requests
    requests = read_log(folder / "log")[:count]
    while requests[-1].kind is not Kind.FLUSH:
        requests.pop()
    disk.load(DiskContents(replayed(requests, 0), (folder / "log",), folder / "overlay", False))


def save(root):
    (root / "saved").write_bytes(DATA)
    (root / "other").write_bytes(DATA)
    flush_tree(root)


def errors_seen(root):
    return int(Path("/sys/fs/ext4", device_name(root.stat().st_dev), "errors_count").read_text())


def test_the_engine_passes_its_own_check(tmp_path):
    with new_disk(tmp_path, NO_JOURNAL) as disk:
        self_check(disk, tmp_path)


@pytest.mark.parametrize(
    "filesystem", [*map(FilesystemSpec, FILESYSTEMS), NO_JOURNAL], ids=[*FILESYSTEMS, "no journal"]
)
def test_a_forced_commit_keeps_a_new_name_ahead_of_its_data(tmp_path, filesystem):
    def create(root):
        (root / "folder").mkdir()
        (root / "folder/new").write_bytes(DATA)
        with (root / NEIGHBOUR).open("ab", buffering=0) as neighbour:
            filesystem.row.commit(neighbour.fileno())

    with new_disk(tmp_path, filesystem) as disk:
        cut_power(disk, tmp_path, create)
        with disk.mounted() as root:
            assert (root / "folder/new").read_bytes() == b""


def test_a_repaired_disk_takes_new_files_without_harm_to_the_old(tmp_path):
    """An fsync writes no bitmap, so until the repair the saved file's blocks and inode look free."""
    with new_disk(tmp_path, NO_JOURNAL) as disk:
        cut_power(disk, tmp_path, save)
        with disk.mounted() as root:
            for number in range(20):
                (root / str(number)).write_bytes(payload(1, 64 * KIB))
            flush_tree(root)
            assert ((root / "saved").read_bytes(), errors_seen(root)) == (DATA, 0)
        disk.loop.wait_until_unmounted()
        run("e2fsck -fn", disk.loop.path)


def test_damage_that_stops_a_boot_is_repaired_as_a_person_would(tmp_path, monkeypatch):
    with new_disk(tmp_path, NO_JOURNAL) as disk:
        cut_power(disk, tmp_path, save)
        # A file that no directory names is more than e2fsck -p will deal with.
        run("debugfs -w -R", "unlink other", disk.loop.path)
        calls = e2fsck_wrapped(tmp_path, monkeypatch, 'echo "$1" >> "$0.calls"')
        with disk.mounted() as root:
            assert (root / "saved").read_bytes() == DATA
            assert [path.read_bytes() for path in (root / "lost+found").iterdir()] == [DATA]
    assert calls.read_text().split() == ["-p", "-y"]


def e2fsck_wrapped(folder, monkeypatch, first):
    """Make e2fsck run the shell command ``first`` before its work. Return a file for it to write."""
    wrapper = folder / "e2fsck"
    wrapper.write_text(f'#!/bin/sh\n{first}\nexec {shutil.which("e2fsck")} "$@"\n')
    wrapper.chmod(0o755)
    monkeypatch.setenv("PATH", f"{folder}:{os.environ['PATH']}")
    return folder / "e2fsck.calls"


def test_a_disk_beyond_repair_does_not_mount(tmp_path):
    with new_disk(tmp_path, NO_JOURNAL) as disk:
        cut_power(disk, tmp_path, save)
        run("debugfs -w -R", "feature FEATURE_C30", disk.loop.path)
        with pytest.raises(MountError, match="could not repair") as raised, disk.mounted():
            pass
    assert "/dev/" not in raised.value.strerror


@pytest.mark.parametrize("trouble", ["is killed", "is missing"])
def test_an_e2fsck_that_cannot_work_is_no_verdict_and_a_journal_needs_none(
    tmp_path, monkeypatch, trouble
):
    journalled, bare = tmp_path / "journalled", tmp_path / "bare"
    journalled.mkdir()
    bare.mkdir()
    with (
        new_disk(journalled, FilesystemSpec("ext4")) as control,
        new_disk(bare, NO_JOURNAL) as disk,
    ):
        cut_power(control, journalled, save)
        cut_power(disk, bare, save)
        if trouble == "is killed":
            e2fsck_wrapped(tmp_path, monkeypatch, "kill -KILL $$")
        else:
            monkeypatch.setenv("PATH", str(tmp_path))
        with control.mounted() as root:
            assert (root / "saved").read_bytes() == DATA
        with pytest.raises(UntestableError, match="e2fsck"), disk.mounted():
            pass


@pytest.mark.parametrize(
    ("options", "expected"),
    [((), "errors=continue"), (("errors=remount-ro",), "errors=remount-ro")],
)
def test_a_superblock_cannot_ask_to_halt_the_machine(tmp_path, options, expected):
    """The filesystem is sound, so the setting is only read, never tried."""
    with new_disk(tmp_path, FilesystemSpec("ext4", options, NO_JOURNAL.features)) as disk:
        run("tune2fs -e panic", disk.loop.path)
        with disk.mounted() as root:
            listing = Path("/proc/fs/ext4", device_name(root.stat().st_dev), "options")
            assert expected in listing.read_text().split()
