"""Runs a subject under ptrace, and records what it does to the directory.

Calls from native code, threads and child processes are all recorded. Writes through ``mmap`` make no
system call, so the mapped files are examined whenever a thread stops at one.
"""

import os
import signal
import socket
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

from durabench.engines.model.observer import Observer, Watch
from durabench.engines.model.trace import CallTrace
from durabench.engines.model.trace_builder import TraceBuilder, unmodelled
from durabench.records.errors import BadInputError, UntestableError
from durabench.records.sizes import KIB, MIB
from durabench.system.processes.children import (
    Channel,
    ChildError,
    call_forked,
    describe,
    describe_exit,
    readable,
)
from durabench.system.processes.patience import MOST_TIMEOUTS
from durabench.system.processes.source_lines import source_of
from durabench.system.processes.terminal import MOST_OUTPUT_BYTES, Terminal, raw_terminal
from durabench.system.syscalls import ptrace

#: The time that the tracer gets, beyond the subject's, to read the starting state and send the trace.
_TRACER_MARGIN_S = 60
_POLL_S = 0.05
_PIPE_BYTES = 64 * KIB
#: The signals that stop a whole process until it gets SIGCONT.
_GROUP_STOPS = (signal.SIGSTOP, signal.SIGTSTP, signal.SIGTTIN, signal.SIGTTOU)


def record(run: Callable[[int], None], root: Path, data: Path, timeout_s: float) -> CallTrace:
    """Call ``run`` with a descriptor to print to, and return the trace of what it does under ``root``.

    The bytes that it writes are stored in the file ``data``. Raises ``ChildError`` if ``run`` raises,
    dies or hangs. Nothing that it started is left running.
    """
    ptrace.check_platform()
    # The tracer waits for any child at all, so it must be a process that has no other children.
    limit_s = timeout_s * (MOST_TIMEOUTS + 1) + _TRACER_MARGIN_S
    result = call_forked(lambda: _trace(run, root, data, timeout_s), limit_s)
    if isinstance(result, ChildError):
        raise result
    return result


def _trace(
    run: Callable[[int], None], root: Path, data: Path, timeout_s: float
) -> CallTrace | ChildError:
    """Fork the subject and trace it. Its failure is returned, to tell it from the tracer's own."""
    ptrace.become_traceable()
    try:
        with data.open("w+b") as data_file, raw_terminal() as terminal:
            ours, theirs = map(Channel, socket.socketpair())
            # A plain fork, because `forked` reaps its child, and a tracer must see every stop itself.
            pid = os.fork()
            if pid == 0:
                os.close(terminal.reading_end)
                data_file.close()
                ours.socket.close()
                _run_subject(run, terminal.writing_end, theirs)
            ptrace.seize(pid)
            builder = TraceBuilder(os.path.realpath(root), data_file)
            _Tracer(pid, ours, terminal, builder).follow(timeout_s)
            return builder.trace()
    except ChildError as error:
        return error
    except OSError as error:
        unmodelled(f"recording it failed ({error.strerror})")


def _run_subject(run: Callable[[int], None], output: int, channel: Channel) -> NoReturn:
    try:
        os.setsid()
        # Wait to be seized: with no tracer, the filter would fail every call that it picks.
        channel.receive()
        ptrace.install_filter()
        run(output)
        channel.send(None)
    except (BadInputError, UntestableError) as error:
        channel.send(error)
    except BaseException as error:
        channel.send(ChildError(f"raised {describe(error)}"))
    finally:
        # Exiting could cut short a call that another thread is making, so wait to be killed.
        with suppress(BaseException):
            channel.receive()
        os._exit(1)


