"""The process that acts as the disk under the loop device, and logs every request to it.

It never changes data in place. It appends each write to a log, and keeps an extent map from which to
answer reads. Loading another extent map turns the disk into any crash state at once.
"""

import errno
import mmap
import os
import select
import shutil
import socket
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from durabench.engines.block import fuse
from durabench.engines.block.log import ENTRY, Kind, data_path, index_path
from durabench.engines.extents import Extent, ExtentMap
from durabench.records.errors import UntestableError
from durabench.records.sizes import MIB
from durabench.system.linux.libc import set_process_option
from durabench.system.processes.children import Channel, Child, forked

#: A recorder whose main loop has not run for this long counts as hung.
STALL_S = 30.0

_PR_SET_IO_FLUSHER = 57
_ZEROS = bytes(fuse.REQUEST_BYTES)
# The recorder shares a page of memory with its handles. These are the indexes of the numbers in it:
# the requests logged, the time of its last loop, the error that ended it, and the end of a hold.
_REQUESTS, _HEARTBEAT_MS, _ERRNO, _HELD_UNTIL_MS = range(4)
#: The recorder leaves this much free on the scratch disk, so that the result can still be written.
_RESERVE_BYTES = 16 * MIB
_ROOM_CHECK_INTERVAL_BYTES = 4 * MIB
_HOLD_POLL_S = 0.002
_IDLE_POLL_MS = 500
#: A borrowed handle waits this long for an answer. The lender ends a stalled recorder much sooner.
_ANSWER_WAIT_S = 120.0


@dataclass(frozen=True)
class DiskContents:
    """What the disk holds, and where its new writes go."""

    extents: ExtentMap
    #: The logs that the extents point into, by number.
    logs: tuple[Path, ...]
    new_log: Path
    #: Whether the new log gets an index. Without one, its requests cannot be read back later.
    indexed: bool = True


class _LoggedDisk:
    """The file behind the loop device. It reads through an extent map, and logs every change."""

    def __init__(self, size_bytes: int, shared: "memoryview[int]") -> None:
        self.size_bytes = size_bytes
        self._shared = shared
        self._extents = ExtentMap()
        self._logs: list[int] = []
        self._index: int | None = None
        self._folder = Path()
        self._logged_bytes = 0

    def load(self, contents: DiskContents) -> None:
        for descriptor in self._logs if self._index is None else [*self._logs, self._index]:
            os.close(descriptor)
        self._extents, self._folder = contents.extents, contents.new_log.parent
        self._logs = [os.open(data_path(log), os.O_RDONLY) for log in contents.logs]
        # An old log is overwritten and not truncated, because writing to pages that are already in
        # memory is several times faster.
        self._logs.append(os.open(data_path(contents.new_log), os.O_RDWR | os.O_CREAT, 0o666))
        self._index = None
        if contents.indexed:
            self._index = os.open(index_path(contents.new_log), os.O_WRONLY | os.O_CREAT, 0o666)
        self._shared[_REQUESTS] = self._logged_bytes = 0

    def read(self, offset: int, into: memoryview) -> None:
        done = 0
        for start, end, log, log_offset in self._extents.within(offset, offset + len(into)):
            into[done : start - offset] = memoryview(_ZEROS)[: start - offset - done]
            done = end - offset
            if os.preadv(self._logs[log], [into[start - offset : done]], log_offset) != end - start:
                raise OSError(errno.ENODATA, "a log is cut short")
        into[done:] = memoryview(_ZEROS)[: len(into) - done]

    def locate(self, ranges: Sequence[range]) -> list[list[Extent]]:
        return [list(self._extents.within(part.start, part.stop)) for part in ranges]

    def write(self, offset: int, data: memoryview) -> None:
        while _now_ms() < self._shared[_HELD_UNTIL_MS]:
            time.sleep(_HOLD_POLL_S)
        if _ZEROS.startswith(data):
            self.zero(offset, len(data))
            return
        before = self._logged_bytes
        self._logged_bytes += len(data)
        if before // _ROOM_CHECK_INTERVAL_BYTES != self._logged_bytes // _ROOM_CHECK_INTERVAL_BYTES:
            self._check_room()
        _write_all(self._logs[-1], data, before)
        self._extents.put(Extent(offset, offset + len(data), len(self._logs) - 1, before))
        self._log_request(Kind.WRITE, offset, len(data))

    def zero(self, offset: int, length: int) -> None:
        self._extents.clear(offset, offset + length)
        self._log_request(Kind.ZERO, offset, length)

    def flush(self) -> None:
        self._log_request(Kind.FLUSH, 0, 0)

    def _log_request(self, kind: Kind, offset: int, length: int) -> None:
        if self._index is not None:
            entry = ENTRY.pack(kind, offset, length)
            _write_all(self._index, memoryview(entry), self._shared[_REQUESTS] * ENTRY.size)
        self._shared[_REQUESTS] += 1

    def _check_room(self) -> None:
        usage = shutil.disk_usage(self._folder)
        if usage.total and usage.free < _RESERVE_BYTES:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def _now_ms() -> int:
    return int(time.monotonic() * 1000)


def _write_all(descriptor: int, data: memoryview, offset: int) -> None:
    while data:
        written = os.pwrite(descriptor, data, offset)
        data, offset = data[written:], offset + written


