"""A job goes on after an error, in a save or in a load, with the same instance of its saver."""

from dataclasses import replace

import pytest

from durabench.banks.shapes import SHAPES, bank_spec
from durabench.engines.budget import Budget
from durabench.engines.live.engine import LiveEngine
from durabench.records.sizes import KIB
from durabench.records.verdicts import Fault, Verdict
from durabench.strategies.user import class_spec
from durabench.subjects.failed_load import FailedLoad
from durabench.subjects.script import Script
from durabench.subjects.strategy import StrategySubject
from tests.support import erring
from tests.support.searches import directory, found_by, planned, verdict

BANK = bank_spec(next(iter(SHAPES)), 64 * KIB, 0)


def long(*values):
    return pytest.param(*values, marks=pytest.mark.long)


def searched(subject, expected, scratch):
    only_required = Budget.by_default(optional_s=0)
    search = planned(LiveEngine(), subject, Fault.IO_ERROR, directory(scratch), only_required)
    return verdict(found_by(search, until=expected if expected.unsafe else None))


@pytest.mark.parametrize(
    ("saver", "expected"),
    [
        (erring.Steps, Verdict.INTACT),
        (erring.SkipsOneSave, Verdict.ROLLED_BACK),
        (erring.StaysBroken, Verdict.STUCK),
        long(erring.InAWorker, Verdict.INTACT),
        long(erring.NotesTheStepFirst, Verdict.ROLLED_BACK),
        long(erring.MakesRoom, Verdict.LOST),
        long(erring.GivesUpQuietly, Verdict.ROLLED_BACK),
    ],
)
def test_errors_in_saves(tmp_path, saver, expected):
    steps = 2 if saver is erring.NotesTheStepFirst else 1
    script = replace(Script.of_steps(steps), goes_on=True)
    subject = StrategySubject(class_spec("s", saver), BANK, script=script)
    assert searched(subject, expected, tmp_path) is expected


@pytest.mark.parametrize(
    ("saver", "expected"),
    [
        (erring.LoadsAgain, Verdict.INTACT),
        (erring.FallsBackAtLast, Verdict.ROLLED_BACK),
        (erring.StaleMeansAbsent, Verdict.LOST),
        (erring.Quarantines, Verdict.ROLLED_BACK),
    ],
)
def test_errors_in_loads(tmp_path, saver, expected):
    subject = FailedLoad(class_spec("s", saver), BANK, steps=2)
    assert searched(subject, expected, tmp_path) is expected
