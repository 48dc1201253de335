"""Boots guests: user-mode Linux kernels, each an ordinary process, that run one module of ``guest/``."""

import os
import platform
import socket
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from types import ModuleType

from durabench.records.errors import UntestableError
from durabench.records.sizes import MIB
from durabench.storage.mounts.daemons import START_WAIT_S, Daemon, Network, daemon, program_path
from durabench.storage.mounts.nfs.guest import client, machine, server
from durabench.system.processes.children import readable

KERNEL, PACKAGE = "linux.uml", "user-mode-linux"
MEMORY_BYTES = 256 * MIB

#: A kernel's helper processes would outlive it, but not its PID namespace. With its addresses
#: randomised, it would add up to a GiB to its memory.
_LAUNCHER = ("unshare", "--pid", "--fork", "--kill-child", "setarch", "--addr-no-randomize")
_HOST_AS_ROOT = ("root=/dev/root", "rootfstype=hostfs", "rootflags=/", "ro")
#: These skip the benchmarks and devices that would take five sixths of each boot.
_FAST_BOOT = (
    "initcall_blacklist=raid6_select_algo,init_btrfs_fs,init_zswap",
    "pty.legacy_count=0",
    "lpj=5000000",
)
_FRAME_BYTES = 9000
#: Both ends have this one, since an interface without ARP sends each frame to its own address.
_HARDWARE_ADDRESS = "02:00:00:00:00:01"


@dataclass(frozen=True)
class Guest:
    """A running guest, and the host's end of its console."""

    daemon: Daemon
    console: socket.socket

    def wait_until_done(self, wait_s: float = START_WAIT_S) -> None:
        """Wait until it has booted, or has done what it was last told."""
        self.daemon.wait_until(self._said_done, wait_s)

    def _said_done(self) -> bool:
        # A guest that has hung up is about to end, which is what the caller reports.
        with suppress(ConnectionError):
            if readable([self.console.fileno()], 0):
                return self.console.recv(1) == machine.DONE
        return False

    def tell(self, command: str, wait_s: float = START_WAIT_S) -> None:
        with suppress(ConnectionError):
            self.console.sendall(f"{command}\n".encode())
        self.wait_until_done(wait_s)

    def check_alive(self) -> None:
        if self.daemon.child.exited():
            raise self.daemon.failure("ended")


@dataclass(frozen=True)
class GuestSpec:
    """A guest that can be booted again and again."""

    name: str
    #: The module whose ``serve`` it runs, and what that finds in ``sys.argv``.
    program: ModuleType
    arguments: Sequence[str]
    #: The kernel's argument for its disk or its mailbox, with a path from its folder.
    device: str
    #: Its end of the link, on which a datagram is an Ethernet frame.
    link: socket.socket
    #: A tmpfs, on which it gets a folder for its memory and its log.
    memory: Path

    @contextmanager
    def booting(self, network: Network) -> Iterator[Guest]:
        """Boot the guest, and kill it when the block ends."""
        ours, theirs = socket.socketpair()
        descriptors = (theirs.fileno(), self.link.fileno())
        with ours, theirs, TemporaryDirectory(dir=self.memory) as folder:
            command, variables = self._command(*descriptors), {"TMPDIR": folder}
            with daemon(command, network, Path(folder), variables, descriptors) as running:
                theirs.close()
                yield Guest(replace(running, name=self.name), ours)

    def discard_frames(self) -> None:
        """What was sent to a machine that was off is lost."""
        with suppress(BlockingIOError):
            while True:
                self.link.recv(1, socket.MSG_DONTWAIT)

    def _command(self, console: int, link: int) -> list[str]:
        module = self.program.__name__.rpartition(".")[2]
        variables = {"PYTHONPATH": str(Path(__file__).parent), "LC_ALL": "C"}
        variables |= {name: os.environ[name] for name in ("LD_LIBRARY_PATH",) if name in os.environ}
        interface = f"transport=fd,fd={link},mac={_HARDWARE_ADDRESS},mtu={_FRAME_BYTES}"
        return [
            *_LAUNCHER,
            program_path(KERNEL) or KERNEL,
            f"mem={MEMORY_BYTES // MIB}M",
            *_HOST_AS_ROOT,
            *_FAST_BOOT,
            *("uml_dir=.", "umid=guest", "loglevel=1", "console=tty0"),
            *("con=null", "con0=null,fd:1", f"con1=fd:{console}"),
            f"{machine.INTERFACE}:{interface}",
            self.device,
            *(f'{name}="{value}"' for name, value in variables.items()),
            f'init="{os.path.realpath(sys.executable)}"',
            *("--", "-S", "-P", "-c"),
            f'"from guest import machine, {module} as it; machine.run(it.KERNEL_MODULE, it.serve)"',
            *self.arguments,
        ]


class Machine:
    """One guest after another, of the same kind.

    A machine that was restarted once will be again, so from then on the next guest boots ahead of need.
    """

    def __init__(self, spec: GuestSpec, network: Network) -> None:
        self._spec, self._network = spec, network
        self._life, self._next_life = ExitStack(), ExitStack()
        self._next: Guest | None = None
        self._has_run = False

    def restart(self) -> Guest:
        """Kill the guest that is running, if any, and return a new one that is ready."""
        self._life.close()
        guest, self._next = self.boot_ahead(), None
        self._life = self._next_life.pop_all()
        guest.wait_until_done()
        self._spec.discard_frames()
        guest.tell("")
        if self._has_run:
            self.boot_ahead()
        self._has_run = True
        return guest

    def boot_ahead(self) -> Guest:
        if self._next is None:
            self._next = self._next_life.enter_context(self._spec.booting(self._network))
        return self._next

    def close(self) -> None:
        with self._life:
            self._next_life.close()


def check_bootable() -> None:
    """Raise ``UntestableError`` if this machine could not boot a guest that has NFS."""
    if platform.machine() != "x86_64":
        raise UntestableError(
            f"NFS runs in user-mode Linux, which needs x86-64, and this is {platform.machine()}.",
            "Run it on an x86-64 machine, or choose another --fs.",
        )
    listings = [path.read_text() for path in Path(machine.MODULES).glob("*/modules.dep")]
    for module in (server.KERNEL_MODULE, client.KERNEL_MODULE):
        if not any(f"/{module}.ko:" in listing for listing in listings):
            raise UntestableError(
                f"User-mode Linux has no {module} module in {machine.MODULES}.",
                f"Install Debian's {PACKAGE}.",
            )
