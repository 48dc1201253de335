"""Runs a subject, and stops it before each call that changes or flushes the directory under test.

Sees: native code, threads and children.
Leaves out: stores through mmap, and io_uring, which are no calls.
"""

import os
import select
import socket
import time
import tty
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from durabench.records.errors import UntestableError
from durabench.system.processes.children import Channel, Child, ChildError, forked, readable
from durabench.system.syscalls import notify
from durabench.system.syscalls.calls import FileCall, decode

_DONE = "done"


class SyscallInterceptor:
    """A running subject. Each call that it hands out waits until it is allowed or failed."""

    def __init__(
        self,
        child: Child,
        listener: int,
        output: tuple[int, int],
        directory: Path,
        timeout_s: float,
    ) -> None:
        self.child = child
        #: All that the subject had written to its output when ``poll`` last returned.
        self.output = bytearray()
        #: Whether ``Subject.run`` is over, and what was wrong if it raised, died or hung.
        self.finished = False
        self.failure: ChildError | None = None
        #: Called while the subject is stopped at a write to its output, all earlier output in hand.
        self.before_output: Callable[[], None] | None = None
        self._listener = listener
        self._output = output[0]
        self._output_status = os.fstat(output[1])
        self._directory = directory
        self._timeout_s = timeout_s
        self._alive_at_s = time.monotonic()

    def calls(self) -> Iterator[FileCall]:
        """Every call until the subject finishes."""
        while not self.finished:
            if call := self.poll(0.2):
                yield call

    def poll(self, wait_s: float) -> FileCall | None:
        """The next call, or ``None`` if anything else happened, or nothing within ``wait_s``."""
        ready = readable([self._listener, self._output, self.child.channel.fileno()], wait_s)
        call = None
        if ready.get(self._listener, 0) & select.POLLIN:
            call = self._take_call()
        elif self.child.channel.fileno() in ready or (not ready and self.child.exited()):
            try:
                self.child.receive(self._timeout_s)
            except ChildError as error:
                self.failure = error
            self.finished = True
        # Read last: whatever was printed before the call began is then in hand.
        self.drain()
        if not call and time.monotonic() - self._alive_at_s > self._timeout_s:
            self.finished, self.failure = True, ChildError(f"hung for {self._timeout_s:.3g} s")
        return call

    def allow(self, call: FileCall) -> None:
        self.fail(call, 0)

    def fail(self, call: FileCall, error_number: int) -> None:
        """The call returns this errno, without having run."""
        notify.answer(self._listener, call.notification.id, error_number)
        self._alive_at_s = time.monotonic()

    def kill(self) -> None:
        """SIGKILLs the subject where it stands, and collects the last of its output."""
        self.child.kill()
        self.finished = True
        self.drain()

    def drain(self) -> None:
        """Brings ``output`` up to date."""
        with suppress(BlockingIOError):
            while data := os.read(self._output, 1 << 16):
                self.output += data
                self._alive_at_s = time.monotonic()

    def _take_call(self) -> FileCall | None:
        notification = notify.receive(self._listener)
        call = decode(notification, self._directory) if notification else None
        if notification and not call:
            if self.before_output and self._prints(notification):
                self.drain()
                self.before_output()
            notify.answer(self._listener, notification.id)
        return call

    def _prints(self, notification: notify.Notification) -> bool:
        if notification.name not in ("write", "writev"):
            return False
        try:
            status = os.stat(f"/proc/{notification.thread_id}/fd/{notification.arguments[0]}")
        except OSError:
            return False
        return os.path.samestat(status, self._output_status)


def raw_terminal() -> tuple[int, int]:
    """Programs hold back what they print to a pipe. Raw, so that the bytes arrive as written."""
    reading, writing = os.openpty()
    tty.setraw(writing)
    return reading, writing


@contextmanager
def intercepted(
    run: Callable[[Path, int], None], directory: Path, timeout_s: float, *, optional: bool = False
) -> Iterator[SyscallInterceptor]:
    """Starts ``run`` in a child, with ``directory`` and the descriptor to print to.

    Where the kernel has no such gate it raises ``UntestableError``, or if the gate is ``optional``
    lets the subject run freely, handing out no calls.
    """
    reading, writing = raw_terminal()
    os.set_blocking(reading, False)
    opened = [reading, writing]

    def body(channel: Channel) -> None:
        try:
            listener = notify.install()
        except UntestableError:
            if not optional:
                raise
            listener, _ = os.pipe()  # Nothing ever arrives on it.
        channel.send(None)
        socket.send_fds(channel.socket, [b"."], [listener])
        os.close(listener)
        run(directory, writing)
        channel.send(_DONE)

    try:
        with forked(body) as child:
            child.receive(timeout_s)
            opened += socket.recv_fds(child.channel.socket, 1, 1)[1]
            ends = reading, writing
            yield SyscallInterceptor(child, opened[-1], ends, directory.resolve(), timeout_s)
    finally:
        for descriptor in opened:
            os.close(descriptor)
