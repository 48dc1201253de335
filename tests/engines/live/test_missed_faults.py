"""A run in which the fault never struck is no evidence."""

import os

from durabench.engines.live.engine import LiveEngine
from durabench.records.sizes import KIB, MIB
from durabench.records.verdicts import Fault, Reason, Verdict
from tests.engines.block.subjects import Replacing, flush
from tests.support.searches import directory, found_by, outcomes, planned, trials, verdict

SAFE = "rename+fsync+dirsync"


def searched(subject, fault, scratch, **more):
    return found_by(planned(LiveEngine(**more), subject, fault, directory(scratch)))


def test_a_writer_of_few_bytes_is_still_killed_in_mid_write(tmp_path):
    """As one that compresses is: it never writes the share of the bank at which the kill was planned."""

    subject = Replacing(SAFE, 8 * KIB, steps=1)
    subject.size_bytes = 64 * MIB
    (outcome,) = outcomes(searched(subject, Fault.KILL, tmp_path, sampled_kills=1))
    assert (outcome.verdict, outcome.acked_step) == (Verdict.INTACT, 0)
    assert "written" in outcome.point


def test_a_kill_that_never_strikes_is_untested(tmp_path):
    class WritesNoBytes(Replacing):
        def save(self, directory, data):
            pass

        def promised(self, output):
            return 0

    found = searched(WritesNoBytes("", KIB, steps=1), Fault.KILL, tmp_path, sampled_kills=1)
    assert [(o.verdict, o.reason) for o in outcomes(found)] == [
        (Verdict.UNTESTED, Reason.FAULT_MISSED)
    ]
    assert [(trial.states_tried, trial.required_total) for trial in trials(found)] == [(0, 1)]


def test_a_required_call_that_the_writer_makes_only_once_leaves_a_gap(tmp_path):
    class FlushesMoreTheFirstTime(Replacing):
        def save(self, directory, data):
            super().save(directory, data)
            if not os.path.exists(tmp_path / "seen"):
                (tmp_path / "seen").touch()
                flush(directory)

    # The flush can fail with four errors, and the open of its directory gets one more.
    for fault, missed in ((Fault.KILL, 1), (Fault.IO_ERROR, 5)):
        (tmp_path / "seen").unlink(missing_ok=True)
        found = searched(FlushesMoreTheFirstTime(SAFE, 8 * KIB, steps=1), fault, tmp_path)
        (trial,) = trials(found)
        assert (verdict(found), trial.required_total - trial.required_tried) == (
            Verdict.UNTESTED,
            missed,
        )
        control = searched(FlushesMoreTheFirstTime(SAFE, 8 * KIB, steps=1), fault, tmp_path)
        assert verdict(control) is Verdict.INTACT
