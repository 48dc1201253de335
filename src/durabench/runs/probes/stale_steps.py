"""Warns of a strategy that would lose its saves among the higher steps of an earlier run."""

import tempfile
from collections.abc import Iterator
from pathlib import Path

from durabench.records.errors import UntestableError
from durabench.records.schema import Leak, Note
from durabench.records.verdicts import Fault
from durabench.runs.candidates import StrategyCandidate
from durabench.runs.plan import SearchSettings
from durabench.subjects.named.stale import AmongStaleSteps
from durabench.subjects.scenario import Scenario
from durabench.subjects.strategy import StrategySubject
from durabench.system.processes.children import ChildError

_REMEDY = "Add --fault stale to search for this, and to have it count in the result."


def probe(
    candidate: StrategyCandidate, settings: SearchSettings
) -> Iterator[Scenario | Leak | Note]:
    """Make one trial of the fault ``stale`` with no crash, unless the whole search was asked for."""
    if not (candidate.strategy.users_own and settings.faults) or Fault.STALE in settings.faults:
        return
    strategy, storage = candidate.strategy, candidate.storage
    subject = AmongStaleSteps(
        StrategySubject(strategy, candidate.bank, None, candidate.timeout_s, storage.hosts)
    )
    try:
        with storage.fresh(subject.room_bytes) as directory:
            trouble = _first_trouble(subject, directory)
    except (ChildError, UntestableError, OSError):
        message = f"A trial of {strategy.name} among an earlier run's higher steps did not finish."
        yield Note(message=message, remedy=_REMEDY)
        return
    if trouble:
        message = f"{strategy.name} loses saves where an earlier run has left higher steps."
        yield Note(message=f"{message} {trouble}.", remedy=_REMEDY)


def _first_trouble(subject: AmongStaleSteps, directory: Path) -> str:
    subject.prepare(directory)
    with tempfile.TemporaryFile(buffering=0) as output:
        for new_run in subject.new_runs:
            subject.run_one(new_run, directory, output.fileno())
            output.seek(0)
            judgement = subject.judge_load(directory, output.read(), then_save=False)
            if judgement.verdict.unsafe:
                return f"After a job {new_run.name}: {judgement.detail}"
    return ""
