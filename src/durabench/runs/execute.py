"""Carries out a plan: control runs and surveys, timed rounds, kills at full size, and then every fault."""

import itertools
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from pathlib import Path

from durabench.records.result_writer import recordings_of, result_file
from durabench.records.schema import Record
from durabench.runs import estimate, run_timings
from durabench.runs.candidates import Candidate, StrategyCandidate
from durabench.runs.plan import Plan
from durabench.runs.run_faults import FaultRunner
from durabench.runs.watcher import Watcher
from durabench.system.processes.teams import Team, local_team
from durabench.timing.order import interleaved

_Store = Callable[[Record], object]
_TimingTask = tuple[str, Callable[[], Iterable[Record]]]


def execute(
    plan: Plan, path: Path, watcher: Watcher | None = None, team: Team | None = None
) -> None:
    """Do rank 0's part, and write the result file. It makes the faults alone, all on this host."""
    watcher, team = watcher or Watcher(), team or Team()
    with result_file(path, plan.header()) as writer:
        for record in plan.opening_records():
            writer.append(record)
        runner = FaultRunner(plan.searches, writer.append, recordings_of(path), watcher)
        strategies = [
            runner.control(candidate)
            for candidate in watcher.each("Control runs", plan.strategy_candidates)
        ]
        candidates: Sequence[Candidate] = strategies or plan.candidates
        estimates_s = [
            estimate.searches_s(candidate, fault, plan.searches)
            for fault in plan.searches.faults
            for candidate in candidates
        ]
        if any(estimates_s) and any(candidate.pace for candidate in candidates):
            source = "the control run" if strategies else "the rehearsal"
            watcher.estimated(estimate.timing_s(plan) + sum(estimates_s), source)
        _time_with_all_ranks(plan, strategies, team, writer.append, watcher)
        if plan.timing and plan.timing.kills:
            for candidate in watcher.each("Kills at full size", strategies):
                runner.kill_at_full_size(candidate, plan.timing)
        for fault in plan.searches.faults:
            for crashed in watcher.each(f"Fault: {fault}", [] if runner.stopped else candidates):
                runner.crash(crashed, fault, left_s=sum(estimates_s))
                del estimates_s[0]


def run_follower_rank(plan: Plan, team: Team) -> None:
    """Do the part of any rank but 0, which is to share in the timing and to record nothing."""
    _time(plan, [], team, lambda record: None, Watcher())


def _time_with_all_ranks(
    plan: Plan, controlled: list[StrategyCandidate], team: Team, store: _Store, watcher: Watcher
) -> None:
    if plan.timing and plan.ranks.total > team.size:
        with local_team(plan.ranks.total, partial(run_follower_rank, plan)) as local:
            _time(plan, controlled, local, store, watcher)
    else:
        _time(plan, controlled, team, store, watcher)


def _time(
    plan: Plan, controlled: list[StrategyCandidate], team: Team, store: _Store, watcher: Watcher
) -> None:
    """``controlled`` are rank 0's candidates after their control runs. It tells the others who passed."""
    if not (settings := plan.timing):
        return
    passed = team.gather([not candidate.skip_reason for candidate in controlled])[0]
    able = list(itertools.compress(plan.strategy_candidates, passed))
    cells: list[tuple[str, Callable[[int], Iterable[Record]]]] = [
        (str(candidate), partial(run_timings.time_save, settings, team, candidate))
        for candidate in able
    ]
    for storage in dict.fromkeys(candidate.storage for candidate in plan.strategy_candidates):
        for io_mode in [] if storage.unavailable else run_timings.baseline_modes(storage):
            baseline = partial(run_timings.time_baseline, settings, team, storage, io_mode)
            cells.append((f"raw {io_mode} on {storage.target.name}", baseline))
    order = interleaved(cells, settings.rounds, plan.searches.seed)
    rounds = [(f"round {number}: {name}", partial(time, number)) for number, (name, time) in order]
    sustained = [
        (str(candidate), partial(run_timings.time_sustained, settings, team, candidate, watcher))
        for candidate in able
        if candidate.strategy.name in settings.sustained
    ]
    stages: dict[str, Sequence[_TimingTask]] = {"Timing": rounds, "Sustained saves": sustained}
    for title, tasks in stages.items():
        for _, task in watcher.each(title, tasks, name=lambda task: task[0]):
            for record in task():
                store(record)
