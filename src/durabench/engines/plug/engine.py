"""The plug engine."""

from collections.abc import Generator, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from durabench.engines.costs import Cost, Pace
from durabench.engines.engine import Examine, PlannedState, Rebuilt, Recording, T
from durabench.engines.plug.log import Log
from durabench.engines.plug.outage import why_no_outage
from durabench.records.errors import BadInputError, UntestableError
from durabench.records.schema import Outcome
from durabench.records.verdicts import EngineName, Fault, Reason
from durabench.storage.storage import Storage
from durabench.subjects.judge import CrashState
from durabench.subjects.subject import Subject
from durabench.system.linux.cache import evict_tree


@dataclass
class PlugEngine:
    """Hands out the one crash state that a person made, by cutting the power under ``plug write``."""

    log: Log
    folder: Path

    name = EngineName.PLUG
    faults: tuple[Fault, ...] = (Fault.NONE, Fault.POWER_CUT)
    summary = "by hand: durabench plug write DIR, then cut the power, to test the drive"

    def obstacle(self, storage: Storage, size_bytes: int) -> UntestableError | None:
        return None

    def cost(self, fault: Fault, pace: Pace) -> Cost:
        return Cost(recording_s=0, required_states=1, optional_states=0, state_s=pace.judging_s)

    def record(
        self, subject: Subject, fault: Fault, storage: Storage, seed: int, examine: Examine[T]
    ) -> Generator[T, None, None]:
        state = PlannedState(lambda: self._opened(fault, storage), required=True)
        yield from examine(iter([Recording.of([state], [])]))

    def rebuild(
        self, outcome: Outcome, recordings: Path, scratch: Path
    ) -> AbstractContextManager[Rebuilt]:
        raise BadInputError("A real power cut has no recording. Its folder holds what it left.")

    @contextmanager
    def _opened(self, fault: Fault, storage: Storage) -> Iterator[CrashState]:
        log, folder = self.log, self.folder
        output = b"begin %d\nack %d\n" % (log.begun_step, log.acked_step or 0)
        state = CrashState(folder, output, f"after step {log.acked_step} was acknowledged")
        if fault is Fault.POWER_CUT and (why := why_no_outage(log, folder, storage.target)):
            state = replace(state, reason=Reason.FAULT_MISSED, trouble=why)
        if not folder.is_dir():
            trouble = f"{folder.name} is gone, unless plug write was given another directory"
            state = replace(state, directory=None, trouble=trouble)
        else:
            # If only the storage went down, this machine's cache may still hold what the storage lost.
            evict_tree(folder)
        yield state
