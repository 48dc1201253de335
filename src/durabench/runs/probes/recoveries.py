"""Finds the ways in which a strategy starts, and recovers from a crash.

It yields the very first save, each recovery that is unlike an ordinary save, and what piles up with each
crash. docs/internals/recovery.md explains all three.
"""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from durabench.banks.shapes import SHAPES, bank_spec
from durabench.banks.spec import BankSpec
from durabench.engines.live.attempt import Attempt, attempt
from durabench.engines.live.engine import LiveEngine
from durabench.records.errors import UntestableError
from durabench.records.schema import Leak, Note
from durabench.records.sizes import KIB, MIB
from durabench.records.verdicts import DEFAULT_FAULTS, EngineName, Fault, Verdict
from durabench.runs.candidates import StrategyCandidate
from durabench.runs.plan import SearchSettings
from durabench.runs.probes.crash_leaks import RepeatedCrashes
from durabench.runs.probes.recovery_survey import Recovery, RecoverySurvey
from durabench.subjects.first_save import FirstSave
from durabench.subjects.judgement import Judgement, without_path
from durabench.subjects.scenario import Scenario
from durabench.subjects.script import Script
from durabench.subjects.strategy import StrategySubject
from durabench.system.processes.children import ChildError

_FIRST_SAVE, _RECOVERY = "in the first save", "in the recovery from a crash"
#: Starting states are held in memory, so their bank is no larger than this.
_LARGEST_BYTES = 4 * MIB
#: A strategy that makes more calls than this in one save, as a database does, gets the smaller bank.
_MANY_CALLS, _SMALLER_BYTES = 500, 128 * KIB
#: The rounds of repeated crashes can leave about so many times the room of an ordinary run.
_ROOMS = 8
_TROUBLES = (UntestableError, ChildError, OSError)


def probe(
    candidate: StrategyCandidate, settings: SearchSettings
) -> Iterator[Scenario | Leak | Note]:
    strategy = candidate.strategy
    # A recipe starts and loads without writing, and our own tests crash its first save and recoveries.
    is_recipe = strategy.stateless and strategy.snippet is not None
    if not is_recipe and any(fault.local_like in DEFAULT_FAULTS for fault in settings.faults):
        yield from scenarios_and_leaks(candidate, settings)


def scenarios_and_leaks(
    candidate: StrategyCandidate, settings: SearchSettings
) -> Iterator[Scenario | Leak | Note]:
    """Probe any strategy, even a recipe."""
    storage, strategy = candidate.storage, candidate.strategy
    small = _at_most(candidate.bank, _LARGEST_BYTES)
    subject = _ordinary(candidate, small)
    waiting = [_FIRST_SAVE, _RECOVERY]
    try:
        with storage.fresh(_ROOMS * subject.room_bytes) as scratch:
            bank = candidate.bank
            if _calls_in_a_save(candidate, small, scratch) > _MANY_CALLS:
                bank = _at_most(small, _SMALLER_BYTES)
                subject = _ordinary(candidate, bank)
            first_save = FirstSave(strategy, bank, candidate.timeout_s, storage.hosts)
            (scratch / "empty").mkdir()
            first_save.learn_empty_load(scratch / "empty")
            yield Scenario(waiting.pop(0), first_save)

            if obstacle := LiveEngine().obstacle(storage, subject.size_bytes):
                raise obstacle
            survey = RecoverySurvey(subject, scratch, _models_power_cuts(candidate, settings))
            scenarios = [_scenario(survey, recovery) for recovery in survey.novel()]
            waiting.clear()
            yield from scenarios
            if Fault.KILL in settings.faults:
                yield from _leaks(candidate, subject, survey, scratch)
    except _TROUBLES as error:
        for name in waiting:
            detail = f"No fault could be planned {name}. {_explained(error, storage.directory)}"
            yield Scenario(name, subject, skip_reason=Judgement(Verdict.UNTESTED, detail=detail))


def _ordinary(candidate: StrategyCandidate, bank: BankSpec) -> StrategySubject:
    """Return a job that saves often enough to delete a checkpoint of its own, and then once more."""
    strategy, hosts = candidate.strategy, candidate.storage.hosts
    script = replace(Script.of_steps(strategy.keeps + 2), paced=True)
    return StrategySubject(strategy, bank, None, candidate.timeout_s, hosts, script=script)


def _at_most(bank: BankSpec, size_bytes: int) -> BankSpec:
    if bank.size_bytes <= size_bytes or bank.shape not in SHAPES:
        return bank
    return bank_spec(bank.shape, size_bytes, bank.seed)


def _calls_in_a_save(candidate: StrategyCandidate, bank: BankSpec, scratch: Path) -> int:
    hosts = candidate.storage.hosts
    one_save = StrategySubject(candidate.strategy, bank, 1, candidate.timeout_s, hosts)
    run = attempt(one_save, scratch, Attempt.run_to_end, must_pause=False, explained=False)
    return len(run.passed)


def _models_power_cuts(candidate: StrategyCandidate, settings: SearchSettings) -> bool:
    """A user who names a filesystem or the block engine is told only of what really happens there."""
    if Fault.POWER_CUT not in settings.faults:
        return False
    if settings.engine:
        return settings.engine.name is EngineName.MODEL
    return not any(storage.power_cut_engine for storage in candidate.cut_on)


def _scenario(survey: RecoverySurvey, recovery: Recovery) -> Scenario:
    state = recovery.state
    faults: tuple[Fault, ...] = (Fault.KILL, Fault.POWER_CUT)
    if recovery.loaded_step is None or state.fault is Fault.POWER_CUT:
        # A failure here takes that first fault, so it must not count against a milder one.
        faults = (state.fault,)
    elif recovery.repairs:
        faults = DEFAULT_FAULTS
    return Scenario(f"in the recovery from {state.words}", survey.subject_of(recovery), faults)


def _leaks(
    candidate: StrategyCandidate, subject: StrategySubject, survey: RecoverySurvey, scratch: Path
) -> Iterator[Leak | Note]:
    """Yield at most one leak of files, and one of bytes."""
    cell = replace(candidate, bank=subject.bank).cell(candidate.storage)
    crashes = RepeatedCrashes(subject, survey.run.clean[0], scratch, cell)
    leaks: dict[str, Leak] = {}
    try:
        for point, committed in survey.untidy_points():
            leaks = {leak.what: leak for leak in crashes.leaks(point, committed)} | leaks
            if "bytes" in leaks:
                break
    except _TROUBLES as error:
        yield Note(
            message=f"{candidate} was not checked for files that pile up with each crash.",
            remedy=_explained(error, candidate.storage.directory),
        )
    yield from leaks.values()


def _explained(error: Exception, directory: Path) -> str:
    if isinstance(error, ChildError):
        return without_path(f"The writer {error}. Make it run to its end first.", directory)
    if isinstance(error, OSError):
        return f"The storage refused what the test itself had to do ({error.strerror})."
    return str(error)
