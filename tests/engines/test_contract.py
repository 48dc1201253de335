"""What every engine owes the search loop. A new row in ``ENGINES`` is held to this at once."""

import itertools
import os
import time
from dataclasses import replace

import pytest

from durabench.engines.budget import Budget
from durabench.engines.plug.engine import PlugEngine
from durabench.engines.plug.log import Ending, Log
from durabench.engines.table import ENGINES
from durabench.records.cells import Level
from durabench.records.results import ResultFile
from durabench.records.safety import assess
from durabench.records.schema import End, Run, StrategyFacts
from durabench.records.sizes import KIB
from durabench.records.verdicts import NAMED_FAULTS, EngineName, Fault, Verdict
from durabench.subjects.judgement import Judgement
from durabench.subjects.program import Program
from durabench.system.processes.waits import OutOfTime
from tests.engines.block.subjects import Replacing, left_behind
from tests.support.searches import (
    directory,
    found_by,
    limited,
    outcomes,
    planned,
    trials,
    verdict,
)
from tests.support.served import served_storage

# A named fault needs a subject of its own. tests/engines/live/test_named_faults.py covers those.
CASES = [(e, fault) for e in ENGINES.values() for fault in e.faults if fault not in NAMED_FAULTS]
SLOW = [(EngineName.MOUNT, Fault.POWER_CUT), (EngineName.MOUNT, Fault.LINK_LOSS)]
each_engine = pytest.mark.parametrize(
    ("engine", "fault"),
    [
        pytest.param(e, f, id=f"{e.name}-{f}", marks=[pytest.mark.long] * ((e.name, f) in SLOW))
        for e, f in CASES
    ],
)
SAFE, UNSAFE = "rename+fsync+dirsync", "overwrite"


@pytest.fixture
def storage(tmp_path, request):
    """The mount engine gets sshfs, and every other engine a local directory."""
    (tmp_path / "target").mkdir()
    found = directory(tmp_path / "target")
    if request.node.callspec.params.get("engine") is ENGINES[EngineName.MOUNT]:
        yield served_storage("sshfs", found.directory)
    else:
        yield replace(found, target=found.target.model_copy(update={"asked": False}))
    assert (os.listdir(found.directory), left_behind(tmp_path)) == ([], [])


def searched(engine, fault, subject, storage, budget=None, **more):
    if obstacle := engine.obstacle(storage, subject.size_bytes):
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(str(obstacle))
    return found_by(planned(engine, subject, fault, storage, budget), **more)


def level(found, storage):
    run = Run(
        command="crash",
        started_at="",
        wanted=[],
        strategies=[StrategyFacts(name="s", format="", proven=True)],
    )
    records = [run, storage.target, *found, End(status="complete", elapsed_s=0)]
    return assess([ResultFile.of(records)]).level


def small(recipe, steps=1):
    return Replacing(recipe, 16 * KIB, steps)


def test_every_engine_has_a_contract_test():
    assert {*ENGINES, PlugEngine.name} == set(EngineName)


@each_engine
def test_a_whole_search_passes_a_sound_writer_and_accounts_for_each_state(
    engine, fault, storage, tmp_path
):
    shown = []
    found = searched(
        engine,
        fault,
        # sshfs drops the flush of a directory.
        small(f"{SAFE}+fsync-again" if storage.target.mount else SAFE),
        storage,
        recordings=tmp_path / "kept",
        progress=lambda tried, planned: shown.append(tried),
    )
    assert level(found, storage) is Level.SAFE
    assert not (tmp_path / "kept").exists()
    assert sorted(set(shown)) == list(range(len(outcomes(found)) + 1))
    assert {(o.engine, o.fault) for o in outcomes(found)} == {(engine.name, fault)}
    assert sum(trial.required_total for trial in trials(found)) > 1
    for trial in trials(found):
        states = [outcome for outcome in outcomes(found) if outcome.trial == trial.id]
        assert len(states) == trial.states_tried == trial.states_total
        assert trial.required_tried == trial.required_total
        assert all(outcome.point and outcome.position is not None for outcome in states)
        assert {"begin", "call", "ack"} <= {event.kind for event in trial.events}


@each_engine
def test_the_required_states_catch_an_overwrite_which_then_replays(
    engine, fault, storage, tmp_path
):
    only_required = replace(limited(), optional_s=0)
    subject, kept = small(UNSAFE), tmp_path / "kept"
    found = searched(engine, fault, subject, storage, only_required, recordings=kept)
    assert level(found, storage) is Level.UNSAFE
    lost = next(outcome for outcome in outcomes(found) if outcome.verdict is Verdict.LOST)
    (tmp_path / "again").mkdir()
    with engine.rebuild(lost, kept, tmp_path / "again") as rebuilt:
        assert subject.judge(rebuilt.directory, b"").verdict is Verdict.LOST
        assert rebuilt.operations


