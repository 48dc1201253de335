"""The survey finds what only a long job shows, and leaves correct savers of the same kind alone."""

from dataclasses import replace

import pytest

from durabench.banks.shapes import bank_spec
from durabench.engines.budget import Budget
from durabench.engines.live.engine import LiveEngine
from durabench.engines.live.survey.leaks import leaks_in
from durabench.engines.live.survey.observed import Usage
from durabench.engines.model.engine import ModelEngine
from durabench.records.result_reader import read_result
from durabench.records.schema import Leak, Note, Outcome
from durabench.records.verdicts import DEFAULT_FAULTS, Fault, Verdict
from durabench.runs.candidates import StrategyCandidate
from durabench.runs.execute import execute
from durabench.runs.plan import SearchSettings
from durabench.runs.planning import plan_crash
from durabench.runs.request import Request
from durabench.runs.survey.jobs import control_job, survey_jobs
from durabench.runs.survey.scenarios import SurveyedJob
from durabench.runs.survey.survey import Survey, planned_job
from durabench.runs.watcher import Watcher
from durabench.strategies.registry import resolve
from durabench.strategies.user import class_spec
from durabench.subjects.scenario import Scenario
from durabench.subjects.script import Script
from tests.support import surveyed as savers
from tests.support.searches import directory, found_by, outcomes, planned, verdict

BANK = bank_spec("mixed", 32 * 1024)
LONG, TWICE, RESAVED, TRAINED, LARGE = range(5)


class Surveyed:
    """The control run and one job of the survey, which may be cut to fewer saves and loads."""

    def __init__(self, path, saver, job, saves=None, checked=None, budget=None):
        spec = class_spec("s", saver)
        self.storage = directory(path)
        candidate = StrategyCandidate(self.storage, (self.storage,), spec, BANK)
        ordinary = replace(control_job(candidate), script=Script.of_steps(candidate.saves))
        control, engine = planned_job(candidate, ordinary, 0, Watcher())
        assert self._record(control).verdict is Verdict.INTACT
        chosen = survey_jobs(candidate)[job]
        chosen = replace(
            chosen,
            script=replace(chosen.script, saves=chosen.script.saves[:saves]),
            checked=chosen.checked if checked is None else checked,
        )
        settings = SearchSettings(DEFAULT_FAULTS, budget or Budget())
        survey = Survey(candidate, settings, self._record, Watcher())
        self.found = list(survey.findings(SurveyedJob(ordinary, engine.saves), [chosen]))

    def _record(self, search):
        (self.outcome,) = outcomes(found_by(search))
        return self.outcome

    def all(self, kind):
        return [finding for finding in self.found if isinstance(finding, kind)]

    def scenarios(self, fault=Fault.KILL):
        return [scenario for scenario in self.all(Scenario) if fault in scenario.faults]

    def crashed(self, fault):
        (scenario,) = self.scenarios(fault)
        engine = ModelEngine() if fault is Fault.POWER_CUT else LiveEngine()
        budget = replace(Budget.by_default(0), fail_fast=True)
        return verdict(found_by(planned(engine, scenario.subject, fault, self.storage, budget)))


def test_like_saves_need_no_further_search(tmp_path):
    survey = Surveyed(tmp_path, savers.LocksAndTidies, LONG, saves=12, checked=4)
    assert (survey.outcome.verdict, survey.found) == (Verdict.INTACT, [])


def test_the_same_calls_in_another_order_are_crashed_where_they_first_come(tmp_path):
    survey = Surveyed(tmp_path, savers.HurriesEveryThirtySecondSave, LONG, saves=66, checked=0)
    assert [scenario.subject.script.focus for scenario in survey.scenarios()] == [{32, 33}]
    assert survey.crashed(Fault.POWER_CUT) is Verdict.ROLLED_BACK


@pytest.mark.parametrize("saver", [savers.PrunesFirstInTextOrder, savers.RecyclesInTextOrder])
def test_a_masked_name_does_not_hide_that_the_newest_file_goes_first(tmp_path, saver):
    survey = Surveyed(tmp_path, saver, LONG, saves=13, checked=0)
    assert [scenario.subject.script.focus for scenario in survey.scenarios()] == [{11, 12}]
    assert survey.crashed(Fault.KILL) is Verdict.ROLLED_BACK


def test_the_usual_calls_from_other_lines_are_crashed(tmp_path):
    survey = Surveyed(tmp_path, savers.IgnoresErrorsAtStepFive, LONG, saves=7, checked=0)
    assert [scenario.subject.script.focus for scenario in survey.scenarios()] == [{5, 6}]
    assert survey.crashed(Fault.IO_ERROR) is Verdict.ROLLED_BACK


@pytest.mark.parametrize(
    ("saver", "expected"),
    [(savers.TwoSlotsInOneFile, Verdict.ROLLED_BACK), (savers.Numbered, Verdict.INTACT)],
)
def test_a_repeated_step_is_crashed_even_if_it_makes_the_usual_calls(tmp_path, saver, expected):
    assert Surveyed(tmp_path, saver, TWICE, 4, checked=0).crashed(Fault.KILL) is expected


def test_a_loss_counts_even_if_the_next_save_hides_it(tmp_path):
    outcome = Surveyed(tmp_path, savers.SkipsOneStep, LONG, saves=6).outcome
    assert (outcome.verdict, outcome.acked_step, outcome.loaded_step) == (Verdict.ROLLED_BACK, 5, 4)


