"""Carries out a plan: control runs, timed rounds, kills at full size, then every fault."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path

from durabench.records.result_writer import now, recordings_of, result_file
from durabench.records.schema import Run
from durabench.records.verdicts import Fault, Verdict, exit_status
from durabench.runs import recovery, timings
from durabench.runs.places import Place
from durabench.runs.plan import Plan
from durabench.runs.recovery import Entrant
from durabench.runs.session import Session, Unwatched, Watcher
from durabench.system.machine import describe_machine
from durabench.system.processes.teams import Team, local_team
from durabench.timing.order import interleaved

_Task = tuple[str, Callable[[], object]]


def header(plan: Plan) -> Run:
    libraries = {library for strategy in plan.strategies for library in strategy.libraries}
    return Run(
        command=plan.command,
        started_at=now(),
        label=plan.label,
        workload=plan.workload,
        seed=plan.seed,
        rounds=plan.rounds,
        bank=plan.bank.facts(),
        strategies=[strategy.facts() for strategy in plan.strategies],
        machine=describe_machine(sorted(libraries)),
    )


@contextmanager
def started(plan: Plan, path: Path, watcher: Watcher | None = None) -> Iterator[Session]:
    """A session whose records go to a new result file."""
    with result_file(path, header(plan)) as writer:
        session = Session(plan, writer.append, recordings_of(path), watcher or Unwatched())
        for place in plan.all_places:
            session.record(place.target)
        for note in plan.notes:
            session.record(note)
        yield session


def follow(plan: Plan, team: Team) -> None:
    """The part of every rank but 0: it shares in the timing, and records nothing."""
    _time(Session(replace(plan, rank=team.rank), lambda record: record, team=team), [])


def execute(session: Session) -> None:
    """Rank 0's part. It makes the faults alone, with a process on this host for each rank."""
    plan = session.plan
    entrants = _controls(session)
    able = [entrant for entrant in entrants if not entrant.barred]
    if plan.rounds and plan.ranks > session.team.size:
        with local_team(plan.ranks, partial(follow, plan)) as team:
            _time(replace(session, team=team), entrants)
    else:
        _time(session, entrants)
    if plan.kills and Fault.KILL in plan.faults:
        kills = [(str(e), partial(recovery.kill_at_full_size, session, e)) for e in able]
        _stage(session, "Kills at full size", kills)
    for fault in plan.faults:
        chosen = _to_cut(plan, entrants) if fault is Fault.POWER_CUT else entrants
        tasks = [(str(e), partial(recovery.crash, session, e, fault)) for e in chosen]
        _stage(session, f"Fault: {fault}", tasks)


def status_of(session: Session) -> int:
    """For ``run`` an unsafe strategy is a finding, but an ``--fs`` that went untested is not."""
    status = exit_status(verdict for seen in session.verdicts.values() for verdict in seen)
    if session.plan.command == "crash" or status != 1:
        return status
    images = (place.target.name for place in session.plan.all_places if place.filesystem)
    return 3 if any(session.verdicts.get(name) == {Verdict.UNTESTED} for name in images) else 0


def _stage(session: Session, title: str, tasks: Sequence[_Task]) -> None:
    if tasks:
        session.watcher.stage(title, len(tasks))
    for name, task in tasks:
        session.watcher.task(name)
        task()


def _controls(session: Session) -> list[Entrant]:
    plan = session.plan
    entrants = []
    session.watcher.stage("Control runs", len(plan.places) * len(plan.strategies))
    for place in plan.places:
        for strategy in plan.strategies:
            session.watcher.task(str(Entrant(place, strategy)))
            entrants.append(recovery.control(session, place, strategy))
    return entrants


def baselines(place: Place) -> list[str]:
    return ["buffered"] if "direct" in place.refused else ["buffered", "direct"]


def _time(session: Session, entrants: list[Entrant]) -> None:
    """``entrants`` are rank 0's, which tells the others who passed the control run."""
    plan = session.plan
    passed = session.team.gather([not entrant.barred for entrant in entrants])[0]
    cells = itertools.product(plan.places, plan.strategies)
    able = [Entrant(*cell) for cell in itertools.compress(cells, passed)]
    _stage(session, "Timing", _rounds(session, able))
    sustained = [e for e in able if e.strategy.name in plan.sustained]
    tasks = [
        (str(e), partial(timings.time_sustained, session, e.place, e.strategy)) for e in sustained
    ]
    _stage(session, "Sustained saves", tasks)


def _rounds(session: Session, entrants: list[Entrant]) -> list[_Task]:
    plan = session.plan
    cells: list[tuple[str, Callable[[int], None]]] = [
        (str(e), partial(timings.time_save, session, e.place, e.strategy)) for e in entrants
    ]
    cells += [
        (f"raw {mode} on {place.target.name}", partial(timings.time_baseline, session, place, mode))
        for place in plan.places
        for mode in baselines(place)
    ]
    order = interleaved(cells, plan.rounds, plan.seed)
    return [(f"round {number}: {name}", partial(time, number)) for number, (name, time) in order]


def _to_cut(plan: Plan, entrants: list[Entrant]) -> list[Entrant]:
    """An image that had no control run of its own goes by that of the directory that holds it."""
    return [
        replace(entrant, place=place)
        for place in plan.cut_places
        for entrant in entrants
        if entrant.place == place
        or (
            place not in plan.places
            and entrant.place.directory == place.directory
            and entrant.place.filesystem is None
        )
    ]
