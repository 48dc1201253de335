"""Runs a subject, and stops it before each system call that changes or flushes a directory.

While the subject is stopped, an engine can kill it, fail the call, or note where the run has got to.
Calls from native code, threads and child processes are all stopped. Reads are stopped only on
request. Writes through ``mmap``, io_uring or AIO cannot be stopped, but ``bypasses`` can tell of them.
"""

import errno
import os
import select
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from durabench.records.errors import UntestableError
from durabench.system.processes.children import Channel, Child, ChildError, forked, hung, readable
from durabench.system.processes.patience import MOST_TIMEOUTS, Patience
from durabench.system.processes.terminal import Terminal, raw_terminal
from durabench.system.syscalls import notify, restarts
from durabench.system.syscalls.bypasses import Bypasses
from durabench.system.syscalls.calls import FileCall, decode
from durabench.system.syscalls.selection import CHANGES, Selection

#: How long to wait for a call before checking whether the subject has died or hung.
POLL_S = 0.2


class SyscallInterceptor:
    """A running subject. Each call that it hands out waits until it is allowed or failed."""

    def __init__(
        self,
        child: Child,
        listener: int,
        terminal: Terminal,
        directory: Path,
        timeout_s: float,
        stand_in: int,
        selection: Selection,
    ) -> None:
        self.child = child
        #: All that the subject had printed when ``poll`` or ``drain`` last returned.
        self.output = terminal.output
        #: Whether the subject's run is over, and what went wrong if it raised, died or hung.
        self.finished = False
        self.failure: ChildError | None = None
        #: Called while the subject is stopped just before it prints. ``output`` is then up to date.
        self.before_output: Callable[[], None] | None = None
        #: It is filled in only if the selection asks for that.
        self.bypasses = Bypasses()
        self._listener = listener
        self._terminal = terminal
        #: It takes the place of a descriptor whose ``close`` was failed.
        self._stand_in = stand_in
        self._failed_a_close = False
        self._directory = directory
        self._hands_out_reads = selection.reads or selection.read_opens or selection.offset
        self._timeout_s = timeout_s
        self._patience = Patience([child.pid], timeout_s)
        self._since_output = Patience([child.pid], MOST_TIMEOUTS * timeout_s)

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
        if not call and not self.finished and self._patience.spent():
            self.finished, self.failure = True, hung(self._timeout_s, self._patience.held_up)
        elif not self.finished and self._since_output.spent():
            limit_s = MOST_TIMEOUTS * self._timeout_s
            self.finished, self.failure = True, hung(limit_s, self._since_output.held_up)
        return call

    def allow(self, call: FileCall) -> None:
        """Let the call run."""
        self.fail(call, 0)

    def fail(self, call: FileCall, error_number: int) -> bool:
        """Make the call return this errno without running. Zero lets it run.

        Return false if the call no longer waited, because its thread had died or got a signal.
        """
        if error_number and call.action == "close":
            # Linux closes the file even if close fails, and that releases its locks.
            self.close_early(call)
            self._failed_a_close = True
        self._patience.renew()
        return notify.answer(self._listener, call.notification.id, error_number)

    def close_early(self, call: FileCall) -> None:
        """Close the file of a paused ``close`` now, while its thread still waits for an answer."""
        notification = call.notification
        number = notification.arguments[0]
        notify.replace_descriptor(self._listener, notification.id, number, self._stand_in)

    def kill(self) -> None:
        """Kill the subject with SIGKILL, and collect the last of its output."""
        self.child.kill()
        self.finished = True
        self.drain()

    def drain(self) -> None:
        """Bring ``output`` up to date."""
        if self._terminal.drain():
            self._patience.renew()
            self._since_output.renew()

    def _take_call(self) -> FileCall | None:
        """Receive a call. If it does not concern the directory, let it run and return ``None``."""
        notification = notify.receive(self._listener)
        if notification is None:
            return None
        error_number = 0
        if notification.syscall.family == "sigaction":
            restarts.flag_new_handler(notification)
        elif notification.syscall.family in ("map", "submit"):
            # The thread may have gone, and then its call does nothing.
            with suppress(FileNotFoundError, ProcessLookupError):
                self.bypasses.note(notification, self._directory)
        elif call := decode(notification, self._directory):
            # The filter cannot see the flags of ``openat2``, so it pauses that call even for a read.
            if call.action != "read" or self._hands_out_reads:
                return call
        elif self._failed_a_close and _works_on(notification, self._stand_in):
            error_number = errno.EBADF
        elif self.before_output and self._is_printing(notification):
            self.drain()
            self.before_output()
        notify.answer(self._listener, notification.id, error_number)
        return None

    def _is_printing(self, notification: notify.Notification) -> bool:
        is_write = notification.name in ("write", "writev")
        return is_write and _works_on(notification, self._terminal.writing_end)


def _works_on(notification: notify.Notification, descriptor: int) -> bool:
    """Return whether a call's file is the one that this process has open as ``descriptor``."""
    if not notification.syscall.operands:
        return False
    try:
        return os.path.samestat(os.stat(notification.first_path()), os.fstat(descriptor))
    except OSError:
        return False


@contextmanager
def intercepted(
    run: Callable[[Path, int], None],
    directory: Path,
    timeout_s: float,
    *,
    optional: bool = False,
    restart_calls: bool = True,
    selection: Selection = CHANGES,
) -> Iterator[SyscallInterceptor]:
    """Start ``run`` in a child, and pass it ``directory`` and the descriptor to print to.

    If the kernel cannot stop system calls, this raises ``UntestableError``. With ``optional``, the
    subject runs freely instead, and the interceptor hands out no calls. ``restarts`` explains
    ``restart_calls``.
    """

    def body(channel: Channel) -> None:
        try:
            listener = notify.install(restart_calls, selection, terminal.writing_end)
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
        stand_in, writing_end = os.pipe()
        os.close(writing_end)
        after_child.callback(os.close, stand_in)
        yield SyscallInterceptor(
            child, listener, terminal, directory.resolve(), timeout_s, stand_in, selection
        )
