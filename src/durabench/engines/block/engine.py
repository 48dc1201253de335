"""The block engine's entry points, and the watch that it keeps over its own processes.

Three take part. The caller only watches, so that it can always be interrupted. A worker mounts and
judges, in a mount namespace that dies with it. The recorder serves the disk from outside that.
"""

import dataclasses
import os
import tempfile
import time
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

from durabench.engines.block import fuse
from durabench.engines.block.disk import attached_disk
from durabench.engines.block.recorder import Recorder, recorder
from durabench.engines.block.search import BlockSearch
from durabench.engines.block.selfcheck import self_check
from durabench.records.errors import BadInputError, UntestableError
from durabench.records.sizes import GIB, MIB
from durabench.records.verdicts import EngineName, Fault, Verdict
from durabench.storage.filesystems import FilesystemSpec, check_mountable
from durabench.storage.images import image_target
from durabench.subjects.subject import Findings, Judgement, Search
from durabench.system.linux import mounts
from durabench.system.processes.children import (
    Channel,
    Child,
    ChildError,
    describe,
    forked,
    readable,
)
from durabench.system.scratch.folders import remove_tree

#: The starting state, the saves of one trial, and the save that follows a recovery.
_BANKS_ON_DISK = 5
_SLOWEST_BYTES_PER_S = 10 * MIB
_ALIVE, _DONE = "alive", "done"

_self_checked: set[str] = set()


def check_available(filesystem: FilesystemSpec) -> None:
    """Raises ``UntestableError``, with the remedy, if this machine lacks what the engine needs."""
    check_mountable(filesystem)
    try:
        os.close(os.open(fuse.DEVICE, os.O_RDWR))
        mounts.probe("fuse")
    except OSError as error:
        raise UntestableError(
            f"FUSE is not available ({fuse.DEVICE}: {error.strerror}).",
            "Run modprobe fuse, or give the container --device /dev/fuse.",
        ) from None


def check_options(filesystem: FilesystemSpec, scratch: Path) -> None:
    """Raises ``BadInputError``, with the kernel's reason, if it refuses the mount options."""
    if filesystem.options:
        with image_target(scratch, filesystem, 0, reserve=False):
            pass


def disk_needed_bytes(filesystem: FilesystemSpec, size_bytes: int) -> int:
    """The most scratch disk that a search holds at once, besides the recordings that it keeps."""
    copies = 2 if "data=journal" in filesystem.options else 1
    return copies * _BANKS_ON_DISK * size_bytes * 21 // 20 + 64 * MIB


def _disk_bytes(size_bytes: int) -> int:
    """The size that the filesystem sees. Only what is written takes any room."""
    return (8 + 12 * size_bytes // GIB) * GIB


def power_cuts(search: Search, filesystem: FilesystemSpec) -> Findings:
    """A fault of the engine's own, or a subject that fails with no cut, ends in ``untested``."""
    try:
        check_available(filesystem)
        with closing(_supervised(search, filesystem)) as findings:
            yield from findings
    except UntestableError as error:
        judgement = Judgement(Verdict.UNTESTED, detail=str(error))
        yield search.outcome(Fault.POWER_CUT, EngineName.BLOCK, judgement)


def _supervised(search: Search, filesystem: FilesystemSpec) -> Findings:
    size_bytes = search.cell.size_bytes
    # The subject bounds its own steps. This is for a mount that never returns.
    silence_s = (
        4 * search.subject.timeout_s + 120 + _BANKS_ON_DISK * size_bytes / _SLOWEST_BYTES_PER_S
    )
    try:
        folder = Path(tempfile.mkdtemp(prefix="block-", dir=search.scratch)).resolve()
    except OSError as error:
        raise _own_fault(error) from None
    try:
        with (
            recorder(_disk_bytes(size_bytes)) as served,
            forked(lambda channel: _work(channel, search, filesystem, served, folder)) as worker,
        ):
            for message in _messages(worker, served, silence_s):
                if isinstance(message, tuple):
                    search.progress(*message)
                elif isinstance(message, FilesystemSpec):
                    _self_checked.add(message.name)
                elif message != _ALIVE:
                    yield message  # type: ignore[misc]
    finally:
        remove_tree(folder)


def _messages(worker: Child, served: Recorder, silence_s: float) -> Iterator[object]:
    try:
        while True:
            deadline_s = time.monotonic() + silence_s
            while not readable([worker.channel.fileno()], 0.2) and not worker.exited():
                if served.stalled or served.child.exited():
                    raise served.failure()
                if time.monotonic() > deadline_s:
                    raise ChildError(f"hung for {silence_s:.0f} s")
            if (message := worker.receive(1.0)) == _DONE:
                return
            yield message
    except BaseException as error:
        # A worker that waits for the disk cannot die, until the recorder's death fails the wait.
        served.child.kill()
        if isinstance(error, ChildError):
            raise UntestableError(
                f"The block engine's worker {error}.", "Check the free memory, and run again."
            ) from None
        raise


def _work(
    channel: Channel, search: Search, filesystem: FilesystemSpec, served: Recorder, folder: Path
) -> None:
    told_s = time.monotonic()

    def alive() -> None:
        nonlocal told_s
        if time.monotonic() > told_s + 1:
            told_s = time.monotonic()
            channel.send(_ALIVE)

    search = dataclasses.replace(search, progress=lambda *counts: channel.send(counts))
    disk_bytes = _disk_bytes(search.cell.size_bytes)
    try:
        mounts.keep_mounts_private()
        with attached_disk(served, filesystem, folder) as disk:
            if filesystem.name not in _self_checked:
                plain = FilesystemSpec(filesystem.name)
                self_check(dataclasses.replace(disk, filesystem=plain), folder)
                channel.send(plain)
            for finding in BlockSearch(search, disk, disk_bytes, folder, alive).findings():
                channel.send(finding)
    except Exception as error:
        # Whatever went wrong, a failed disk underneath is the cause.
        served.check()
        if isinstance(error, BadInputError | UntestableError):
            raise
        raise _own_fault(error) from error
    channel.send(_DONE)


def _own_fault(error: Exception) -> UntestableError:
    if isinstance(error, ChildError):
        return UntestableError(
            f"With no power cut, the writer {error}.", "Make it work on this filesystem first."
        )
    # An OSError's file name would put a path of this machine in the result.
    cause = error.strerror if isinstance(error, OSError) and error.strerror else describe(error)
    return UntestableError(
        f"The block engine failed ({cause}).",
        "Check the free space, and run again with DURABENCH_DEBUG=1 to see where.",
    )