def test_a_frozen_tensor_must_keep_its_only_copy(tmp_path):
    assert Surveyed(tmp_path, savers.PrunesBlobsByAge, LONG, 9).outcome.verdict is Verdict.LOST
    correct = Surveyed(tmp_path, savers.Deduplicates, LONG, 16, 0)
    assert correct.outcome.verdict is Verdict.INTACT
    assert [scenario.subject.bank.has_frozen for scenario in correct.scenarios()] == [True]


def test_a_repeated_step(tmp_path):
    assert Surveyed(tmp_path, savers.PrunesByHistory, TWICE, 4).outcome.verdict is Verdict.LOST
    clears = Surveyed(tmp_path, savers.ClearsARepeatedStep, TWICE, 4, checked=0)
    assert clears.crashed(Fault.KILL) is Verdict.ROLLED_BACK
    refuses = Surveyed(tmp_path, savers.RefusesARepeatedStep, TWICE, 4, checked=2)
    assert refuses.outcome.verdict is Verdict.INTACT
    assert [type(finding) for finding in refuses.found] == [Note]


@pytest.mark.parametrize(
    ("saver", "expected"),
    [
        (savers.MapsReadOnly, Verdict.INTACT),
        (savers.MapsShared, Verdict.CORRUPT),
        (savers.ReusesTheMappedFile, Verdict.STUCK),
    ],
)
def test_training_on_tensors_that_map_the_checkpoint(tmp_path, saver, expected):
    assert Surveyed(tmp_path, saver, TRAINED).outcome.verdict is expected


def test_deleted_files_that_are_held_open_are_a_leak(tmp_path):
    survey = Surveyed(tmp_path, savers.KeepsEachFileOpen, LONG, saves=12, checked=0)
    (leak,) = survey.all(Leak)
    assert (survey.outcome.verdict, leak.what, leak.growth) == (Verdict.INTACT, "descriptors", 11)
    assert leak.deleted_bytes > 10 * BANK.size_bytes


@pytest.mark.parametrize(
    ("files_at", "leaks"),
    [
        (lambda step: step, True),
        (lambda step: 2 + step // 10, True),
        (lambda step: min(step, 20), False),
        (lambda step: min(step, 70), False),
        (lambda step: 1 + step % 32, False),
        (lambda step: 1 + step % 90, False),
    ],
    ids=["all", "milestones", "keeps 20", "keeps 70", "compacts", "compacts seldom"],
)
def test_only_growth_that_goes_on_is_a_leak(tmp_path, files_at, leaks):
    usages = [Usage({str(n): 4096 for n in range(files_at(step))}) for step in range(1, 101)]
    found = [leak.what for leak in leaks_in(usages, directory(tmp_path).cell("s", "", 1))]
    assert found == (["files", "bytes"] if leaks else [])


def test_a_survey_that_the_budget_cuts_short_is_unknown_under_every_fault(tmp_path):
    survey = Surveyed(tmp_path, savers.Numbered, LONG, budget=Budget(seconds=1, interrupt_s=0))
    (scenario,) = survey.found
    assert survey.outcome.verdict is scenario.skip_reason.verdict is Verdict.UNTESTED
    assert scenario.faults == DEFAULT_FAULTS


@pytest.mark.long
def test_a_path_for_large_saves_is_crashed_at_a_size_that_takes_it(tmp_path):
    assert not Surveyed(tmp_path, savers.Numbered, LARGE).found
    survey = Surveyed(tmp_path, savers.WritesLargeFilesInPlace, LARGE)
    assert 10 << 20 < survey.scenarios()[0].subject.size_bytes < 20 << 20
    assert survey.crashed(Fault.KILL) is Verdict.LOST


def whole_run(tmp_path, spec):
    """Return the verdicts and the kinds of leak of a whole ``crash``."""
    plan = plan_crash(Request(size="256KiB"), [spec], scratch=tmp_path)
    execute(plan, tmp_path / "r.jsonl")
    records = read_result(tmp_path / "r.jsonl")
    verdicts = {record.verdict for record in records if isinstance(record, Outcome)}
    return verdicts, {r.what for r in records if isinstance(r, Leak) and r.per == "save"}


@pytest.mark.long
@pytest.mark.parametrize(
    ("saver", "leaks"),
    [
        (savers.ThreadsAndRandomNames, set()),
        (savers.Deduplicates, set()),
        (savers.RefusesARepeatedStep, set()),
        (savers.KeepsTwenty, set()),
        (savers.KeepsEverything, {"files", "bytes"}),
    ],
)
def test_correct_savers_pass(tmp_path, saver, leaks):
    assert whole_run(tmp_path, class_spec("s", saver)) == ({Verdict.INTACT}, leaks)


@pytest.mark.long
@pytest.mark.parametrize(
    ("name", "format_name"),
    [
        ("rename+fsync+dirsync", "safetensors"),
        ("rename+fsync+dirsync+async", "torch"),
        ("marker+fsync+dirsync", "safetensors"),
        ("new-file+fsync+dirsync", "numpy"),
        *((name, "torch") for name in ("durable", "durable+async", "saver")),
        *((name, "torch") for name in ("model-loader", "snapshot")),
    ],
)
def test_the_strategies_that_get_the_short_survey_pass_the_long_one(tmp_path, name, format_name):
    spec = replace(resolve(name, format_name), snippet=None)
    assert whole_run(tmp_path, spec) == ({Verdict.INTACT}, set())
