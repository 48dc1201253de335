"""The live engine."""

from collections.abc import Generator, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path

from durabench.engines.costs import Cost, Pace
from durabench.engines.engine import Examine, Rebuilt, Recording, T
from durabench.engines.live import archive
from durabench.engines.live.control import control_run
from durabench.engines.live.io_errors import every_error
from durabench.engines.live.kills import every_kill, sampled_kills
from durabench.engines.live.named_faults import PLANNERS
from durabench.engines.live.programs.io_errors import every_error_of_program
from durabench.engines.live.programs.kills import every_kill_of_program
from durabench.records.errors import UntestableError
from durabench.records.schema import Outcome
from durabench.records.verdicts import EngineName, Fault
from durabench.storage.storage import Storage
from durabench.subjects.subject import Subject, WholeProgram
from durabench.system.processes.children import ChildError, call_forked
from durabench.system.syscalls import notify

#: An I/O error needs room for the directory, for its files as last flushed, and for its starting state.
IO_ERROR_COPIES = 3
_PROBE_WAIT_S = 60
_PROGRAM_PLANNERS = {Fault.KILL: every_kill_of_program, Fault.IO_ERROR: every_error_of_program}


@dataclass
class LiveEngine:
    """Runs the real writer once for each crash state. It also makes the control run."""

    #: If it is set, kills are only this many, all in mid-write. That suits a very large bank.
    sampled_kills: int = 0

    name = EngineName.LIVE
    faults: tuple[Fault, ...] = (Fault.KILL, Fault.IO_ERROR, *PLANNERS)
    summary = "kills and I/O errors on a target, at full size"

    def obstacle(self, storage: Storage, size_bytes: int) -> UntestableError | None:
        try:
            # The probe runs in a child, since a seccomp filter can never be taken off again.
            call_forked(notify.install, _PROBE_WAIT_S)
        except UntestableError as error:
            return error
        except ChildError as error:
            return UntestableError(
                f"A process that tried to stop its own system calls {error}.",
                "Run outside the sandbox, or with a seccomp profile that allows seccomp itself.",
            )
        return None

    def cost(self, fault: Fault, pace: Pace) -> Cost:
        # Each kind of call is failed with several errors, but a flush or close needs no kill.
        required = 3 * pace.other_calls if fault is Fault.IO_ERROR else pace.other_calls
        optional = min(pace.writes, pace.other_calls) + (required if fault is Fault.IO_ERROR else 0)
        return Cost(pace.writing_s, required, optional, pace.writing_s + pace.judging_s)

    def record(
        self, subject: Subject, fault: Fault, storage: Storage, seed: int, examine: Examine[T]
    ) -> Generator[T, None, None]:
        copies = IO_ERROR_COPIES if fault is Fault.IO_ERROR else 1
        with storage.fresh(copies * subject.room_bytes) as scratch:
            yield from examine(self._one_recording(subject, fault, storage, scratch, seed))

    def _one_recording(
        self, subject: Subject, fault: Fault, storage: Storage, scratch: Path, seed: int
    ) -> Iterator[Recording]:
        if fault is Fault.NONE:
            yield control_run(subject, scratch, storage.refused)
        elif isinstance(subject, WholeProgram) and fault in _PROGRAM_PLANNERS:
            yield _PROGRAM_PLANNERS[fault](subject, scratch, seed)
        elif fault is Fault.IO_ERROR:
            yield every_error(subject, scratch, seed)
        elif fault in PLANNERS:
            yield PLANNERS[fault](subject, scratch, seed)
        elif self.sampled_kills:
            yield sampled_kills(subject, scratch, seed, self.sampled_kills)
        else:
            yield every_kill(subject, scratch, seed)

    def rebuild(
        self, outcome: Outcome, recordings: Path, scratch: Path
    ) -> AbstractContextManager[Rebuilt]:
        return archive.rebuilt(outcome, recordings, scratch)
