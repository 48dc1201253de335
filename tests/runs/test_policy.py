"""Which searches are wanted. None is ever dropped: one that cannot run is planned as skipped."""

from dataclasses import replace

import pytest

from durabench.records.verdicts import Fault
from durabench.runs.planning import plan_crash
from durabench.runs.policy import searches_for
from durabench.runs.request import Request
from durabench.subjects.first_save import FirstSave
from durabench.subjects.scenario import Scenario
from tests.engines.block.subjects import require
from tests.support.commands import ROOT

OWN = "own_strategy:Careful"


@pytest.fixture
def wanted(tmp_path, monkeypatch):
    require()
    monkeypatch.syspath_prepend(ROOT / "workloads")

    def engines(strategy, fault, **flags):
        plan = plan_crash(Request(strategies=[strategy], faults=[fault], **flags), scratch=tmp_path)
        (candidate,) = plan.candidates
        if candidate.strategy.users_own:
            first_save = FirstSave(candidate.strategy, candidate.bank)
            scenario = Scenario("in the first save", first_save, (Fault.POWER_CUT,))
            candidate = replace(candidate, scenarios=(scenario,))
        (storage,) = candidate.places(Fault(fault))
        searches, _ = searches_for(Fault(fault), candidate, storage, plan.searches)
        return [name(search) for search in searches]

    return engines


def name(search):
    first = " first save" if isinstance(search.subject, FirstSave) else ""
    return search.engine.name + first + (" skipped" if search.skip_reason else "")


@pytest.mark.parametrize(
    ("strategy", "fault", "flags", "expected"),
    [
        ("durable", "kill", {}, ["live"]),
        ("durable", "power-cut", {}, ["block"]),
        ("new-file+fsync", "power-cut", {}, ["block", "model"]),
        (OWN, "io-error", {}, ["live"]),
        (OWN, "kill", {"size": "128MiB"}, ["live", "model"]),
        (OWN, "power-cut", {"size": "128MiB"}, ["block", "model", "model first save"]),
        (OWN, "power-cut", {"engine": "block"}, ["block", "block first save"]),
        (OWN, "power-cut", {"filesystems": ["xfs"]}, ["block", "block first save"]),
        (OWN, "io-error", {"engine": "model"}, ["model skipped"]),
    ],
)
def test_the_searches(wanted, strategy, fault, flags, expected):
    assert wanted(strategy, fault, **flags) == expected


def test_only_an_engine_that_the_user_did_not_choose_falls_back(wanted, monkeypatch):
    monkeypatch.setenv("PATH", "")
    assert wanted("durable", "power-cut") == ["model"]
    assert wanted("durable", "power-cut", engine="block") == ["block skipped"]
    assert wanted("durable", "power-cut", filesystems=["ext4"]) == ["block skipped"]
