"""Each named fault catches the savers that it is for, and passes the right ones that look like them."""

from dataclasses import replace

import pytest

from durabench.banks.shapes import bank_spec
from durabench.engines.budget import Budget
from durabench.engines.live.engine import LiveEngine
from durabench.records.sizes import KIB
from durabench.records.verdicts import NAMED_FAULTS, Fault, Verdict
from durabench.strategies.registry import resolve
from durabench.strategies.sharded import over_ranks
from durabench.strategies.user import class_spec
from durabench.subjects.named_faults import subject_under
from durabench.subjects.strategy import StrategySubject
from tests.support import named_savers as savers
from tests.support.searches import directory, found_by, outcomes, planned, trials, verdict

OVERLAP, STALE, CLOCK, BIT_ROT = NAMED_FAULTS
BOUND_ONLY = replace(Budget.by_default(0.001), fail_fast=True)


def searched(tmp_path, fault, saver, ranks=1):
    spec = resolve(saver) if isinstance(saver, str) else class_spec("s", saver)
    spec = over_ranks(spec) if ranks > 1 else spec
    ordinary = StrategySubject(spec, bank_spec("mixed", 64 * KIB, 0), hosts=(0,) * ranks)
    subject = subject_under(fault, ordinary)
    return found_by(planned(LiveEngine(), subject, fault, directory(tmp_path), BOUND_ONLY))


def long(*values):
    return pytest.param(*values, marks=pytest.mark.long)


@pytest.mark.parametrize(
    ("fault", "saver", "expected"),
    [
        (OVERLAP, savers.OlderOverwrites, {Verdict.ROLLED_BACK}),
        long(
            OVERLAP,
            savers.SharedTemporaryName,
            {Verdict.ROLLED_BACK, Verdict.LOST, Verdict.CORRUPT},
        ),
        long(OVERLAP, savers.PrunesAllOthers, {Verdict.ROLLED_BACK, Verdict.LOST}),
        long(OVERLAP, savers.SharedBuffer, {Verdict.CORRUPT}),
        long(OVERLAP, savers.SharedBufferReadAtOnce, {Verdict.CORRUPT}),
        long(OVERLAP, savers.SkipsWhileBusy, {Verdict.ROLLED_BACK}),
        (STALE, savers.HighestSteps, {Verdict.ROLLED_BACK}),
        long(STALE, savers.ClearsHigherStepsFirst, {Verdict.LOST}),
        long(STALE, savers.KeepsAnExistingStep, {Verdict.ROLLED_BACK}),
        (CLOCK, savers.ByModificationTime, {Verdict.ROLLED_BACK}),
        (CLOCK, savers.ByChangeTime, {Verdict.ROLLED_BACK}),
        (CLOCK, savers.PrunesByTime, {Verdict.ROLLED_BACK}),
        long(CLOCK, savers.PrunesByChangeTime, {Verdict.ROLLED_BACK}),
        long(CLOCK, savers.PrunesByTimeFirst, {Verdict.ROLLED_BACK}),
        (CLOCK, savers.NamedByTime, {Verdict.ROLLED_BACK}),
        (CLOCK, savers.NamedByDate, {Verdict.ROLLED_BACK}),
        (BIT_ROT, savers.HighestSteps, {Verdict.CORRUPT}),
        (BIT_ROT, savers.ChecksumsItsHead, {Verdict.CORRUPT}),
        (BIT_ROT, savers.StartsAfresh, {Verdict.LOST}),
        (BIT_ROT, savers.TripsOverNothing, {Verdict.LOST}),
    ],
)
def test_a_wrong_saver_fails(tmp_path, fault, saver, expected):
    assert verdict(searched(tmp_path, fault, saver)) in expected


@pytest.mark.parametrize(
    ("fault", "saver"),
    [
        long(OVERLAP, savers.Queued),
        long(OVERLAP, savers.SideBySide),
        long(OVERLAP, savers.RefusesWhileBusy),
        long(OVERLAP, savers.WaitsWhileBusy),
        long(OVERLAP, savers.BufferGuardedByWaiting),
        long(STALE, savers.Serials),
        (STALE, savers.RefusesLowSteps),
        long(CLOCK, savers.HighestSteps),
        (CLOCK, savers.ForcesTimesToRise),
        (BIT_ROT, savers.Checksummed),
        long(BIT_ROT, "durable"),
        *(long(fault, name) for fault in NAMED_FAULTS for name in ("durable+async", "saver")),
        *(long(fault, "durable") for fault in (OVERLAP, STALE, CLOCK)),
    ],
)
def test_a_right_saver_passes_the_whole_bound(tmp_path, fault, saver):
    found = searched(tmp_path, fault, saver)
    (trial,) = trials(found)
    assert verdict(found) is Verdict.INTACT
    assert trial.bound
    assert trial.required_tried == trial.required_total


def test_a_blocking_saver_passes_overlap_and_is_told_why(tmp_path):
    (outcome,) = outcomes(searched(tmp_path, OVERLAP, savers.HighestSteps))
    assert outcome.verdict is Verdict.INTACT
    assert "blocks" in outcome.detail


@pytest.mark.long
def test_background_saves_on_several_ranks_are_not_passed_untried(tmp_path):
    (outcome,) = outcomes(searched(tmp_path, OVERLAP, "durable+async", ranks=2))
    assert outcome.verdict is Verdict.UNTESTED
    assert "several ranks" in outcome.detail


def test_a_subject_that_is_not_made_for_the_fault_is_untested(tmp_path):
    subject = StrategySubject(resolve("durable"), bank_spec("mixed", 64 * KIB, 0))
    found = found_by(planned(LiveEngine(), subject, Fault.CLOCK, directory(tmp_path)))
    assert verdict(found) is Verdict.UNTESTED
