"""Runs a function in a forked child, which can be killed together with all that it started.

Code under test always runs in such a child, and every wait for one has a time limit. A fork gives a
fresh process in milliseconds, with torch already imported. Forking is safe as long as the parent runs
no threads of its own.
"""

import os
import pickle
import select
import signal
import socket
import struct
import sys
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, NoReturn, TypeVar

import psutil

from durabench.records.errors import BadInputError, UntestableError
from durabench.system.linux.libc import LIBC, set_process_option
from durabench.system.processes import waits
from durabench.system.processes.descendants import descendants
from durabench.system.processes.patience import is_held_up
from durabench.system.processes.short_lives import set_up_child
from durabench.system.processes.symptoms import Symptoms, symptoms_of

_T = TypeVar("_T")
_LENGTH = struct.Struct("<Q")
_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
_OMP_PAUSE_SOFT = 1
_EXIT_WAIT_S = 120.0
_POLL_S = 0.05
#: Most children die at once, so the wait for a killed one starts with short pauses, which grow.
_FIRST_PAUSE_S, _PAUSE_GROWTH = 0.0002, 1.1
_LEAST_TIME_LIMIT_S, _SLOWEST_BYTES_PER_S = 20, 10e6
_MOST_ERROR_CHARACTERS = 300
_STOP_SIGNALS = {signal.SIGINT, signal.SIGTERM, signal.SIGHUP}


class ChildError(Exception):
    """A child raised, died or hung. The message completes a sentence such as "The writer ..."."""

    def __init__(self, message: str, symptoms: Symptoms | None = None) -> None:
        super().__init__(message)
        self.symptoms = symptoms or Symptoms()

    def on_rank(self, rank: int) -> "ChildError":
        return ChildError(f"{self} (rank {rank})", self.symptoms)


class ChildRaisedError(ChildError):
    """The child raised an exception, and so neither died nor hung."""


def hung(timeout_s: float, held_up: bool) -> ChildError:
    """Return the error for a child that ran out of time."""
    waiting = f"was still waiting for a core or a disk after its {timeout_s:.3g} s"
    message = waiting if held_up else f"hung for {timeout_s:.3g} s"
    return ChildError(message, Symptoms(hung=True, held_up=held_up))


def time_limit_s(size_bytes: int) -> float:
    """Return how long one save or load of this size may take before it counts as hung."""
    return _LEAST_TIME_LIMIT_S + size_bytes / _SLOWEST_BYTES_PER_S


def describe_exit(code: int) -> str:
    """Say how a process ended, given its exit status or its negated signal number."""
    if code < 0:
        return f"died of signal {-code} ({signal.strsignal(-code)})"
    return f"exited with status {code}"


def describe(error: BaseException) -> str:
    """Describe an exception in one line."""
    text = " ".join(str(error).split())[:_MOST_ERROR_CHARACTERS]
    return f"{type(error).__name__}: {text}" if text else type(error).__name__


class Channel:
    """One end of a connection that carries pickled messages between a parent and its child.

    It sends with ``sendto``, which no engine watches, so a message never counts as a file operation.
    """

    def __init__(self, end: socket.socket) -> None:
        self.socket = end

    def fileno(self) -> int:
        return self.socket.fileno()

    def send(self, message: object) -> None:
        data = pickle.dumps(message)
        self.socket.sendall(_LENGTH.pack(len(data)) + data)

    def receive(self) -> Any:
        """Return the next message. Raises ``EOFError`` once the other side has gone."""
        (length,) = _LENGTH.unpack(self._read(_LENGTH.size))
        return pickle.loads(self._read(length))

    def send_descriptor(self, descriptor: int) -> None:
        """Give the other side its own descriptor for one of this process's open files."""
        socket.send_fds(self.socket, [b"."], [descriptor])

    def receive_descriptor(self) -> int:
        """Return what the other side passed to ``send_descriptor``. Raises ``EOFError`` if it died."""
        _, descriptors, _, _ = socket.recv_fds(self.socket, bufsize=1, maxfds=1)
        if not descriptors:
            raise EOFError
        return descriptors[0]

    def _read(self, length: int) -> bytes:
        data = bytearray()
        while len(data) < length:
            try:
                part = self.socket.recv(length - len(data))
            except ConnectionResetError:
                raise EOFError from None
            if not part:
                raise EOFError
            data += part
        return bytes(data)


class _Raised:
    """The message by which a child reports an exception. Foreign ones may not pickle, so go as text."""

    def __init__(self, error: BaseException) -> None:
        self.error = error if isinstance(error, BadInputError | UntestableError) else None
        self.text = describe(error)
        self.symptoms = symptoms_of(error)


def readable(descriptors: list[int], timeout_s: float) -> dict[int, int]:
    """Wait until a descriptor can be read or is hung up, and return the poll events of each that is."""
    poller = select.poll()
    for descriptor in descriptors:
        poller.register(descriptor, select.POLLIN)
    deadline_s = time.monotonic() + timeout_s
    while True:
        waits.tick()
        left_s = max(deadline_s - time.monotonic(), 0)
        ready = poller.poll(min(left_s, waits.TICK_S) * 1000)
        if ready or left_s <= waits.TICK_S:
            return dict(ready)