class _Tracer:
    """The event loop that handles each stop of the subject's threads, and resumes them.

    Calls that change the directory are *exclusive*: they run one at a time, so that each change can
    be attributed to one call. Flushes overlap freely with other calls.
    """

    def __init__(
        self, pid: int, channel: Channel, terminal: Terminal, builder: TraceBuilder
    ) -> None:
        self._pid = pid
        self._channel = channel
        self._terminal = terminal
        self._builder = builder
        self._observer = Observer(builder)
        #: The threads of the subject and of all its children.
        self._threads = {pid}
        #: The watched calls that have started and not yet returned, by thread.
        self._running: dict[int, Watch] = {}
        #: The thread whose exclusive call is running, and the threads that wait to make theirs.
        self._exclusive_thread: int | None = None
        self._queue: deque[int] = deque()
        self._finished = False
        self._alive_at_s = time.monotonic()

    def follow(self, timeout_s: float) -> None:
        """Let the subject start, and return once it has finished."""
        # Each stop raises SIGCHLD, which writes to this pipe and so ends the poll below.
        wakeup_reader, wakeup_writer = os.pipe2(os.O_NONBLOCK)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        signal.set_wakeup_fd(wakeup_writer, warn_on_full_buffer=False)
        self._channel.send(None)
        limit_s = timeout_s * MOST_TIMEOUTS
        deadline_s = time.monotonic() + limit_s
        while not self._finished or self._exclusive_thread is not None:
            thread_id, status = os.waitpid(-1, os.WNOHANG | ptrace.WAIT_ALL)
            sources = [wakeup_reader, self._terminal.reading_end, self._channel.fileno()]
            ready = readable(sources, 0 if thread_id else _POLL_S)
            if wakeup_reader in ready:
                os.read(wakeup_reader, _PIPE_BYTES)
            self._drain()
            if self._channel.fileno() in ready:
                if error := self._channel.receive():
                    raise error
                self._finished = True
            if thread_id:
                self._handle(thread_id, status)
            if time.monotonic() - self._alive_at_s > timeout_s:
                raise ChildError(f"hung for {timeout_s:.3g} s")
            if time.monotonic() > deadline_s:
                raise ChildError(f"was still running after {limit_s:.3g} s")
        self._drain()
        self._observer.mappings.record_stores(self._threads)
        self._observer.rings.check_polled()

    def _drain(self) -> None:
        if printed := self._terminal.drain():
            self._builder.output += printed
            self._alive_at_s = time.monotonic()
        if self._terminal.overflowed:
            unmodelled(f"it prints more than {MOST_OUTPUT_BYTES // MIB} MiB")

    def _handle(self, thread_id: int, status: int) -> None:
        # A stopped thread may be killed at any time. Its death then arrives as the next event.
        with suppress(ProcessLookupError):
            if os.WIFSTOPPED(status):
                self._stopped(thread_id, os.WSTOPSIG(status), ptrace.stop_event(status))
            else:
                self._ended(thread_id, os.waitstatus_to_exitcode(status))
        while self._queue and self._exclusive_thread is None:
            with suppress(ProcessLookupError):
                self._enter(self._queue.popleft())

    def _stopped(self, thread_id: int, signal_number: int, event: int) -> None:
        if event == ptrace.EVENT_SECCOMP:
            self._enter(thread_id)
        elif event in ptrace.EVENTS_OF_NEW_THREADS:
            # A child has its parent's mappings from now on, though its own first stop may come later.
            self._threads.add(ptrace.new_thread(thread_id))
            ptrace.resume(thread_id)
        elif signal_number == ptrace.RETURNED:
            self._leave(thread_id)
        elif event == ptrace.EVENT_STOP and signal_number in _GROUP_STOPS:
            ptrace.resume(thread_id, ptrace.LISTEN)
        else:
            ptrace.resume(thread_id, ptrace.CONTINUE, 0 if event else signal_number)

    def _enter(self, thread_id: int) -> None:
        """Handle a thread that is about to make a call. After the run's end, it stays stopped."""
        if self._finished:
            return
        call = ptrace.stopped_call(thread_id)
        self._observer.mappings.record_stores(self._threads)
        try:
            watch = self._observer.watch(call) if call else None
        except OSError:
            # If the error came from the thread's being killed, this raises ProcessLookupError.
            ptrace.stopped_call(thread_id)
            raise
        if watch is None:
            ptrace.resume(thread_id)
            return
        if watch.exclusive and self._exclusive_thread is not None:
            self._queue.append(thread_id)
            return
        if watch.exclusive:
            self._builder.add_output()
            self._exclusive_thread = thread_id
        self._running[thread_id] = watch
        ptrace.resume(thread_id, ptrace.UNTIL_RETURN)

    def _leave(self, thread_id: int) -> None:
        """Handle a thread whose watched call has returned, and record the call if it succeeded."""
        result = ptrace.result(thread_id)
        if (watch := self._release(thread_id)) and result >= 0:
            self._builder.source = source_of(thread_id)
            watch.record(result)
            self._builder.source = None
            self._alive_at_s = time.monotonic()
        ptrace.resume(thread_id)

    def _ended(self, thread_id: int, code: int) -> None:
        self._release(thread_id)
        self._threads.discard(thread_id)
        if thread_id == self._pid:
            raise ChildError(describe_exit(code))

    def _release(self, thread_id: int) -> Watch | None:
        if self._exclusive_thread == thread_id:
            self._exclusive_thread = None
        return self._running.pop(thread_id, None)
