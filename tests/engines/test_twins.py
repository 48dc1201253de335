"""Real savers that share something outside their directory keep their verdicts, despite lanes."""

import fcntl
import time

import pytest

from durabench.banks.shapes import bank_spec
from durabench.engines.budget import Budget
from durabench.engines.table import ENGINES
from durabench.records.verdicts import EngineName, Fault, Verdict
from durabench.strategies.user import class_spec
from durabench.subjects.strategy import StrategySubject
from durabench.system.machine import usable_cores
from tests.support.buggy import Sound, write_flushed, write_safely
from tests.support.searches import directory, found_by, outcomes, planned

pytestmark = [
    pytest.mark.long,
    pytest.mark.skipif(usable_cores() < 2, reason="Lanes need two cores."),
]
_HOLD_S = 0.1


def locking_saver(lock, in_place):
    class OneJobPerMachine(Sound):
        """Refuses to save while another job on this machine does."""

        def save(self, state, step):
            with lock.open("a") as held:
                fcntl.flock(held, fcntl.LOCK_EX | fcntl.LOCK_NB)
                time.sleep(_HOLD_S)
                (write_flushed if in_place else write_safely)(state, self.path)

    return OneJobPerMachine


@pytest.mark.parametrize(
    ("engine", "fault"),
    [
        (EngineName.LIVE, Fault.KILL),
        (EngineName.LIVE, Fault.IO_ERROR),
        (EngineName.MODEL, Fault.POWER_CUT),
    ],
)
def test_a_lock_outside_the_directory_neither_fails_a_saver_nor_excuses_it(tmp_path, engine, fault):
    def searched(in_place):
        saver = class_spec("s", locking_saver(tmp_path / "lock", in_place))
        subject = StrategySubject(saver, bank_spec("mixed", 16384), steps=3)
        budget = Budget(states=30, fail_fast=True)
        return found_by(planned(ENGINES[engine], subject, fault, directory(tmp_path), budget))

    assert [
        o.detail for o in outcomes(searched(in_place=False)) if o.verdict is not Verdict.INTACT
    ] == []
    assert outcomes(searched(in_place=True))[-1].verdict.unsafe
