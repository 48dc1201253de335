"""What the mount engine finds on real clients and servers. Each pass has a loss beside it."""

import os
import time
from contextlib import suppress
from dataclasses import replace

import pytest

from durabench.engines.mount.engine import MountEngine
from durabench.records.sizes import KIB
from durabench.records.verdicts import MOUNT_FAULTS, Fault, Reason, Verdict
from durabench.subjects.judgement import Judgement
from durabench.subjects.program import Program
from tests.engines.block.subjects import Replacing, left_behind
from tests.support.searches import found_by, limited, outcomes, planned, trials, verdict
from tests.support.served import served_storage

CAREFUL = "rename+fsync+dirsync"
long = pytest.mark.long


@pytest.fixture
def search(tmp_path):
    def run(subject, mount, fault, until=None, states=None):
        storage, budget = served_storage(mount, tmp_path), replace(limited(states), optional_s=0)
        return found_by(planned(MountEngine(), subject, fault, storage, budget), until)

    yield run
    assert (os.listdir(tmp_path), left_behind(tmp_path)) == ([], [])


def saver(recipe=CAREFUL, kind=Replacing):
    return kind(recipe, 16 * KIB, steps=1)


def passes(found):
    (trial,) = trials(found)
    return verdict(found) is Verdict.INTACT and trial.required_tried == trial.required_total > 1


def test_rclone_loses_a_careful_save_with_its_client_only_if_it_has_a_cache(search):
    cached = search(saver(), "rclone:vfs-cache-mode=writes", Fault.CLIENT_LOSS, states=1)
    assert [(o.verdict, o.acked_step, o.loaded_step) for o in outcomes(cached)] == [
        (Verdict.ROLLED_BACK, 1, 0)
    ]
    assert passes(search(saver(), "rclone", Fault.CLIENT_LOSS))


class ClosesLate(Replacing):
    """It acknowledges a save while its file is still open."""

    def run(self, directory, output):
        os.write(output, b"begin 1\n")
        with (directory / "model").open("wb", buffering=0) as file:
            file.write(self.payloads[1])
            os.write(output, b"ack 1\n")


def test_the_client_dies_before_the_writer_can_close_its_files(search):
    found = outcomes(search(saver(kind=ClosesLate), "s3fs", Fault.CLIENT_LOSS))
    at_ack = {o.point.split()[0]: o.verdict.unsafe for o in found if o.acked_step == 1}
    assert at_ack == {"at": True, "after": False}


class RenamesAFolder(Replacing):
    """It publishes two files by the rename of their folder, which a disk does at once."""

    def save(self, directory, data):
        (directory / "staged").mkdir()
        for name in "ab":
            (directory / "staged" / name).write_bytes(data)
        (directory / "staged").rename(directory / "step")

    def judge(self, directory, output):
        step = directory / "step"
        whole = os.listdir(step) if step.exists() else None
        if whole is None and not self.promised(output):
            return Judgement(Verdict.INTACT)
        return Judgement(Verdict.INTACT if sorted(whole or ()) == ["a", "b"] else Verdict.LOST)


def test_a_client_can_be_lost_inside_a_rename_that_takes_several_requests(search):
    found = outcomes(search(saver(kind=RenamesAFolder), "s3fs", Fault.CLIENT_LOSS, Verdict.LOST))
    assert (found[-1].verdict, found[-1].reason) == (Verdict.LOST, Reason.INSIDE_CALL)
    assert found[-1].point.startswith("in rename staged -> step")
    assert passes(search(saver(kind=RenamesAFolder), "sshfs", Fault.CLIENT_LOSS))


def test_a_power_cut_of_an_sftp_server_spares_only_a_file_that_is_flushed_after_its_rename(search):
    assert verdict(search(saver(), "sshfs", Fault.POWER_CUT, states=1)) is Verdict.ROLLED_BACK
    assert passes(search(saver(f"{CAREFUL}+fsync-again"), "sshfs", Fault.POWER_CUT))


def test_a_commit_of_the_servers_journal_keeps_a_name_without_its_data(search):
    class NewName(Replacing):
        def save(self, directory, data):
            (directory / "next").write_bytes(data)

        def judge(self, directory, output):
            empty = (directory / "next").exists() and not (directory / "next").read_bytes()
            return Judgement(Verdict.CORRUPT if empty else Verdict.INTACT)

    found = outcomes(search(saver(kind=NewName), "sshfs", Fault.POWER_CUT, states=2))
    assert [o.verdict for o in found] == [Verdict.INTACT, Verdict.CORRUPT]
    assert "journal was committed" in found[1].point


class HidesErrors(Replacing):
    def save(self, directory, data):
        with suppress(OSError):
            super().save(directory, data)


class WaitsForEver(Replacing):
    timeout_s = 2.0

    def save(self, directory, data):
        while True:
            with suppress(OSError):
                return super().save(directory, data)
            time.sleep(3600)


def test_a_dropped_link_may_raise_but_not_be_hidden(search):
    (raised,) = outcomes(search(saver(), "sshfs", Fault.LINK_LOSS, states=1))
    assert (raised.verdict, raised.acked_step) == (Verdict.INTACT, 0)
    hidden = outcomes(
        search(saver(kind=HidesErrors), "sshfs", Fault.LINK_LOSS, Verdict.ROLLED_BACK)
    )
    assert (hidden[-1].verdict, hidden[-1].reason) == (Verdict.ROLLED_BACK, Reason.HID_ERROR)


def test_a_program_that_ignores_a_dropped_link_has_hidden_an_error(search, tmp_path_factory):
    run = "echo new > {dir}/t; mv {dir}/t {dir}/f; echo saved"
    check = "! grep -q saved {output} || grep -q new {dir}/f"
    workspace = tmp_path_factory.mktemp("workspace")
    program = Program("echo old > {dir}/f", run, check, workspace, 30, size_bytes=4)
    found = outcomes(search(program, "sshfs", Fault.LINK_LOSS, Verdict.FAILED))
    assert (found[-1].verdict, found[-1].reason) == (Verdict.FAILED, Reason.HID_ERROR)


def test_a_save_that_hangs_after_the_link_is_back_is_stuck(search):
    (found,) = outcomes(search(saver(kind=WaitsForEver), "sshfs", Fault.LINK_LOSS, states=1))
    assert (found.verdict, found.reason) == (Verdict.STUCK, Reason.WRITER_FAILED)


@long
@pytest.mark.parametrize("mount", ["s3fs", "rclone"])
def test_a_client_that_retries_gives_a_saver_no_error_to_hide(search, mount):
    assert passes(search(saver(kind=HidesErrors), mount, Fault.LINK_LOSS))


@pytest.mark.parametrize(
    ("mount", "client", "power", "flushed_again", "link"),
    [
        ("sshfs", True, False, True, "raises"),
        pytest.param("s3fs", True, False, False, "arrives", marks=long),
        pytest.param("rclone:vfs-cache-mode=writes", False, None, None, "arrives", marks=long),
        pytest.param("nfs:sync", True, True, True, "arrives", marks=long),
        pytest.param("nfs:async", True, False, False, "arrives", marks=long),
    ],
)
def test_the_probes_find_what_a_careful_save_survives(
    tmp_path, mount, client, power, flushed_again, link
):
    facts = served_storage(mount, tmp_path).probed([Fault.POWER_CUT, *MOUNT_FAULTS]).facts
    assert (facts.survives_client_loss, facts.survives_power_cut) == (client, power)
    assert (facts.survives_with_second_flush, facts.on_link_loss) == (flushed_again, link)
