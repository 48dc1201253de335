"""Records a subject under each schedule, and mounts the disk as each power cut would leave it."""

import errno
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

from pydantic import JsonValue

from durabench.engines.block import stored
from durabench.engines.block.cuts import BLOCK_BYTES, plan
from durabench.engines.block.digests import tree_digest
from durabench.engines.block.disk import DIRECTORY, Disk
from durabench.engines.block.log import data_path, index_path, read_log, replayed
from durabench.engines.block.needs import apparent_disk_bytes
from durabench.engines.block.recorder import DiskContents
from durabench.engines.block.schedules import SCHEDULES, Schedule, record
from durabench.engines.block.trace import BASE_LOG, BlockTrace, Cut
from durabench.engines.engine import PlannedState, Recording
from durabench.engines.extents import ExtentMap
from durabench.records.verdicts import Reason
from durabench.storage.filesystems import refused
from durabench.subjects.judge import CrashState
from durabench.subjects.subject import Subject
from durabench.system.linux.mounts import MountError

#: A mount that fails with one of these was refused by this machine, whatever the crash state holds.
_MACHINE_ERRORS = {errno.ENOMEM, errno.EBUSY, errno.EPERM, errno.EACCES, errno.EMFILE, errno.ENFILE}


class BlockTrials:
    """The trials of one subject on one disk. They all begin from the same starting state."""

    def __init__(self, subject: Subject, disk: Disk, folder: Path, seed: int) -> None:
        self._subject, self._disk, self._folder, self._seed = subject, disk, folder, seed
        self._base_log = folder / stored.BASE
        self._base = ExtentMap()
        self._stored: set[Schedule] = set()
        self._digests: set[bytes | None] = set()

    def record(self, alive: Callable[[], None]) -> Iterator[Recording]:
        """Yield a recording for each schedule. The scratch disk never holds two at once."""
        self._prepare()
        for schedule in SCHEDULES:
            log = self._folder / schedule.name
            self._disk.load(DiskContents(self._base, (self._base_log,), log))
            trace = record(self._disk, self._subject, schedule, log, alive)
            quiet, journal = not schedule.force, self._disk.filesystem.journal
            cuts = plan(trace, self._subject.promised, str(self._seed), quiet, journal)
            states = [
                PlannedState(
                    partial(self._opened, schedule, trace, cut), required and schedule.required
                )
                for cut, required in cuts
            ]
            recording = Recording.of(states, trace.events())
            recording.name = recording.schedule = schedule.name
            recording.share = schedule.share
            recording.shared_copy_bytes = data_path(log).stat().st_size
            yield recording
            data_path(log).unlink()
            index_path(log).unlink()

    def _prepare(self) -> None:
        self._disk.format(self._base_log)
        try:
            with self._disk.mounted() as root:
                (root / DIRECTORY).mkdir()
                self._subject.prepare(root / DIRECTORY)
        except MountError as error:
            self._disk.recorder.check()
            raise refused(self._disk.filesystem, error) from None
        self._disk.loop.wait_until_unmounted()
        self._disk.recorder.check()
        self._base = replayed(read_log(self._base_log), BASE_LOG)

    @contextmanager
    def _opened(self, schedule: Schedule, trace: BlockTrace, cut: Cut) -> Iterator[CrashState]:
        logs, overlay = (self._base_log, self._folder / schedule.name), self._folder / "overlay"
        self._disk.load(DiskContents(trace.disk(self._base, cut), logs, overlay, indexed=False))
        state = partial(
            CrashState,
            output=trace.output_after(cut.marks),
            point=trace.point(cut),
            position=cut.position,
            keep=partial(self._keep, schedule, trace, cut),
        )
        with ExitStack() as stack:
            try:
                root = stack.enter_context(self._disk.mounted())
            except MountError as error:
                if error.errno in _MACHINE_ERRORS:
                    raise
                trouble = f"The filesystem did not mount: {error.strerror}"
                yield state(None, reason=Reason.UNMOUNTABLE, trouble=trouble)
            else:
                yield state(root / DIRECTORY, digest=self._digest(root))
        # A disk that failed under the loader would look just like a lost checkpoint.
        self._disk.recorder.check()

    def _digest(self, root: Path) -> bytes | None:
        digest = tree_digest(root / DIRECTORY)
        # The same files on a damaged filesystem are another state, since the next save may fail there.
        if digest in self._digests and not _takes_writes(root):
            return None
        self._digests.add(digest)
        return digest

    def _keep(
        self, schedule: Schedule, trace: BlockTrace, cut: Cut, recordings: Path, search_name: str
    ) -> dict[str, JsonValue]:
        locator = stored.CutLocator(
            recording=f"{search_name}-block", schedule=schedule.name, cut=cut
        )
        folder = recordings / locator.recording
        if schedule not in self._stored:
            manifest = stored.Manifest(
                filesystem=str(self._disk.filesystem),
                disk_bytes=apparent_disk_bytes(self._subject.size_bytes),
                start=trace.start,
                marks=trace.marks,
            )
            stored.keep(self._folder, schedule.name, manifest, folder)
            self._stored.add(schedule)
        return locator.model_dump(mode="json")


def _takes_writes(root: Path) -> bool:
    try:
        with (root / "probe").open("xb", buffering=0) as file:
            file.write(bytes(BLOCK_BYTES))
            os.fsync(file.fileno())
    except OSError:
        return False
    return True