@contextmanager
def uninterrupted() -> Iterator[None]:
    """Hold back Ctrl-C and SIGTERM until the block ends, so that a clean-up is never half done."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, _STOP_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


class Child:
    """A running child, which leads its own session and process group."""

    def __init__(self, pid: int, channel: Channel) -> None:
        self.pid = pid
        self.channel = channel
        #: It or a descendant outlived SIGKILL, as a process does that waits for a hung FUSE daemon.
        self.survived = False
        self._status: int | None = None

    def receive(self, timeout_s: float) -> Any:
        """Return the child's next message, or raise ``ChildError`` if it raises, dies or hangs.

        A ``BadInputError`` or ``UntestableError`` in the child is raised here unchanged.
        """
        deadline_s = time.monotonic() + timeout_s
        # The child's own children may hold the channel open, so it can die without hanging up.
        while not readable([self.channel.fileno()], min(_POLL_S, timeout_s)):
            if self.exited() and not readable([self.channel.fileno()], 0):
                raise self._died()
            if time.monotonic() > deadline_s:
                raise hung(timeout_s, is_held_up(self.pid))
        try:
            message = self.channel.receive()
        except (EOFError, TimeoutError):
            raise self._died() from None
        if isinstance(message, _Raised):
            raise message.error or ChildRaisedError(f"raised {message.text}", message.symptoms)
        return message

    def exited(self) -> bool:
        """Return whether the child has ended. It is not reaped, so its id cannot be reused yet."""
        if self._status is not None:
            return True
        return bool(psutil.Process(self.pid).status() == psutil.STATUS_ZOMBIE)

    def kill(self, wait_s: float = _EXIT_WAIT_S) -> None:
        """SIGKILL the child and all its descendants, and wait until none of them can write."""
        if self._status is not None or self.survived:
            return
        with uninterrupted():
            # Stop them all first, so that no process can react to the death of another.
            self._signal_group(signal.SIGSTOP)
            others = descendants(self.pid)
            self._signal_group(signal.SIGKILL)
            for pid in (self.pid, *others):
                with suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
            deadline_s = time.monotonic() + wait_s
            pause_s = _FIRST_PAUSE_S
            while time.monotonic() < deadline_s:
                if self._status is None:
                    pid, status = os.waitpid(self.pid, os.WNOHANG)
                    self._status = status if pid else None
                if self._status is not None and not any(map(_running, others)):
                    return
                time.sleep(pause_s)
                pause_s = min(pause_s * _PAUSE_GROWTH, _POLL_S)
            self.survived = True

    def _signal_group(self, number: int) -> None:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self.pid, number)

    def _died(self) -> ChildError:
        self.kill()
        code = os.waitstatus_to_exitcode(self._status or 0)
        return ChildError(describe_exit(code), Symptoms(killed=code == -signal.SIGKILL))


def _running(pid: int) -> bool:
    """Return whether any thread is left. A process shows as a zombie once its first thread ends."""
    try:
        process = psutil.Process(pid)
        return bool(process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1)
    except psutil.Error:
        return False


def adopt_orphans() -> None:
    """Become the parent of any descendant whose own parent exits, so as to wait for it or kill it."""
    if sys.platform == "linux":
        set_process_option(_PR_SET_CHILD_SUBREAPER, 1)


def _become_child(body: Callable[[Channel], object], channel: Channel, parent: int) -> NoReturn:
    status = 1
    try:
        os.setsid()
        if sys.platform == "linux":
            set_process_option(_PR_SET_PDEATHSIG, signal.SIGKILL)
        adopt_orphans()
        # The parent may have died before the child asked to be killed along with it.
        if os.getppid() != parent:
            os._exit(1)
        for number in _STOP_SIGNALS:
            signal.signal(number, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, _STOP_SIGNALS)
        set_up_child()
        _silence()
        _avoid_lost_openmp_workers()
        body(channel)
        status = 0
    except BaseException as error:
        traceback.print_exc()
        channel.send(_Raised(error))
    finally:
        os._exit(status)


def _stop_openmp_workers() -> None:
    """End OpenMP's worker threads before a fork.

    Threads do not survive a fork, so the child's first parallel operation would wait for ever.
    """
    if pause := getattr(LIBC, "omp_pause_resource_all", None):
        pause(_OMP_PAUSE_SOFT)


def _avoid_lost_openmp_workers() -> None:
    """Keep torch to one thread in a child whose parent had no way to end OpenMP's workers.

    The OpenMP library that comes with torch 2.6 is too old to have that call.
    """
    if (torch := sys.modules.get("torch")) and not hasattr(LIBC, "omp_pause_resource_all"):
        torch.set_num_threads(1)


def _silence() -> None:
    """Discard the child's output, since crashed libraries are noisy. ``DURABENCH_DEBUG=1`` keeps it."""
    null = os.open(os.devnull, os.O_RDWR)
    for descriptor in (0,) if os.environ.get("DURABENCH_DEBUG") else (0, 1, 2):
        os.dup2(null, descriptor)
    os.close(null)
    sys.stdout, sys.stderr = (open(n, "w", buffering=1, closefd=False) for n in (1, 2))  # noqa: SIM115


@contextmanager
def forked(body: Callable[[Channel], object]) -> Iterator[Child]:
    """Run ``body`` in a child, which is dead by the time the block ends."""
    ours, theirs = socket.socketpair()
    ours.settimeout(_EXIT_WAIT_S)
    parent = os.getpid()
    child = None
    try:
        with uninterrupted(), theirs:
            _stop_openmp_workers()
            pid = os.fork()
            if pid == 0:
                ours.close()
                _become_child(body, Channel(theirs), parent)
            child = Child(pid, Channel(ours))
        yield child
    finally:
        if child:
            child.kill()
        ours.close()


def call_forked(function: Callable[[], _T], timeout_s: float) -> _T:
    """Call ``function`` in a new child and return its result, or raise ``ChildError``."""
    with forked(lambda channel: channel.send(function())) as child:
        result: _T = child.receive(timeout_s)
        return result
