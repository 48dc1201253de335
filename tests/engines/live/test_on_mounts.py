"""On real network mounts, the live engine and the model judge a saver as they do on a local disk."""

import mmap
import os
import shutil
from contextlib import suppress

import pytest

from durabench.engines.budget import Budget
from durabench.engines.live.attempt import attempt
from durabench.engines.live.engine import LiveEngine
from durabench.engines.model.engine import ModelEngine
from durabench.records.sizes import KIB, MIB
from durabench.records.verdicts import Fault, Verdict
from durabench.system.processes.children import call_forked
from durabench.system.scratch.folders import scratch_folder
from durabench.timing.baseline import raw_write
from tests.engines.block.subjects import Replacing, flush
from tests.support.limited_fuse import limited_filesystem
from tests.support.searches import directory, found_by, outcomes, planned, verdict
from tests.support.served import served

SAFE = "rename+fsync+dirsync"
SLOWER = ("rclone:vfs-cache-mode=writes", "rclone:vfs-cache-mode=full", "s3fs", "sshfs")


@pytest.fixture(
    scope="module",
    params=[
        "rclone:vfs-cache-mode=off",
        *(pytest.param(s, marks=pytest.mark.long) for s in SLOWER),
    ],
)
def mount(request, tmp_path_factory):
    with served(request.param, tmp_path_factory.mktemp("served")) as service:
        yield service.point


def searched(engine, fault, mount, recipe=SAFE, save=None):
    subject = Replacing(recipe, 8 * KIB, steps=1)
    subject.save = save or subject.save
    budget = Budget.by_default(optional_s=0)
    return found_by(planned(engine, subject, fault, directory(mount), budget))


def fsyncs(tries):
    """Return a save that gives up on its flush only after so many tries."""

    def save(folder, data):
        with (folder / "new").open("wb") as file:
            file.write(data)
            file.flush()
            for _ in range(tries - 1):
                with suppress(OSError):
                    os.fsync(file.fileno())
            os.fsync(file.fileno())
        os.replace(folder / "new", folder / "model")
        flush(folder)

    return save


def test_a_failed_flush_loses_the_data_that_no_earlier_one_kept(mount):
    assert verdict(searched(LiveEngine(), Fault.IO_ERROR, mount, save=fsyncs(1))) is Verdict.INTACT
    found = searched(LiveEngine(), Fault.IO_ERROR, mount, save=fsyncs(2))
    assert {o.point.partition(" at ")[2] for o in outcomes(found) if o.verdict.unsafe} == {
        "fsync new in step 1"
    }


@pytest.mark.parametrize(("recipe", "expected"), [(SAFE, Verdict.INTACT), ("over", Verdict.LOST)])
def test_kills(mount, recipe, expected):
    assert verdict(searched(LiveEngine(), Fault.KILL, mount, recipe)) is expected


@pytest.mark.parametrize(
    ("recipe", "expected"), [(SAFE, Verdict.INTACT), ("rename+dirsync", Verdict.LOST)]
)
def test_the_model_sees_no_write_after_the_fsync(mount, recipe, expected):
    assert verdict(searched(ModelEngine(), Fault.POWER_CUT, mount, recipe)) is expected


@pytest.mark.long
def test_the_model_follows_a_copy_into_a_folder_that_is_renamed(mount):
    def save(folder, data):
        (folder / "a").mkdir()
        (folder / "source").write_bytes(data)
        shutil.copyfile(folder / "source", folder / "a" / "new")
        os.rename(folder / "a", folder / "b")
        flush(folder / "b" / "new")
        os.replace(folder / "b" / "new", folder / "model")
        flush(folder)

    assert verdict(searched(ModelEngine(), Fault.POWER_CUT, mount, save=save)) is Verdict.INTACT


def test_a_copy_holds_the_open_file_and_does_the_writer_no_harm(mount):
    subject, copies = Replacing(SAFE, 8 * KIB, steps=1), []

    def strike(run):
        run.prepare_to_copy()
        for paused in run.calls():
            copies.append(run.copy())
            run.release(paused)

    with scratch_folder(mount) as scratch:
        assert attempt(subject, scratch, strike).writer.failure is None
        assert (scratch / "live" / "model").read_bytes() == subject.payloads[1]
    staged = [copy.files["model.new"].data for copy in copies if "model.new" in copy.files]
    assert staged == [b"", *[subject.payloads[1]] * 3]


@pytest.mark.parametrize("direct", [False, True])
def test_the_baseline_is_written_whole(mount, direct):
    with scratch_folder(mount) as scratch:
        assert call_forked(lambda: raw_write(scratch / "raw", 5 * MIB, 0, direct), 60)
        assert (scratch / "raw").stat().st_size == 5 * MIB


@pytest.mark.long
@pytest.mark.parametrize(
    ("engine", "fault"), [(LiveEngine(), Fault.IO_ERROR), (ModelEngine(), Fault.POWER_CUT)]
)
def test_a_writer_that_maps_its_file_is_never_passed(tmp_path, engine, fault):
    def save(folder, data):
        with (folder / "new").open("w+b") as file:
            file.truncate(len(data))
            with mmap.mmap(file.fileno(), len(data)) as mapped:
                mapped[:] = data
            os.fsync(file.fileno())
        os.replace(folder / "new", folder / "model")
        flush(folder)

    with limited_filesystem(tmp_path, ()) as point:
        assert verdict(searched(engine, fault, point, save=save)) is Verdict.UNTESTED
