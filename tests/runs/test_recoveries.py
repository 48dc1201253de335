"""A job must be able to start after any crash, survive another while it recovers, and leave no litter."""

from dataclasses import replace

import pytest

from durabench.engines.table import ENGINES
from durabench.records.schema import Leak
from durabench.records.verdicts import DEFAULT_FAULTS, EngineName, Fault, Verdict, worst
from durabench.runs.planning import plan_crash
from durabench.runs.probes import recoveries
from durabench.runs.request import Request
from durabench.subjects.scenario import Scenario
from tests.support.searches import found_by, outcomes, planned

KILL, IO_ERROR, POWER_CUT = Fault.KILL, Fault.IO_ERROR, Fault.POWER_CUT
SAFE_RECIPES = ["rename+fsync+dirsync", "marker+fsync+dirsync", "rename+fsync+dirsync+async"]


def long(*values):
    return pytest.param(*values, marks=pytest.mark.long)


class Probed:
    """One strategy, and what the probe finds in it."""

    def __init__(self, name, scratch, faults=DEFAULT_FAULTS, **flags):
        name = f"tests.support.recovering:{name}" if name[0].isupper() else name
        request = Request(strategies=[name], faults=list(map(str, faults)), size="64KiB", **flags)
        plan = plan_crash(request, scratch=scratch)
        (self.candidate,), self.settings = plan.candidates, plan.searches
        self.findings = recoveries.scenarios_and_leaks(self.candidate, self.settings)

    def first_save(self):
        scenario = next(self.findings)
        self.findings.close()
        return [scenario]

    def recoveries(self):
        return [finding for finding in self.findings if isinstance(finding, Scenario)][1:]

    def leaks(self):
        return {finding.what: finding for finding in self.findings if isinstance(finding, Leak)}

    def verdict(self, scenarios, fault):
        """The worst verdict up to the first failure."""
        engine = ENGINES[EngineName.MODEL if fault is POWER_CUT else EngineName.LIVE]
        budget = replace(self.settings.budget, fail_fast=True, optional_s=0)
        verdicts = [Verdict.INTACT]
        for scenario in scenarios:
            assert scenario.skip_reason is None
            if fault in scenario.faults and set(verdicts) == {Verdict.INTACT}:
                search = planned(engine, scenario.subject, fault, self.candidate.storage, budget)
                verdicts += [outcome.verdict for outcome in outcomes(found_by(search))]
        return worst(set(verdicts) - {Verdict.INTACT} or {Verdict.INTACT})


@pytest.mark.parametrize(
    ("name", "fault", "expected"),
    [
        ("WritesSettingsInPlace", KILL, Verdict.STUCK),
        ("ConstructorWritesSettings", POWER_CUT, Verdict.STUCK),
        ("DropsTornSettings", KILL, Verdict.INTACT),
        ("RaisesWhenEmpty", POWER_CUT, Verdict.INTACT),
        ("Database", IO_ERROR, Verdict.INTACT),
        ("DatabaseWithoutLastFlush", IO_ERROR, Verdict.LOST),
        long("WritesSettingsInPlace", IO_ERROR, Verdict.STUCK),
        long("ConstructorWritesSettings", KILL, Verdict.STUCK),
        long("HalfMakesItsFolders", KILL, Verdict.STUCK),
    ],
)
def test_a_job_must_start_after_a_torn_first_save(tmp_path, name, fault, expected):
    probed = Probed(name, tmp_path)
    assert probed.verdict(probed.first_save(), fault) is expected


@pytest.mark.parametrize("name", [SAFE_RECIPES[0], *map(long, SAFE_RECIPES[1:])])
def test_the_safe_recipes_start_after_a_torn_first_save(tmp_path, name):
    probed = Probed(name, tmp_path)
    scenarios = probed.first_save()
    assert {probed.verdict(scenarios, fault) for fault in DEFAULT_FAULTS} == {Verdict.INTACT}
    # That is why no run spends time on them.
    assert not list(recoveries.probe(probed.candidate, probed.settings))


@pytest.mark.parametrize(
    ("name", "fault"),
    [
        ("RollsForwardByCopy", POWER_CUT),
        ("BacksUpATornFile", POWER_CUT),
        long("RollsForwardByCopy", IO_ERROR),
        long("MigratesAtEveryStart", KILL),
        long("MendsItsPointerInPlace", KILL),
        long("RestoresByCopy", KILL),
        long("CountsATornFile", KILL),
        long("CountsAFileTornByAPowerCut", POWER_CUT),
        long("ReusesALinkedName", KILL),
    ],
)
def test_a_second_crash_shows_a_careless_recovery(tmp_path, name, fault):
    probed = Probed(name, tmp_path, [fault])
    assert probed.verdict(probed.recoveries(), fault) in (Verdict.LOST, Verdict.STUCK)


@pytest.mark.parametrize(
    ("name", "faults"),
    [
        ("RollsForward", [POWER_CUT]),
        *(
            long(name, DEFAULT_FAULTS)
            for name in [
                *("RollsForward", "Points", "CompressesItsPointer", "Links", "Database"),
                *("ThreadedShards", "durable", "saver", *SAFE_RECIPES),
            ]
        ),
    ],
)
def test_a_careful_recovery_survives_it(tmp_path, name, faults):
    probed = Probed(name, tmp_path, faults)
    scenarios = probed.recoveries()
    assert scenarios or not name[0].isupper()
    assert {probed.verdict(scenarios, fault) for fault in faults} == {Verdict.INTACT}


@pytest.mark.long
def test_a_state_that_only_the_model_vouches_for_is_not_put_to_another_engine(tmp_path):
    probed = Probed("CountsAFileTornByAPowerCut", tmp_path, [POWER_CUT], engine="block")
    assert not any("power cut" in scenario.name for scenario in probed.recoveries())


def test_an_ordinary_recovery_needs_no_search_and_a_reused_name_is_no_leak(tmp_path):
    assert [scenario.name for scenario in Probed("Replaces", tmp_path).findings] == [
        "in the first save"
    ]


@pytest.mark.parametrize("name", ["LeavesRandomNames", long("ForgetsAnOldStep")])
def test_what_each_crash_leaves_for_good_is_a_leak(tmp_path, name):
    leaks = Probed(name, tmp_path, [KILL]).leaks()
    files = leaks["files"]
    assert (files.per, files.growth) == ("crash", files.repeats)
    assert files.examples
    assert leaks["bytes"].growth > files.repeats * 32 * 1024


@pytest.mark.long
@pytest.mark.parametrize(
    "name", ["KeepsThreeLeftovers", "LeavesStepNames", "KeepsEveryStep", "durable", "saver"]
)
def test_bounded_leftovers_and_kept_steps_are_no_leak(tmp_path, name):
    assert not Probed(name, tmp_path, [KILL]).leaks()