def _serve(channel: Channel, size_bytes: int, shared: "memoryview[int]", flushes: bool) -> None:
    """Run the recorder's main loop, which answers the kernel and the engine in turn."""
    # The mounted filesystem needs this process to write its dirty pages back. If this process waited
    # for that write-back to free some memory, both would hang.
    set_process_option(_PR_SET_IO_FLUSHER, 1)
    disk = _LoggedDisk(size_bytes, shared)
    connections: dict[int, fuse.Connection] = {}
    poller = select.poll()
    poller.register(channel, select.POLLIN)
    while True:
        shared[_HEARTBEAT_MS] = _now_ms()
        for descriptor, _ in poller.poll(_IDLE_POLL_MS):
            if descriptor in connections:
                try:
                    connections[descriptor].serve_one()
                except EOFError:
                    poller.unregister(descriptor)
                continue
            message, answer = channel.receive(), None
            if isinstance(message, DiskContents):
                disk.load(message)
            elif isinstance(message, list):
                answer = disk.locate(message)
            elif message == "connect":
                device = channel.receive_descriptor()
                connections[device] = fuse.Connection(device, disk, flushes)
                poller.register(device, select.POLLIN)
            channel.send(answer)


class Recorder:
    """A handle on the recorder process. It also works in children forked later.

    The process exits at its first error. The kernel then fails every request, so nothing hangs.
    """

    def __init__(self, channel: Channel, page: int) -> None:
        """``page`` is a descriptor for the memory that the recorder shares."""
        self._channel, self._page = channel, page
        self._shared = _mapped(page)

    def lend(self, borrower: Channel) -> None:
        """Let the process at the other end, which calls ``borrowed``, use this recorder."""
        borrower.send_descriptor(self._channel.fileno())
        borrower.send_descriptor(self._page)

    @classmethod
    @contextmanager
    def borrowed(cls, lender: Channel) -> Iterator["Recorder"]:
        with socket.socket(fileno=lender.receive_descriptor()) as end:
            end.settimeout(_ANSWER_WAIT_S)
            with open(lender.receive_descriptor(), "rb", buffering=0) as page:
                yield cls(Channel(end), page.fileno())

    @property
    def requests(self) -> int:
        """How many requests the new log holds. Each is counted before the kernel gets its reply."""
        return self._shared[_REQUESTS]

    def hold_writes(self, duration_s: float) -> None:
        """Delay all writes until this long from now. This replaces any earlier hold."""
        self._shared[_HELD_UNTIL_MS] = _now_ms() + int(duration_s * 1000)

    def connect(self, device: int) -> None:
        """Have the recorder serve an open ``/dev/fuse``."""
        self._ask("connect", device)

    def load(self, contents: DiskContents) -> None:
        """Replace what the disk holds. Nothing may be mounted from it."""
        self._ask(contents)

    def locate(self, ranges: list[range]) -> list[list[Extent]]:
        """Return the parts of the logs that ranges of the disk now hold. The new log is the last."""
        located: list[list[Extent]] = self._ask(ranges)
        return located

    def check(self) -> None:
        """Raise ``UntestableError`` unless every request so far was served."""
        self._ask("check")

    def _ask(self, message: object, descriptor: int | None = None) -> Any:
        try:
            self._channel.send(message)
            if descriptor is not None:
                self._channel.send_descriptor(descriptor)
            # Any other answer tells of an exception in the recorder.
            if isinstance(answer := self._channel.receive(), list | None):
                return answer
        except (EOFError, OSError):
            pass
        raise self.failure()

    def failure(self) -> UntestableError:
        """Return the error that says why the recorder stopped."""
        number = self._shared[_ERRNO]
        if number in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            return UntestableError(
                f"The scratch disk is full ({os.strerror(number)}).",
                "Free some space, or test a smaller size.",
            )
        cause = f"failed ({os.strerror(number)})" if number else "died or stopped answering"
        return UntestableError(
            f"The recorder {cause}.", "Check the scratch disk and the free memory, and run again."
        )


class OwnRecorder(Recorder):
    """The handle of the process that started the recorder, and that must end it if it stalls."""

    def __init__(self, child: Child, page: int) -> None:
        super().__init__(child.channel, page)
        self.child = child

    @property
    def failed(self) -> bool:
        stalled = time.monotonic() - self._shared[_HEARTBEAT_MS] / 1000 > STALL_S
        return stalled or self.child.exited()


def _mapped(page: int) -> "memoryview[int]":
    return memoryview(mmap.mmap(page, mmap.PAGESIZE)).cast("q")


@contextmanager
def recorder(size_bytes: int, flushes: bool = True) -> Iterator[OwnRecorder]:
    """Start a recorder process for a disk of this size. A disk that no one cuts needs no ``flushes``.

    Start it before any mount that it will serve, and outside that mount's namespace. The last process
    to hold a mount flushes it as it dies, so a recorder that held one would wait for itself.
    """

    def body(channel: Channel) -> None:
        try:
            with suppress(EOFError):
                _serve(channel, size_bytes, shared, flushes)
        except OSError as error:
            shared[_ERRNO] = error.errno or errno.EIO

    with open(os.memfd_create("durabench-recorder"), "r+b", buffering=0) as page:
        page.truncate(mmap.PAGESIZE)
        shared = _mapped(page.fileno())
        shared[_HEARTBEAT_MS] = _now_ms()
        with forked(body) as child:
            yield OwnRecorder(child, page.fileno())
