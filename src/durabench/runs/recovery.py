"""Puts one strategy, in one place, through the control run and the faults."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from durabench.banks.shapes import bank_spec
from durabench.engines.live.control import CONTROL_STEPS, control_run, unsupported
from durabench.engines.live.kills import sampled_kills
from durabench.records.errors import UntestableError
from durabench.records.schema import Note, Outcome
from durabench.records.sizes import MIB
from durabench.records.verdicts import EngineName, Fault, Verdict
from durabench.runs.engines import Way, ways
from durabench.runs.needs import room_bytes
from durabench.runs.places import Place
from durabench.runs.session import Session
from durabench.strategies.contract import StrategySpec
from durabench.subjects.first_save import FirstSave
from durabench.subjects.judge import without_path
from durabench.subjects.strategy import StrategySubject
from durabench.subjects.subject import Budget, Judgement, Search
from durabench.system.processes.children import ChildError
from durabench.system.processes.heap import prepare_to_fork_often
from durabench.system.scratch.folders import scratch_folder

_CONTROL_BYTES = 4 * MIB
_FIRST_SAVE_STATES = 8


@dataclass(frozen=True)
class Entrant:
    """A strategy in a place, after its control run."""

    place: Place
    strategy: StrategySpec
    #: The saves that it takes to see it rotate, and do all else that it did in the control run.
    steps: int = 0
    #: Why nothing more can be learnt of it, if so.
    barred: Judgement | None = None

    def __str__(self) -> str:
        return f"{self.strategy.name} ({self.strategy.format}) on {self.place.target.name}"


def control(session: Session, place: Place, strategy: StrategySpec) -> Entrant:
    plan = session.plan
    bank = plan.crash_bank
    if bank.size_bytes > _CONTROL_BYTES:
        bank = bank_spec(bank.shape, _CONTROL_BYTES, bank.seed)
    subject = StrategySubject(strategy, bank, CONTROL_STEPS, plan.timeout_s, place.hosts)
    if calls := sorted(strategy.needs & place.refused.keys()):
        barred = unsupported(calls[0], place.refused[calls[0]])
        session.record(
            _search(session, place, subject, Path()).outcome(Fault.NONE, EngineName.LIVE, barred)
        )
        return Entrant(place, strategy, 0, barred)
    with place.fresh(2 * CONTROL_STEPS * bank.size_bytes) as scratch:
        result = control_run(_search(session, place, subject, scratch), place.refused)
    session.record(result.outcome)
    if result.trial:
        session.record(result.trial)
    if result.outcome.verdict is Verdict.UNSUPPORTED:
        return Entrant(
            place, strategy, 0, Judgement(Verdict.UNSUPPORTED, detail=result.outcome.detail)
        )
    if result.outcome.verdict is Verdict.LOST or not result.keeps:
        detail = "It fails with no fault at all. Mend what the control run shows, and try again."
        return Entrant(place, strategy, 0, Judgement(Verdict.UNTESTED, detail=detail))
    keeps = max(strategy.keeps, result.keeps)
    return Entrant(place, strategy, max(keeps + 1, result.last_novel_step))


def kill_at_full_size(session: Session, entrant: Entrant) -> None:
    plan = session.plan
    subject = StrategySubject(entrant.strategy, plan.bank, 1, plan.timeout_s, entrant.place.hosts)
    way = Way(EngineName.LIVE, lambda search: sampled_kills(search, plan.kills, step=1))
    _follow(session, entrant, subject, Fault.KILL, way, Budget())


def crash(session: Session, entrant: Entrant, fault: Fault) -> None:
    plan = session.plan
    prepare_to_fork_often()
    place, unproved, bank = entrant.place, entrant.strategy.users_own, plan.crash_bank
    terms = (plan.timeout_s, place.hosts)
    found = ways(fault, plan.engine, place, bank.size_bytes, session.record, unproved)
    seen: set[Verdict] = set()
    for way in found:
        staggered = unproved and way.engine is not EngineName.LIVE
        subject = StrategySubject(
            entrant.strategy, bank, entrant.steps, *terms, staggered=staggered
        )
        seen |= _follow(session, entrant, subject, fault, way, plan.budget)
        # The further power cuts are there to doubt a pass.
        if fault is Fault.POWER_CUT and seen != {Verdict.INTACT}:
            return
    if unproved and fault is Fault.POWER_CUT:
        first = FirstSave(entrant.strategy, bank, 1, *terms)
        budget = Budget(min(plan.budget.states or _FIRST_SAVE_STATES, _FIRST_SAVE_STATES))
        _follow(session, entrant, first, fault, replace(found[-1], extra=True), budget)


def _search(
    session: Session,
    place: Place,
    subject: StrategySubject,
    scratch: Path,
    budget: Budget | None = None,
) -> Search:
    return Search(
        subject,
        place.cell(subject.strategy, subject.bank.size_bytes),
        scratch,
        seed=session.plan.seed,
        budget=budget or Budget(),
        recordings=session.recordings,
        name=session.next_search_name(),
        progress=session.watcher.states,
    )


@contextmanager
def _scratch(place: Place, subject: StrategySubject, fault: Fault) -> Iterator[Path]:
    if fault is Fault.POWER_CUT:
        # The engine makes its own filesystem.
        with scratch_folder(place.directory) as scratch:
            yield scratch
        return
    checkpoints = max(subject.steps // subject.strategy.keeps, 1) * (
        3 if fault is Fault.IO_ERROR else 1
    )
    with place.fresh(
        checkpoints * room_bytes(subject.strategy, subject.bank.size_bytes)
    ) as scratch:
        yield scratch


def _follow(
    session: Session,
    entrant: Entrant,
    subject: StrategySubject,
    fault: Fault,
    way: Way,
    budget: Budget,
) -> set[Verdict]:
    """Records all that one search finds. It always leaves an outcome, unless the way is an extra."""
    verdicts: set[Verdict] = set()
    cell = entrant.place.cell(subject.strategy, subject.bank.size_bytes)

    def record(outcome: Outcome) -> None:
        if not way.extra or outcome.verdict.tested:
            session.record(outcome)
            verdicts.add(outcome.verdict)
        elif not entrant.barred:
            message = f"{entrant} got no {fault} from the {way.engine} engine: {outcome.detail}"
            session.record(Note(message=message))

    ending = entrant.barred
    if not ending:
        ending = Judgement(Verdict.UNTESTED, detail="No state was judged. Raise --budget.")
        with _scratch(entrant.place, subject, fault) as scratch:
            try:
                search = _search(session, entrant.place, subject, scratch, budget)
                with closing(way.findings(search)) as findings:
                    for finding in findings:
                        if isinstance(finding, Outcome):
                            ending = None
                            record(finding)
                        else:
                            session.record(finding)
            except UntestableError as error:
                ending = Judgement(Verdict.UNTESTED, detail=without_path(str(error), scratch))
            except ChildError as error:
                detail = without_path(f"with no fault, the first save {error}", scratch)
                ending = Judgement(Verdict.LOST, detail=detail)
    if ending:
        record(Outcome(**cell.model_dump(), fault=fault, engine=way.engine, **vars(ending)))
    return verdicts
