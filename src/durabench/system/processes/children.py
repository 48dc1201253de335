"""Forked children that can be killed whole, and that are waited for only so long.

Forking is what makes a fresh process cost milliseconds with torch already imported. It is safe as
long as the parent runs no threads of its own.
"""

import ctypes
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

_T = TypeVar("_T")
_LENGTH = struct.Struct("<Q")
_LIBC = ctypes.CDLL(None)
_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
_OMP_PAUSE_SOFT = 1
_EXIT_WAIT_S = 120.0
_POLL_S = 0.05
_STOP_SIGNALS = {signal.SIGINT, signal.SIGTERM, signal.SIGHUP}


class ChildError(Exception):
    """The child raised, died or hung. The text completes a sentence that starts with its name."""


def time_limit_s(size_bytes: int) -> float:
    """How long one save or load may take before it counts as hung: it allows for 10 MB/s."""
    return 20 + size_bytes / 10e6


def describe(error: BaseException) -> str:
    """An exception on one line."""
    text = " ".join(str(error).split())[:300]
    return f"{type(error).__name__}: {text}" if text else type(error).__name__


class Channel:
    """Messages between a parent and its child.

    Sends with ``sendto``, which no engine watches, so a message never counts as a file operation.
    """

    def __init__(self, end: socket.socket) -> None:
        self.socket = end

    def fileno(self) -> int:
        return self.socket.fileno()

    def send(self, message: object) -> None:
        data = pickle.dumps(message)
        self.socket.sendall(_LENGTH.pack(len(data)) + data)

    def receive(self) -> Any:
        """The next message. Raises ``EOFError`` once the other side has gone."""
        (length,) = _LENGTH.unpack(self._read(_LENGTH.size))
        return pickle.loads(self._read(length))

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
    def __init__(self, error: BaseException) -> None:
        self.ours = error if isinstance(error, BadInputError | UntestableError) else None
        self.text = describe(error)


def readable(descriptors: list[int], timeout_s: float) -> dict[int, int]:
    """The poll events of those that can be read, or that were hung up."""
    poller = select.poll()
    for descriptor in descriptors:
        poller.register(descriptor, select.POLLIN)
    return dict(poller.poll(max(timeout_s, 0) * 1000))


@contextmanager
def uninterrupted() -> Iterator[None]:
    """Holds back Ctrl-C and SIGTERM until the block ends, so that a clean-up is never half done."""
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
        self._status: int | None = None

    def receive(self, timeout_s: float) -> Any:
        """The next message, or a ``ChildError``. Our own two errors cross over as they are."""
        deadline_s = time.monotonic() + timeout_s
        # Its own children may hold the channel open, so silence does not show that it lives.
        while not readable([self.channel.fileno()], min(_POLL_S, timeout_s)):
            if self.exited() and not readable([self.channel.fileno()], 0):
                raise self._died()
            if time.monotonic() > deadline_s:
                raise ChildError(f"hung for {timeout_s:.3g} s")
        try:
            message = self.channel.receive()
        except (EOFError, TimeoutError):
            raise self._died() from None
        if isinstance(message, _Raised):
            raise message.ours or ChildError(f"raised {message.text}")
        return message

    def exited(self) -> bool:
        """Whether it has ended. It is left unreaped, so that its id cannot yet be reused."""
        if self._status is not None:
            return True
        return bool(psutil.Process(self.pid).status() == psutil.STATUS_ZOMBIE)

    def kill(self) -> None:
        """SIGKILLs it and all that it started, and waits until none of them can write any more."""
        if self._status is not None:
            return
        with uninterrupted():
            # Frozen first, so that no part of it can react to the death of another.
            self._signal_group(signal.SIGSTOP)
            family = [] if _newest_pid() == self.pid else _descendants(self.pid)
            self._signal_group(signal.SIGKILL)
            for pid in (self.pid, *family):
                with suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
            deadline_s = time.monotonic() + _EXIT_WAIT_S
            pause_s = 0.0002
            while time.monotonic() < deadline_s:
                if self._status is None:
                    pid, status = os.waitpid(self.pid, os.WNOHANG)
                    self._status = status if pid else None
                if self._status is not None and not any(map(_running, family)):
                    return
                time.sleep(pause_s)
                pause_s = min(pause_s * 1.1, _POLL_S)

    def _signal_group(self, number: int) -> None:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self.pid, number)

    def _died(self) -> ChildError:
        self.kill()
        code = os.waitstatus_to_exitcode(self._status or 0)
        if code < 0:
            return ChildError(f"died of signal {-code} ({signal.strsignal(-code)})")
        return ChildError(f"exited with status {code}")


def _newest_pid() -> int | None:
    """A process that is still the newest has started none, which saves reading all of /proc."""
    with suppress(OSError, ValueError), open("/proc/sys/kernel/ns_last_pid", "rb") as file:
        return int(file.read())
    return None


def _descendants(pid: int) -> list[int]:
    """Those that left the process group too."""
    try:
        return [child.pid for child in psutil.Process(pid).children(recursive=True)]
    except psutil.Error:
        return []


def _running(pid: int) -> bool:
    try:
        process = psutil.Process(pid)
        return bool(process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1)
    except psutil.Error:
        return False


def adopt_orphans() -> None:
    """A daemon that this process starts then stays its descendant, to be waited for or killed."""
    if sys.platform == "linux":
        _LIBC.prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def _become_child(body: Callable[[Channel], object], channel: Channel, parent: int) -> NoReturn:
    status = 1
    try:
        os.setsid()
        if sys.platform == "linux":
            _LIBC.prctl(_PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0)
        adopt_orphans()
        if os.getppid() != parent:
            os._exit(1)
        for number in _STOP_SIGNALS:
            signal.signal(number, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, _STOP_SIGNALS)
        _silence()
        body(channel)
        status = 0
    except BaseException as error:
        traceback.print_exc()
        channel.send(_Raised(error))
    finally:
        os._exit(status)


def _stop_openmp_workers() -> None:
    """They do not survive a fork, and the child's first parallel operation would wait for them."""
    if pause := getattr(_LIBC, "omp_pause_resource_all", None):
        pause(_OMP_PAUSE_SOFT)


def _silence() -> None:
    """Crashed libraries are noisy. ``DURABENCH_DEBUG=1`` lets their output through."""
    null = os.open(os.devnull, os.O_RDWR)
    for descriptor in (0,) if os.environ.get("DURABENCH_DEBUG") else (0, 1, 2):
        os.dup2(null, descriptor)
    os.close(null)
    sys.stdout, sys.stderr = (open(n, "w", buffering=1, closefd=False) for n in (1, 2))  # noqa: SIM115


@contextmanager
def forked(body: Callable[[Channel], object]) -> Iterator[Child]:
    """Runs ``body`` in a child, which is dead by the time the block ends."""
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
    """What ``function`` returns in a fresh child, or a ``ChildError``."""
    with forked(lambda channel: channel.send(function())) as child:
        result: _T = child.receive(timeout_s)
        return result
