"""The process under the loop device: it serves reads from logs, and appends every write to one."""

import errno
import mmap
import os
import select
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from durabench.engines.block import fuse
from durabench.engines.block.extents import Extent, ExtentMap
from durabench.engines.block.log import ENTRY, Kind, data_path, index_path
from durabench.records.errors import UntestableError
from durabench.records.sizes import MIB
from durabench.system.linux.libc import set_process_option
from durabench.system.processes.children import Channel, Child, forked

#: The longest that the recorder may go without coming round its loop.
STALL_S = 30.0

_PR_SET_IO_FLUSHER = 57
_ZEROS = bytes(fuse.REQUEST_BYTES)
# Slots of the page that the recorder shares with those who watch it.
_REQUESTS, _BEAT_MS, _ERRNO, _HELD_UNTIL_MS = range(4)
#: Left free on the scratch disk, so that the result can still be written.
_RESERVE_BYTES = 16 * MIB


@dataclass(frozen=True)
class DiskContents:
    """What the disk holds, and where its new writes go."""

    extents: ExtentMap
    #: The logs that the extents point into, by number.
    logs: tuple[Path, ...]
    new_log: Path
    #: Whether the new log gets an index, and so can be read back.
    indexed: bool = True


class _Disk:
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
        # Written over, not truncated: pages that are already in memory are several times faster.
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

    def write(self, offset: int, data: memoryview) -> None:
        while _now_ms() < self._shared[_HELD_UNTIL_MS]:
            time.sleep(0.002)
        if _ZEROS.startswith(data):
            self.zero(offset, len(data))
            return
        before = self._logged_bytes
        self._logged_bytes += len(data)
        if before // (4 * MIB) != self._logged_bytes // (4 * MIB):
            self._check_room()
        _write_all(self._logs[-1], data, before)
        self._extents.put(Extent(offset, offset + len(data), len(self._logs) - 1, before))
        self._note(Kind.WRITE, offset, len(data))

    def zero(self, offset: int, length: int) -> None:
        self._extents.clear(offset, offset + length)
        self._note(Kind.ZERO, offset, length)

    def flush(self) -> None:
        self._note(Kind.FLUSH, 0, 0)

    def _note(self, kind: Kind, offset: int, length: int) -> None:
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


def _serve(channel: Channel, size_bytes: int, shared: "memoryview[int]") -> None:
    # Write-back of the filesystem above waits for us, so we must never wait for it to free memory.
    set_process_option(_PR_SET_IO_FLUSHER, 1)
    disk = _Disk(size_bytes, shared)
    connections: dict[int, fuse.Connection] = {}
    poller = select.poll()
    poller.register(channel, select.POLLIN)
    while True:
        shared[_BEAT_MS] = _now_ms()
        for descriptor, _ in poller.poll(500):
            if descriptor in connections:
                try:
                    connections[descriptor].serve_one()
                except EOFError:
                    poller.unregister(descriptor)
                continue
            message = channel.receive()
            if isinstance(message, DiskContents):
                disk.load(message)
            elif message == "connect":
                device = channel.receive_descriptor()
                connections[device] = fuse.Connection(device, disk)
                poller.register(device, select.POLLIN)
            channel.send(None)


class Recorder:
    """A handle that works in forked children too.

    The recorder stops at its first error, and the kernel then fails every request, so nothing waits.
    """

    def __init__(self, child: Child, shared: "memoryview[int]") -> None:
        self.child = child
        self._shared = shared

    @property
    def requests(self) -> int:
        """How many the new log holds. Each is counted before the kernel hears that it is done."""
        return self._shared[_REQUESTS]

    @property
    def stalled(self) -> bool:
        return time.monotonic() - self._shared[_BEAT_MS] / 1000 > STALL_S

    def hold_writes(self, duration_s: float) -> None:
        """Makes the disk slow: no write is done for this long, counted from now."""
        self._shared[_HELD_UNTIL_MS] = _now_ms() + int(duration_s * 1000)

    def connect(self, device: int) -> None:
        self._ask("connect", device)

    def load(self, contents: DiskContents) -> None:
        self._ask(contents)

    def check(self) -> None:
        """Raises ``UntestableError`` unless every request so far was served."""
        self._ask("check")

    def _ask(self, message: object, descriptor: int | None = None) -> None:
        try:
            self.child.channel.send(message)
            if descriptor is not None:
                self.child.channel.send_descriptor(descriptor)
            if self.child.channel.receive() is None:
                return
        except (EOFError, OSError):
            pass
        raise self.failure()

    def failure(self) -> UntestableError:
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


@contextmanager
def recorder(size_bytes: int) -> Iterator[Recorder]:
    """Start it before any mount that it will serve, and outside that mount's namespace.

    A process that is the last to hold a mount flushes it as it dies, and would wait for itself.
    """
    shared = memoryview(mmap.mmap(-1, mmap.PAGESIZE)).cast("q")
    shared[_BEAT_MS] = _now_ms()

    def body(channel: Channel) -> None:
        try:
            with suppress(EOFError):
                _serve(channel, size_bytes, shared)
        except OSError as error:
            shared[_ERRNO] = error.errno or errno.EIO

    with forked(body) as child:
        yield Recorder(child, shared)
