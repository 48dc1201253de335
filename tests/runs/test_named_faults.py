"""How the named faults are asked for, and the warning that stands in for ``stale``."""

import pytest

from durabench.banks.shapes import bank_spec
from durabench.records.errors import BadInputError
from durabench.records.sizes import KIB
from durabench.records.verdicts import DEFAULT_FAULTS, NAMED_FAULTS, Fault
from durabench.runs.candidates import StrategyCandidate
from durabench.runs.plan import SearchSettings
from durabench.runs.probes import stale_steps
from durabench.runs.request import Request
from durabench.runs.workloads import load_workload
from durabench.strategies.user import class_spec
from tests.support.named_savers import HighestSteps, Serials
from tests.support.searches import directory

EVERY_FAULT = (*DEFAULT_FAULTS, *NAMED_FAULTS)


def test_named_faults_run_only_when_asked_for():
    assert Request().chosen_faults(DEFAULT_FAULTS) == DEFAULT_FAULTS
    assert Request(faults=["Bit_Rot"]).chosen_faults(DEFAULT_FAULTS) == (Fault.BIT_ROT,)
    assert Request(faults=["kill", "ALL"]).chosen_faults(()) == EVERY_FAULT
    with pytest.raises(BadInputError, match=r"Did you mean overlap.*all"):
        Request(faults=["overlaps"]).chosen_faults(())


@pytest.mark.parametrize("value", ['"all"', '["all"]'])
def test_a_workload_can_ask_for_all(tmp_path, value):
    (tmp_path / "w.toml").write_text(f"faults = {value}")
    assert tuple(load_workload(str(tmp_path / "w.toml"))[1].faults) == EVERY_FAULT


def notes(tmp_path, saver, faults):
    storage, bank = directory(tmp_path), bank_spec("mixed", 64 * KIB, 0)
    candidate = StrategyCandidate(storage, (storage,), class_spec("s", saver), bank)
    return list(stale_steps.probe(candidate, SearchSettings(faults)))


def test_a_saver_that_keeps_the_highest_steps_gets_a_warning(tmp_path):
    (note,) = notes(tmp_path, HighestSteps, DEFAULT_FAULTS)
    assert "loses saves" in note.message
    assert "--fault stale" in note.remedy
    assert not notes(tmp_path, Serials, DEFAULT_FAULTS)
    assert not notes(tmp_path, HighestSteps, EVERY_FAULT)
