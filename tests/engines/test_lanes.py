"""Lanes use every core, and change no verdict."""

import fcntl
import os
import signal
import time
from contextlib import closing, contextmanager, nullcontext

import psutil
import pytest

from durabench.engines.budget import Budget
from durabench.engines.engine import PlannedState
from durabench.engines.lanes import lanes_that_fit, running_lanes
from durabench.engines.search import search
from durabench.records.errors import UntestableError
from durabench.records.schema import Note
from durabench.records.verdicts import Reason, Verdict
from durabench.subjects.blame import NotToBlameError
from durabench.subjects.judge import Judge
from durabench.system.machine import usable_cores
from durabench.system.processes.children import call_forked, forked
from tests.engines.made_up import MadeUp, summary
from tests.support.searches import SmallSubject, directory, outcomes, trials

pytestmark = pytest.mark.skipif(usable_cores() < 2, reason="Lanes need two cores.")


@pytest.fixture
def in_lane():
    """A function that tells whether it is called in a lane. No lane may outlive the test."""
    me, before = psutil.Process(), psutil.Process().children()
    yield lambda: os.getpid() != me.pid
    assert me.children() == before


def wait_until(condition):
    ends_s = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < ends_s
        time.sleep(0.005)


def processes(engine):
    return {pid for pid, _ in engine.checks()}


def test_states_are_judged_side_by_side_and_told_in_the_order_of_the_plan(tmp_path, in_lane):
    def wait_for_a_later_one(n):
        if n == 1:
            wait_until(lambda: 5 in [state for _, state in engine.checks()])

    engine = MadeUp(tmp_path)
    found = engine.search(wait_for_a_later_one)
    assert [(o.position, o.verdict) for o in outcomes(found)] == [
        (n, Verdict.INTACT) for n in range(24)
    ]
    assert len(engine.checks()) == trials(found)[0].required_tried == 24


@pytest.mark.parametrize(
    "budget", [Budget(), Budget(states=13), Budget(fail_fast=True), Budget(optional_s=0)]
)
@pytest.mark.parametrize("failing", [(), (10, 11, 17)])
def test_the_records_are_those_of_a_search_without_lanes(tmp_path, in_lane, budget, failing):
    def verdict_on(n):
        return Verdict.LOST if n in failing else None

    engine = MadeUp(tmp_path, required=20)
    with_lanes = engine.search(verdict_on, budget)
    assert len(processes(engine)) > 1
    engine.lane = None
    assert with_lanes == engine.search(verdict_on, budget)


def test_a_plan_longer_than_one_batch_is_finished(tmp_path):
    def on_two_cores():
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
        return [outcome.position for outcome in outcomes(MadeUp(tmp_path, 600).search())]

    assert call_forked(on_two_cores, 120) == list(range(600))


def test_a_few_states_or_one_core_need_no_fork(tmp_path):
    def on_one_core():
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
        MadeUp(tmp_path).search()
        return os.getpid()

    engine = MadeUp(tmp_path, states=6)
    engine.search()
    assert {os.getpid(), call_forked(on_one_core, 60)} == processes(engine)


@pytest.mark.parametrize("need", ["size_bytes", "room_bytes"])
def test_a_subject_that_fills_the_memory_or_the_disk_gets_one_lane(tmp_path, need):
    subject = SmallSubject()
    assert lanes_that_fit(subject, directory(tmp_path)) > 1
    setattr(subject, need, 2**60)
    assert lanes_that_fit(subject, directory(tmp_path)) == 1


