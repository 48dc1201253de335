"""Runs a subject, and stops it before each system call that changes or flushes a directory.

While the subject is stopped, an engine can kill it, fail the call, or note where the run has got to.
Calls from native code, threads and child processes are all stopped. Writes through ``mmap`` or
io_uring make no system call, so the interceptor cannot see them.
"""

import os
import select
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from durabench.records.errors import UntestableError
from durabench.system.processes.children import Channel, Child, ChildError, forked, readable
from durabench.system.processes.terminal import Terminal, raw_terminal
from durabench.system.syscalls import notify
from durabench.system.syscalls.calls import FileCall, decode

#: How long to wait for a call before checking whether the subject has died or hung.
POLL_S = 0.2


class SyscallInterceptor:
    """A running subject. Each call that it hands out waits until it is allowed or failed."""

    def __init__(
        self, child: Child, listener: int, terminal: Terminal, directory: Path, timeout_s: float
    ) -> None:
        self.child = child
        #: All that the subject had printed when ``poll`` or ``drain`` last returned.
        self.output = terminal.output
        #: Whether the subject's run is over, and what went wrong if it raised, died or hung.
        self.finished = False
        self.failure: ChildError | None = None
        #: Called while the subject is stopped just before it prints. ``output`` is then up to date.
        self.before_output: Callable[[], None] | None = None
        self._listener = listener
        self._terminal = terminal
        self._terminal_status = os.fstat(terminal.writing_end)
        self._directory = directory
        self._timeout_s = timeout_s
        self._alive_at_s = time.monotonic()

    def calls(self) -> Iterator[FileCall]:
        """Yield every call until the subject finishes."""
        while not self.finished:
            if call := self.poll(POLL_S):
                yield call

    def poll(self, wait_s: float) -> FileCall | None:
        """Return the next call, or ``None`` if something else happens first or ``wait_s`` passes."""
        channel = self.child.channel.fileno()
        ready = readable([self._listener, self._terminal.reading_end, channel], wait_s)
        call = None
        if ready.get(self._listener, 0) & select.POLLIN:
            call = self._take_call()
        elif channel in ready or (not ready and self.child.exited()):
            try:
                self.child.receive(self._timeout_s)
            except ChildError as error:
                self.failure = error
            self.finished = True
        # The terminal is read last, so that `output` has all that was printed before the call.
        self.drain()
        if not call and time.monotonic() - self._alive_at_s > self._timeout_s:
            self.finished, self.failure = True, ChildError(f"hung for {self._timeout_s:.3g} s")
        return call

    def allow(self, call: FileCall) -> None:
        """Let the call run."""
        self.fail(call, 0)

    def fail(self, call: FileCall, error_number: int) -> None:
        """Make the call return this errno without running. Zero lets it run."""
        notify.answer(self._listener, call.notification.id, error_number)
        self._alive_at_s = time.monotonic()

    def kill(self) -> None:
        """Kill the subject with SIGKILL, and collect the last of its output."""
        self.child.kill()
        self.finished = True
        self.drain()

    def drain(self) -> None:
        """Bring ``output`` up to date."""
        if self._terminal.drain():
            self._alive_at_s = time.monotonic()

    def _take_call(self) -> FileCall | None:
        """Receive a call. If it does not concern the directory, let it run and return ``None``."""
        notification = notify.receive(self._listener)
        call = decode(notification, self._directory) if notification else None
        if notification and not call:
            if self.before_output and self._is_printing(notification):
                self.drain()
                self.before_output()
            notify.answer(self._listener, notification.id)
        return call

    def _is_printing(self, notification: notify.Notification) -> bool:
        if notification.name not in ("write", "writev"):
            return False
        try:
            return os.path.samestat(os.stat(notification.first_path()), self._terminal_status)
        except OSError:
            return False


@contextmanager
def intercepted(
    run: Callable[[Path, int], None], directory: Path, timeout_s: float, *, optional: bool = False
) -> Iterator[SyscallInterceptor]:
    """Start ``run`` in a child, and pass it ``directory`` and the descriptor to print to.

    If the kernel cannot stop system calls, this raises ``UntestableError``. With ``optional``, the
    subject runs freely instead, and the interceptor hands out no calls.
    """

    def body(channel: Channel) -> None:
        try:
            listener = notify.install()
        except UntestableError:
            if not optional:
                raise
            listener, _ = os.pipe()  # Nothing ever arrives on it.
        channel.send("installed")
        channel.send_descriptor(listener)
        os.close(listener)
        run(directory, terminal.writing_end)
        channel.send("done")

    # The listener is closed only once the child is dead, or its waiting calls would fail.
    with raw_terminal() as terminal, ExitStack() as after_child, forked(body) as child:
        child.receive(timeout_s)
        listener = child.channel.receive_descriptor()
        after_child.callback(os.close, listener)
        yield SyscallInterceptor(child, listener, terminal, directory.resolve(), timeout_s)
