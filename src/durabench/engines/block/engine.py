"""The block engine."""

from collections.abc import Generator
from contextlib import AbstractContextManager
from pathlib import Path

from durabench.engines.block import replay
from durabench.engines.block.needs import check_available, disk_needed_bytes
from durabench.engines.block.schedules import SCHEDULES
from durabench.engines.block.trials import BlockTrials
from durabench.engines.block.worker import supervised
from durabench.engines.costs import Cost, Pace
from durabench.engines.engine import Examine, Rebuilt, T, obstacle_from
from durabench.records.errors import UntestableError
from durabench.records.schema import Outcome
from durabench.records.sizes import format_size
from durabench.records.verdicts import EngineName, Fault
from durabench.storage.facts import free_bytes
from durabench.storage.storage import Storage
from durabench.subjects.subject import Subject
from durabench.system.scratch.folders import scratch_folder

#: For the estimate: the time to make a filesystem or to record on it, and to mount a crash state.
_SET_UP_S, _MOUNT_S = 0.5, 0.04
#: A plan has about so many states for each call other than a write. Most leave the same files as an
#: earlier one, so only this share of them is judged.
_REQUIRED_PER_CALL, _OPTIONAL_PER_CALL, _JUDGED_SHARE = 5, 16, 0.2


class BlockEngine:
    """Cuts the power under a real filesystem in an image. What it finds did happen."""

    name = EngineName.BLOCK
    faults: tuple[Fault, ...] = (Fault.POWER_CUT,)
    summary = "power cuts under a real filesystem, in an image"

    def obstacle(self, storage: Storage, size_bytes: int) -> UntestableError | None:
        def check() -> None:
            filesystem = storage.image_filesystem()
            check_available(filesystem)
            needed_bytes = disk_needed_bytes(filesystem, size_bytes)
            if needed_bytes > free_bytes(storage.directory):
                reason = f"The block engine needs {format_size(needed_bytes)} of space."
                raise UntestableError(reason, "Free that much.")

        return obstacle_from(check)

    def cost(self, fault: Fault, pace: Pace) -> Cost:
        return Cost(
            recording_s=_SET_UP_S + len(SCHEDULES) * (_SET_UP_S + pace.writing_s),
            required_states=_REQUIRED_PER_CALL * pace.other_calls,
            optional_states=_OPTIONAL_PER_CALL * pace.other_calls,
            state_s=_MOUNT_S + _JUDGED_SHARE * pace.judging_s,
        )

    def record(
        self, subject: Subject, fault: Fault, storage: Storage, seed: int, examine: Examine[T]
    ) -> Generator[T, None, None]:
        filesystem = storage.image_filesystem()
        check_available(filesystem)
        with scratch_folder(storage.directory) as folder:
            yield from supervised(
                lambda disk, lane_disks, alive: examine(
                    BlockTrials(subject, disk, lane_disks, folder, seed).record(alive)
                ),
                subject,
                filesystem,
                folder,
            )

    def rebuild(
        self, outcome: Outcome, recordings: Path, scratch: Path
    ) -> AbstractContextManager[Rebuilt]:
        return replay.rebuilt(outcome, recordings, scratch)
