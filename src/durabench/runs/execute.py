"""Carries out a plan: control runs and surveys, timed rounds, every fault, and kills at full size."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from durabench.records.result_writer import recordings_of, result_file
from durabench.runs import estimate, forecast
from durabench.runs.adaptive import AdaptiveRun
from durabench.runs.candidates import Candidate, StrategyCandidate
from durabench.runs.ledger import Ledger
from durabench.runs.plan import Plan, TimingSettings
from durabench.runs.run_faults import FaultRunner
from durabench.runs.turns import Turn, TurnTaker, baseline_turns
from durabench.runs.watcher import Watcher
from durabench.system.processes.teams import Team
from durabench.timing.order import interleaved


def execute(
    plan: Plan, path: Path, watcher: Watcher | None = None, team: Team | None = None
) -> None:
    """Do rank 0's part, and write the result file. It makes the faults alone, all on this host."""
    watcher, timing = watcher or Watcher(), plan.timing
    with result_file(path, plan.header()) as writer, ExitStack() as stack:
        ledger = Ledger(writer, watcher)
        for record in plan.opening_records():
            ledger.store(record)
        runner = FaultRunner(plan.searches, ledger.store, recordings_of(path), watcher)
        taker = stack.enter_context(TurnTaker(plan, team or Team(), ledger.store, watcher))
        strategies = [
            runner.control(candidate)
            for candidate in watcher.each("Control runs", plan.strategy_candidates)
        ]
        if timing and timing.adaptive:
            AdaptiveRun(plan, strategies, ledger, taker, runner, watcher).carry_out()
            _sustain(strategies, timing, taker)
            taker.dismiss()
            return
        candidates: Sequence[Candidate] = strategies or plan.candidates
        searches_s = estimate.all_searches_s(candidates, plan.searches)
        if searches_s and any(candidate.pace for candidate in candidates):
            source = "the control run" if strategies else "the rehearsal"
            ledger.estimate(forecast.fixed_timing_s(plan) + searches_s, source)
        if timing:
            saves = [Turn(index) for index, c in enumerate(strategies) if not c.skip_reason]
            order = interleaved([*saves, *baseline_turns(plan)], timing.rounds, plan.searches.seed)
            taker.take("Timing", [replace(turn, round=number) for number, turn in order])
            _sustain(strategies, timing, taker)
            taker.dismiss()
        runner.crash_all(candidates)
        if timing:
            runner.kill_all_at_full_size(strategies, timing)


def _sustain(strategies: list[StrategyCandidate], timing: TimingSettings, taker: TurnTaker) -> None:
    turns = [
        Turn(index, sustained=True)
        for index, candidate in enumerate(strategies)
        if candidate.strategy.name in timing.sustained and not candidate.skip_reason
    ]
    taker.take("Sustained saves", turns)
