"""Runs servers and mount daemons, in a network namespace that has only a loopback interface.

Nothing in that namespace can reach another host, and no other program can reach what listens there.
Each daemon is a child that dies with durabench, even after a SIGKILL.
"""

import fcntl
import http.client
import os
import shutil
import socket
import struct
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path

from durabench.records.errors import UntestableError
from durabench.system.linux.libc import LIBC, checked
from durabench.system.processes import waits
from durabench.system.processes.children import Channel, Child, ChildError, forked, uninterrupted

LOOPBACK = "127.0.0.1"
_OWN_NAMESPACE = "/proc/thread-self/ns/net"
_NEW_NETWORK_NAMESPACE = 0x40000000
_SET_INTERFACE_FLAGS, _UP = 0x8914, 0x1
#: struct ifreq: the interface's name, and its flags.
_INTERFACE_REQUEST = struct.Struct("16sH22x")
#: Debian keeps some servers off an ordinary PATH, and ``make test`` puts others beside Python.
_MORE_FOLDERS = (
    str(Path(sys.executable).parent),
    *("/usr/sbin", "/sbin", "/usr/lib/openssh", "/usr/libexec/openssh", "/usr/lib/ssh"),
)
START_WAIT_S = 60.0
_POLL_S = 0.005
_QUOTED_CHARACTERS = 300


def program_path(name: str) -> str | None:
    return shutil.which(name, path=os.pathsep.join([*os.get_exec_path(), *_MORE_FOLDERS]))


@dataclass(frozen=True)
class Network:
    """A network namespace, which lasts while this descriptor of it is open."""

    descriptor: int

    def enter(self) -> None:
        """Move the calling thread into it."""
        checked(LIBC.setns(self.descriptor, _NEW_NETWORK_NAMESPACE))

    def socket(self, kind: int = socket.SOCK_STREAM) -> socket.socket:
        """Return a new socket that lives in the namespace, while the caller stays outside."""
        with uninterrupted(), open(_OWN_NAMESPACE, "rb") as outside:
            self.enter()
            try:
                return socket.socket(socket.AF_INET, kind)
            finally:
                Network(outside.fileno()).enter()

    def request(self, port: int, method: str, path: str) -> tuple[int, bytes]:
        """Return the status and body of an HTTP server's answer, or status 0 if none listens."""
        with closing(http.client.HTTPConnection(LOOPBACK, port)) as connection:
            connection.sock = self.socket()
            connection.sock.settimeout(START_WAIT_S)
            try:
                connection.sock.connect((LOOPBACK, port))
                connection.request(method, path)
                response = connection.getresponse()
                return response.status, response.read()
            except (OSError, http.client.HTTPException):
                return 0, b""

    def listens(self, port: int) -> bool:
        with self.socket() as client:
            return not client.connect_ex((LOOPBACK, port))


@contextmanager
def private_network() -> Iterator[Network]:
    def make(channel: Channel) -> None:
        checked(LIBC.unshare(_NEW_NETWORK_NAMESPACE))
        with socket.socket() as any_socket:
            fcntl.ioctl(any_socket, _SET_INTERFACE_FLAGS, _INTERFACE_REQUEST.pack(b"lo", _UP))
        channel.send("made")
        channel.send_descriptor(os.open(_OWN_NAMESPACE, os.O_RDONLY))

    with forked(make) as child:
        try:
            child.receive(START_WAIT_S)
        except ChildError as error:
            raise UntestableError(
                f"The process that was to make a network namespace {error}.",
                "Run as root, and give a container --privileged.",
            ) from None
        descriptor = child.channel.receive_descriptor()
    os.set_inheritable(descriptor, False)
    try:
        yield Network(descriptor)
    finally:
        os.close(descriptor)


@dataclass(frozen=True)
class Daemon:
    """A running program, whose output goes to a log."""

    name: str
    child: Child
    log: Path

    def wait_until(self, ready: Callable[[], object], wait_s: float = START_WAIT_S) -> None:
        """Wait until ``ready`` returns true. Raise ``UntestableError`` if the daemon ends first."""
        deadline_s = time.monotonic() + wait_s
        while not ready():
            if self.child.exited():
                raise self.failure("ended")
            if time.monotonic() > deadline_s:
                raise self.failure(f"was not ready after {wait_s:g} s")
            waits.tick()
            time.sleep(_POLL_S)

    def failure(self, what: str) -> UntestableError:
        printed = self.log.read_text(errors="replace") if self.log.exists() else ""
        last = " ".join(printed.replace(str(self.log.parent), "{scratch}").split())
        return UntestableError(
            f"{self.name} {what}: {last[-_QUOTED_CHARACTERS:] or 'it printed nothing'}.",
            "Check the options in --fs, and the free space.",
        )


@contextmanager
def daemon(
    command: Sequence[str],
    network: Network,
    folder: Path,
    environment: Mapping[str, str] | None = None,
    descriptors: Sequence[int] = (),
) -> Iterator[Daemon]:
    """Run a program until the block ends. It inherits ``descriptors``, and none of the user's settings.

    So it cannot come upon real keys, a proxy or a configuration file. Its home is ``folder``.
    """
    name, log = command[0], folder / f"{Path(command[0]).name}.log"
    variables = {"PATH": os.defpath, "HOME": str(folder), "LC_ALL": "C", **(environment or {})}

    def become(channel: Channel) -> None:
        network.enter()
        os.chdir(folder)
        output = os.open(log, os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_APPEND, 0o600)
        os.dup2(output, 1)
        os.dup2(output, 2)
        for descriptor in descriptors:
            os.set_inheritable(descriptor, True)
        os.execve(program_path(name) or name, list(command), variables)

    with forked(become) as child:
        yield Daemon(name, child, log)
