"""Runs a subject under ptrace, and records what it does to the directory.

Sees: native code, threads and children.
Leaves out: stores through mmap, io_uring and Linux AIO, which the caller finds by comparison.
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
from durabench.records.sizes import MIB
from durabench.system.processes.children import Channel, ChildError, call_forked, describe, readable
from durabench.system.syscalls import ptrace
from durabench.system.syscalls.interceptor import raw_terminal

#: A subject that never falls silent is stopped after this many of its time limits.
_MOST_TIMEOUTS = 10
_MOST_OUTPUT_BYTES = 64 * MIB
_GROUP_STOPS = (signal.SIGSTOP, signal.SIGTSTP, signal.SIGTTIN, signal.SIGTTOU)


def record(run: Callable[[int], None], root: Path, data: Path, timeout_s: float) -> CallTrace:
    """What ``run``, given its output descriptor, does under ``root``. Its bytes go to ``data``.

    Raises ``ChildError`` if it raises, dies or hangs. Nothing that it started is left running.
    """
    ptrace.check_platform()
    # A tracer waits for any child at all, so it must be a process with no others.
    result = call_forked(
        lambda: _trace(run, root, data, timeout_s), timeout_s * (_MOST_TIMEOUTS + 1) + 60
    )
    if isinstance(result, ChildError):
        raise result
    return result


def _trace(
    run: Callable[[int], None], root: Path, data: Path, timeout_s: float
) -> CallTrace | ChildError:
    ptrace.become_traceable()
    try:
        with data.open("wb") as data_file:
            terminal, output = raw_terminal()
            ours, theirs = map(Channel, socket.socketpair())
            pid = os.fork()
            if pid == 0:
                os.close(terminal)
                data_file.close()
                ours.socket.close()
                _be_subject(run, output, theirs)
            ptrace.seize(pid)
            ledger = TraceBuilder(os.path.realpath(root), data_file)
            _Tracer(pid, ours, terminal, ledger).follow(timeout_s)
            return ledger.trace()
    except ChildError as error:
        return error
    except OSError as error:
        unmodelled(f"recording it failed ({error.strerror})")


def _be_subject(run: Callable[[int], None], output: int, channel: Channel) -> NoReturn:
    try:
        os.setsid()
        channel.receive()
        ptrace.install_filter()
        run(output)
        channel.send(None)
    except (BadInputError, UntestableError) as error:
        channel.send(error)
    except BaseException as error:
        channel.send(ChildError(f"raised {describe(error)}"))
    finally:
        # Exiting would cut short a call that one of its threads is making. The tracer ends it.
        with suppress(BaseException):
            channel.receive()
        os._exit(1)


class _Tracer:
    def __init__(self, pid: int, channel: Channel, terminal: int, ledger: TraceBuilder) -> None:
        self._pid = pid
        self._channel = channel
        self._terminal = terminal
        self._ledger = ledger
        self._observer = Observer(ledger)
        self._running: dict[int, Watch] = {}
        #: The thread whose exclusive call is running, and those that wait their turn.
        self._holder: int | None = None
        self._queue: deque[int] = deque()
        self._finished = False
        self._output_bytes = 0
        self._alive_at_s = time.monotonic()

    def follow(self, timeout_s: float) -> None:
        """Lets the subject start, and returns once it has finished."""
        woken, wake = os.pipe2(os.O_NONBLOCK)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        signal.set_wakeup_fd(wake, warn_on_full_buffer=False)
        os.set_blocking(self._terminal, False)
        self._channel.send(None)
        limit_s = timeout_s * _MOST_TIMEOUTS
        deadline_s = time.monotonic() + limit_s
        while not self._finished or self._holder is not None:
            thread_id, status = os.waitpid(-1, os.WNOHANG | ptrace.WAIT_ALL)
            sources = [woken, self._terminal, self._channel.fileno()]
            ready = readable(sources, 0 if thread_id else 0.05)
            if woken in ready:
                os.read(woken, 1 << 16)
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

    def _drain(self) -> None:
        with suppress(BlockingIOError):
            while data := os.read(self._terminal, 1 << 16):
                self._ledger.output += data
                self._output_bytes += len(data)
                self._alive_at_s = time.monotonic()
                if self._output_bytes > _MOST_OUTPUT_BYTES:
                    unmodelled(f"it prints more than {_MOST_OUTPUT_BYTES // MIB} MiB")

    def _handle(self, thread_id: int, status: int) -> None:
        # A thread that is killed while it is stopped reports its death next.
        with suppress(ProcessLookupError):
            if os.WIFSTOPPED(status):
                self._stopped(thread_id, os.WSTOPSIG(status), status >> 16)
            else:
                self._ended(thread_id, os.waitstatus_to_exitcode(status))
        while self._queue and self._holder is None:
            with suppress(ProcessLookupError):
                self._enter(self._queue.popleft())

    def _stopped(self, thread_id: int, signal_number: int, event: int) -> None:
        if event == ptrace.EVENT_SECCOMP:
            self._enter(thread_id)
        elif signal_number == ptrace.RETURNED:
            self._leave(thread_id)
        elif event == ptrace.EVENT_STOP and signal_number in _GROUP_STOPS:
            ptrace.resume(thread_id, ptrace.LISTEN)
        else:
            ptrace.resume(thread_id, ptrace.CONTINUE, 0 if event else signal_number)

    def _enter(self, thread_id: int) -> None:
        if self._finished:
            return
        call = ptrace.stopped_call(thread_id)
        try:
            watch = self._observer.watch(call) if call else None
        except OSError:
            # Raises ProcessLookupError if the cause is that it has just been killed.
            ptrace.stopped_call(thread_id)
            raise
        if watch is None:
            ptrace.resume(thread_id)
            return
        if watch.exclusive and self._holder is not None:
            self._queue.append(thread_id)
            return
        if watch.exclusive:
            self._ledger.add_output()
            self._holder = thread_id
        self._running[thread_id] = watch
        ptrace.resume(thread_id, ptrace.UNTIL_RETURN)

    def _leave(self, thread_id: int) -> None:
        result = ptrace.result(thread_id)
        if (watch := self._release(thread_id)) and result >= 0:
            watch.record(result)
            self._alive_at_s = time.monotonic()
        ptrace.resume(thread_id)

    def _ended(self, thread_id: int, code: int) -> None:
        self._release(thread_id)
        if thread_id == self._pid and code < 0:
            raise ChildError(f"died of signal {-code} ({signal.strsignal(-code)})")
        if thread_id == self._pid:
            raise ChildError(f"exited with status {code}")

    def _release(self, thread_id: int) -> Watch | None:
        if self._holder == thread_id:
            self._holder = None
        return self._running.pop(thread_id, None)