@each_engine
def test_a_search_that_is_cut_short_keeps_to_its_limit_and_is_unknown(engine, fault, storage):
    found = searched(engine, fault, small(f"{SAFE}+fsync-again", 2), storage, limited(states=2))
    assert [outcome.verdict for outcome in outcomes(found)] == [Verdict.INTACT] * 2
    assert level(found, storage) is Level.UNKNOWN


@each_engine
def test_the_budget_interrupts_a_slow_recording(engine, fault, storage):
    subject = small(SAFE)
    subject.run = lambda directory, output: time.sleep(10 * subject.timeout_s)
    found = searched(engine, fault, subject, storage, Budget(seconds=0.1, interrupt_s=0.3))
    assert "budget of 0.1 s ran out before any crash state" in found[-1].detail
    assert level(found, storage) is Level.UNKNOWN


@each_engine
@pytest.mark.parametrize("verdict_before", [Verdict.INTACT, Verdict.LOST])
def test_an_interrupted_state_has_no_verdict_and_earlier_ones_stand(
    engine, fault, storage, verdict_before
):
    def judge(directory, output):
        if next(judged):
            raise OutOfTime
        return Judgement(verdict_before)

    subject, judged = small(SAFE), itertools.count()
    subject.judge = judge
    found = searched(engine, fault, subject, storage)
    assert {o.verdict for o in outcomes(found) if o.trial} == {verdict_before}
    assert 0 < trials(found)[0].states_tried < trials(found)[0].states_total
    assert level(found, storage) is (Level.UNSAFE if verdict_before.unsafe else Level.UNKNOWN)


@pytest.mark.parametrize(
    ("engine", "fault"),
    [(ENGINES[EngineName.LIVE], Fault.KILL), (ENGINES[EngineName.MODEL], Fault.POWER_CUT)],
    ids=["live", "model"],
)
def test_an_interrupted_optional_state_may_be_a_hang_and_so_is_no_pass(engine, fault, storage):
    def judge(directory, output):
        if shown[-1] >= whole.required_total:
            raise OutOfTime
        return Judgement(Verdict.INTACT)

    subject, shown = small(SAFE), []
    (whole,) = trials(searched(engine, fault, subject, storage))
    subject.judge, subject.one_lane = judge, True
    found = searched(engine, fault, subject, storage, progress=lambda tried, _: shown.append(tried))
    assert trials(found)[0].required_tried == whole.required_total
    assert "may have hung" in found[-1].detail
    assert level(found, storage) is Level.UNKNOWN


@each_engine
def test_a_writer_that_cannot_start_is_untested(engine, fault, storage):
    subject = small(SAFE)
    subject.prepare = lambda directory: (directory / "no" / "such").touch()
    (outcome,) = searched(engine, fault, subject, storage)
    assert outcome.verdict is Verdict.UNTESTED
    assert str(storage.directory) not in outcome.detail


@each_engine
def test_a_recording_that_cannot_be_kept_costs_no_verdict(engine, fault, storage, tmp_path):
    (tmp_path / "kept").touch()
    found = searched(
        engine, fault, small(UNSAFE), storage, limited(6), recordings=tmp_path / "kept"
    )
    assert verdict(found) is Verdict.LOST
    assert not any(outcome.replay for outcome in outcomes(found))
    assert "cannot be replayed" in found[-1].message


@each_engine
def test_it_crashes_any_program_as_it_does_a_strategy(engine, fault, storage, tmp_path):
    def verdict_on(run):
        check = "grep -qxE 'old|new' {dir}/f"
        program = Program("echo old > {dir}/f", run, check, tmp_path, 30, size_bytes=4)
        return verdict(searched(engine, fault, program, storage, limited(12)))

    assert verdict_on("echo new > {dir}/f") is Verdict.FAILED
    assert verdict_on("echo new > {dir}/t && sync {dir}/t && mv {dir}/t {dir}/f") is Verdict.INTACT


@pytest.mark.parametrize(
    ("ending", "acked_step", "expected"),
    [
        (Ending.STORAGE_DOWN, 0, Level.SAFE),
        (Ending.STORAGE_DOWN, 1, Level.UNSAFE),
        (Ending.STOPPED, 0, Level.UNKNOWN),
    ],
)
def test_the_plug_engine_goes_through_the_same_loop(
    storage, tmp_path, ending, acked_step, expected
):
    """It has one state, which a person made, so the tests above cannot apply to it."""
    subject, folder = small(SAFE), tmp_path / "left"
    folder.mkdir()
    subject.prepare(folder)
    engine = PlugEngine(Log(None, acked_step, acked_step, ending), folder)
    assert level(searched(engine, Fault.POWER_CUT, subject, storage), storage) is expected