def test_the_same_files_are_checked_once_in_all_lanes(tmp_path, in_lane):
    engine = MadeUp(tmp_path, digest=lambda n: n // 4)
    assert len(outcomes(engine.search())) == 24
    assert sorted(n // 4 for _, n in engine.checks()) == list(range(6))
    found = engine.search(lambda n: Verdict.LOST if n // 4 == 3 else None)
    assert [o.position for o in outcomes(found) if o.verdict.unsafe] == [12, 13, 14, 15]


def test_each_lane_enters_and_leaves_a_place_of_its_own(tmp_path, in_lane):
    @contextmanager
    def place(number):
        (tmp_path / f"entered-{number}").mkdir()
        yield
        (tmp_path / f"left-{number}").mkdir()

    engine = MadeUp(tmp_path)
    engine.lane = place
    engine.search()
    assert len(list(tmp_path.glob("entered-*"))) == len(list(tmp_path.glob("left-*"))) > 1


def test_states_are_judged_alone_if_no_lane_gets_a_place(tmp_path, in_lane):
    engine = MadeUp(tmp_path)
    engine.lane = lambda number: (tmp_path / "no" / "such").open()
    assert [o.verdict for o in outcomes(engine.search())] == [Verdict.INTACT] * 24
    assert processes(engine) == {os.getpid()}


def locking(path, in_lane):
    """Return a check that fails if a twin holds its lock. In a lane, it waits a while for one."""

    def verdict_on(n):
        with path.open("a") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                file.write(".")
                return Verdict.STUCK
            size, ends_s = path.stat().st_size, time.monotonic() + 0.3
            if in_lane():
                wait_until(lambda: path.stat().st_size > size or time.monotonic() > ends_s)
        return None

    return verdict_on


def test_a_subject_that_collides_with_its_twin_passes(tmp_path, in_lane):
    found = MadeUp(tmp_path).search(locking(tmp_path / "lock", in_lane))
    assert [o.verdict for o in outcomes(found)] == [Verdict.INTACT] * 24
    assert any("one at a time" in note.message for note in found if isinstance(note, Note))


def test_a_pass_that_a_twin_may_have_caused_is_checked_again(tmp_path, in_lane):
    def verdict_on(n):
        if in_lane():
            return Verdict.STUCK if n == 12 else None
        return Verdict.LOST if n == 3 else None

    found = MadeUp(tmp_path).search(verdict_on)
    assert [(o.position, o.verdict) for o in outcomes(found) if o.verdict.unsafe] == [
        (3, Verdict.LOST)
    ]
    (trial,) = trials(found)
    assert (trial.states_tried, trial.states_total, trial.required_tried) == (25, 25, 24)


@pytest.mark.parametrize(("period", "expected"), [(3, Verdict.LOST), (1000, Verdict.UNTESTED)])
def test_a_bug_that_shows_only_now_and_then_never_passes(tmp_path, in_lane, period, expected):
    def verdict_on(n):
        times = sum(state == n for _, state in engine.checks())
        return Verdict.LOST if n == 9 and times % period == 1 else None

    engine = MadeUp(tmp_path, digest=lambda n: n)
    found = engine.search(verdict_on)
    assert {o.verdict for o in outcomes(found)} == {Verdict.INTACT, expected}


@pytest.mark.parametrize("alone_too", [False, True])
def test_trouble_ends_the_search_unless_lanes_caused_it(tmp_path, in_lane, alone_too):
    def verdict_on(n):
        if n == 9 and (alone_too or in_lane()):
            raise NotToBlameError("It is full.", "Free it.", Reason.TARGET_FULL)

    found = MadeUp(tmp_path).search(verdict_on)
    assert trials(found)[0].states_tried == (9 if alone_too else 24)
    assert outcomes(found)[-1].reason is (Reason.TARGET_FULL if alone_too else None)


def test_a_lane_that_dies_is_no_pass(tmp_path, in_lane):
    def verdict_on(n):
        if n == 23:
            assert in_lane()
            os.kill(os.getpid(), signal.SIGKILL)

    found = MadeUp(tmp_path, required=10).search(verdict_on)
    assert summary(found)[-1] == ("outcome", None, Verdict.UNTESTED)
    assert "died of signal 9" in found[-1].detail


def test_a_lane_that_hangs_is_given_up(in_lane):
    def hang():
        states, judge = [PlannedState(signal.pause, True)], Judge(SmallSubject())
        with running_lanes(1, lambda n: nullcontext(), states, judge, silence_s=0.3) as lanes:
            while not lanes.has_idle:
                lanes.wait()
            lanes.begin(0)

    with pytest.raises(UntestableError, match="hung"):
        hang()


def test_the_deadline_interrupts_an_optional_state_in_a_lane_which_is_no_pass(tmp_path, in_lane):
    budget = Budget(interrupt_s=2)
    found = MadeUp(tmp_path, required=1).search(lambda n: signal.pause() if n else None, budget)
    assert "may have hung" in found[-1].detail


def test_closing_a_search_ends_its_lanes(tmp_path, in_lane):
    plan = MadeUp(tmp_path).plan(lambda n: signal.pause() if n > 1 else None)
    with closing(search(plan)) as findings:
        next(finding for finding in findings if getattr(finding, "position", None) == 1)
        assert psutil.Process().children()


def test_lanes_die_with_a_search_that_is_killed(tmp_path):
    def gone(pid):
        try:
            return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    engine = MadeUp(tmp_path)
    (tmp_path / "log").touch()
    with forked(lambda channel: engine.search(lambda n: signal.pause() if n else None)) as child:
        wait_until(lambda: len(processes(engine)) >= 3)
        os.kill(child.pid, signal.SIGKILL)
        wait_until(lambda: all(map(gone, processes(engine))))
