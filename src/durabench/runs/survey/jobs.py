"""The jobs of the survey. Each is one writer, which resumes from step 0 and saves with no fault."""

import math
from dataclasses import dataclass, replace

from durabench.banks.shapes import bank_spec
from durabench.banks.spec import BankSpec
from durabench.records.sizes import KIB, MIB, format_size
from durabench.runs.candidates import StrategyCandidate
from durabench.strategies.contract import StrategySpec
from durabench.subjects.script import Save, Script
from durabench.subjects.strategy import room_bytes

#: The control run goes past step 10, where names stop sorting as their numbers do.
CONTROL_STEPS = 12
_CONTROL_BYTES = 4 * MIB
_LONG_STEPS, _SMALL_BYTES = 100, 32 * KIB
#: It is over 64 MiB, so that it passes a threshold of that size however the threshold is compared.
LARGE_BYTES = 65 * MIB
#: So many steps are each saved twice. That passes a milestone at any usual interval.
_REPEATED_STEPS = 32
#: The long run at the searches' own size ends early at any of these limits.
_MOST_CALLS, _MOST_WRITTEN_BYTES, _MOST_HELD_BYTES = 5000, 400 * MIB, 2 * LARGE_BYTES
#: After this many saves, a saver that rotates among a few files has reused the one that was loaded.
_MOST_SLOTS = 3


@dataclass(frozen=True)
class Job:
    """The saves of one writer, and how closely they are watched."""

    #: The words that its records carry, as ``Trial.scenario`` explains.
    name: str
    bank: BankSpec
    script: Script
    #: ``SurveyEngine`` explains these four.
    checked: int = 0
    most_calls: float = math.inf
    most_bytes: float = math.inf
    sees_writes: bool = True
    #: Whatever keeps growing in this job is reported as a leak.
    finds_leaks: bool = False
    #: Its first saves are those of the ordinary trial, which are crashed in any case.
    ordinary: bool = False
    #: A smaller bank may take the same path, and is quicker to crash.
    shrinkable: bool = False
    #: The index of a save that is crashed even if it makes the usual calls.
    always_crashed: int | None = None


def control_bank(bank: BankSpec) -> BankSpec:
    """Return a bank that is small enough for many saves in a row."""
    return resized(bank, min(bank.size_bytes, _CONTROL_BYTES))


def resized(bank: BankSpec, size_bytes: int) -> BankSpec:
    return bank if bank.size_bytes == size_bytes else bank_spec(bank.shape, size_bytes, bank.seed)


def needs_long_survey(strategy: StrategySpec) -> bool:
    """A snippet is durabench's own code, which its tests hold to the long survey."""
    return strategy.snippet is None


def control_job(candidate: StrategyCandidate) -> Job:
    bank = control_bank(candidate.bank)
    script = Script.of_steps(CONTROL_STEPS)
    if not needs_long_survey(candidate.strategy):
        return Job("", bank, script, ordinary=True)
    # The small saves go past step 10 in any case, so a saver that makes very many calls need not.
    return Job("", bank, script, most_calls=_MOST_CALLS, ordinary=bank is candidate.bank)


def survey_jobs(candidate: StrategyCandidate) -> list[Job]:
    """Return the jobs that follow the control run, those that are the quickest to crash first."""
    if needs_long_survey(candidate.strategy):
        return _long_jobs(candidate)
    keeps = candidate.strategy.keeps
    steps = [*range(1, keeps + 1), *range(keeps, 2 * keeps + 1)]
    return [
        Job(
            "in a job that saves a step twice",
            control_bank(candidate.bank),
            _of(steps, loaded=True),
        )
    ]


def _long_jobs(candidate: StrategyCandidate) -> list[Job]:
    bank, keeps = candidate.bank, candidate.strategy.keeps
    small, medium = resized(bank, min(bank.size_bytes, _SMALL_BYTES)), control_bank(bank)
    twice = [step for step in range(1, _REPEATED_STEPS + 1) for _ in range(2)]
    slots = min(keeps, _MOST_SLOTS)
    jobs = [
        Job(
            f"in {_LONG_STEPS} small saves with frozen tensors",
            small.partly_frozen(),
            _of(list(range(1, _LONG_STEPS + 1))),
            checked=_LONG_STEPS,
            finds_leaks=True,
        ),
        Job(
            "in a job that saves each step twice",
            small,
            _of(twice),
            checked=2 * (slots + 1),
            # The usual calls can overwrite the only copy of a step, if its place goes by its number.
            always_crashed=1,
        ),
        Job("in a job that saves what it loaded", medium, _of([0, 1], loaded=True), checked=1),
        # That save may take the mapped file's name away, which hides what later steps would do to it.
        Job(
            "in a job that trains on what it loaded",
            medium,
            _of(list(range(1, slots + 2)), loaded=True),
            checked=1,
        ),
    ]
    if medium is not bank:
        size = format_size(bank.size_bytes)
        jobs.append(Job(f"at {size}", bank, Script.of_steps(candidate.saves), ordinary=True))
    steps = min(_LONG_STEPS, _MOST_WRITTEN_BYTES // bank.size_bytes)
    if small is not bank:
        jobs.append(
            Job(
                f"in saves of {format_size(bank.size_bytes)} with frozen tensors",
                bank.partly_frozen(),
                _of(list(range(1, max(steps, candidate.saves) + 1))),
                most_calls=_MOST_CALLS,
                most_bytes=max(_MOST_HELD_BYTES, room_bytes(candidate.strategy, bank.size_bytes)),
            )
        )
    if bank.size_bytes < LARGE_BYTES:
        name = f"in a save of {format_size(LARGE_BYTES)}"
        jobs.append(Job(name, resized(bank, LARGE_BYTES), _of([1]), shrinkable=True))
    return jobs


def _of(steps: list[int], loaded: bool = False) -> Script:
    """Return the script that saves these steps. A saver may refuse a step that it has already."""
    saves = (
        Save(step, refusable=step == before)
        for before, step in zip([0, *steps], steps, strict=False)
    )
    return Script(tuple(saves), paced=True, loaded=loaded)


def disk_bytes(strategy: StrategySpec) -> int:
    """Return the room for the survey's large job: step 0, its save, and the save of its check."""
    if not needs_long_survey(strategy):
        return 0
    return room_bytes(replace(strategy, keeps=2, in_place=False), LARGE_BYTES)


def memory_bytes(strategy: StrategySpec) -> int:
    """Return the memory for the survey's large job."""
    return (1 + strategy.copies) * LARGE_BYTES if needs_long_survey(strategy) else 0
