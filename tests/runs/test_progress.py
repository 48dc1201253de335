"""What a run tells the user while it works: its progress, and its estimate of the time left."""

import time
from dataclasses import replace

import pytest
import torch

from durabench.engines.search import StatesTried
from durabench.records.schema import Event
from durabench.records.verdicts import Fault
from durabench.runs import estimate
from durabench.runs.execute import execute
from durabench.runs.planning import plan_crash
from durabench.runs.progress_log import ProgressLog
from durabench.runs.request import Request
from durabench.snippets.snippet import Snippet
from durabench.strategies.user import class_spec
from durabench.system.processes.children import call_forked, uninterrupted
from durabench.system.processes.waits import OutOfTime, deadline, on_each_tick, tick


class SlowToLoad:
    def __init__(self, directory):
        self.path = directory / "model"

    def save(self, state, step):
        torch.save(state, staged := self.path.with_suffix(".tmp"))
        staged.replace(self.path)

    def load(self):
        time.sleep(0.3)
        return torch.load(self.path) if self.path.exists() else None


class Listening(ProgressLog):
    def __init__(self):
        self.lines, self.estimates_s = [], []
        super().__init__(self.lines.append, quiet_s=0)

    def estimated(self, left_s, source):
        super().estimated(left_s, source)
        self.estimates_s.append(left_s)


def slow_plan(tmp_path):
    request = Request(size="16KiB", faults=["kill"], engine="live", max_states=2)
    # With a snippet it gets the short survey, which spares a hundred slow loads.
    slow = replace(class_spec("slow", SlowToLoad), snippet=Snippet("durable"))
    return plan_crash(request, [slow], scratch=tmp_path)


@pytest.mark.long
def test_a_log_shows_the_control_run_the_revised_estimate_and_each_search(tmp_path):
    plan, log = slow_plan(tmp_path), Listening()
    execute(plan, tmp_path / "r.jsonl", log)
    # Each of the two states is loaded twice, which the assumed pace knows nothing of.
    assumed_s = estimate.searches_s(plan.candidates[0], Fault.KILL, plan.searches)
    assert assumed_s < 2 * 2 * 0.3 < log.estimates_s[0]
    revised = next(n for n, line in enumerate(log.lines) if "from the control run" in line)
    assert any(line.endswith("s so far") for line in log.lines[:revised])
    for count in range(3):
        assert any(f"live engine: {count} of 2 states" in line for line in log.lines[revised:])
    assert any(line.endswith(" left") for line in log.lines[revised:])


def test_a_trials_pace_has_fewer_saves_than_the_control_run_and_the_same_start(tmp_path):
    (candidate,) = slow_plan(tmp_path).candidates
    events = [Event(position=100 * n, kind="call", label="", action="flush") for n in range(1, 13)]
    times = StatesTried(1, 1, making_s=20 + 12 * 0.5, judging_s=20)
    control, trial = replace(candidate, steps=12), replace(candidate, steps=3)
    pace = estimate.measured_pace(control, times, events, trial)
    assert (pace.writing_s, pace.judging_s) == (20 + 3 * 0.5, 20)
    assert (pace.other_calls, pace.writes) == (3, 297)


def test_a_deadline_strikes_once_and_never_in_a_clean_up_or_a_child():
    with deadline(0):
        with uninterrupted():
            assert call_forked(lambda: tick() or "finished", 60) == "finished"
        with pytest.raises(OutOfTime):
            tick()
        tick()


def test_a_child_does_not_draw_its_parents_progress():
    ticks = []
    with on_each_tick(lambda: ticks.append(None)):
        assert call_forked(lambda: tick() or len(ticks), 60) == 0
    assert ticks
