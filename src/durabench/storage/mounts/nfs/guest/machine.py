"""What both guests do to set themselves up, and what they agree on with the host.

A guest's root is the host's own, read-only. It mounts its filesystems under its own ``/dev``, where
they cannot hide the Python that it runs.
"""

from __future__ import annotations

import _socket
import ctypes
import fcntl
import os
import struct
import termios

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

MODULES = "/usr/lib/uml/modules"
SERVER_ADDRESS, CLIENT_ADDRESS, NO_ADDRESS = "192.0.2.1", "192.0.2.2", "0.0.0.0"
INTERFACE, DISK_DEVICE, MAILBOX_DEVICE = "vec0", "/dev/ubda", "/dev/mmapper"
#: The guest sends this on its console when it is ready, and after each thing that it was asked to do.
DONE = b"."

LIBC = ctypes.CDLL(None, use_errno=True)

_CONSOLE = "/dev/tty1"
_FINIT_MODULE = 313
_DAY_CENTISECONDS = 24 * 3600 * 100
_POWER_OFF = 0x4321FEDC
_SET_FLAGS, _SET_ADDRESS, _UP, _NO_ARP = 0x8914, 0x8916, 0x1, 0x80


def checked(result: int, subject: str | None = None) -> int:
    """Return the result of a C call, or raise ``OSError`` from ``errno`` if it is negative."""
    if result < 0:
        number = ctypes.get_errno()
        raise OSError(number, os.strerror(number), subject)
    return result


def mount(kind: str, source: str, point: str, options: str = "") -> None:
    os.makedirs(point, exist_ok=True)
    checked(LIBC.mount(source.encode(), point.encode(), kind.encode(), 0, options.encode()), point)


def tell_kernel(path: str, line: str) -> None:
    with open(path, "wb", buffering=0) as file:
        file.write(f"{line}\n".encode())


def _load_module(name: str) -> None:
    """Load a module of the guest's kernel, after those that it needs."""
    folder = f"{MODULES}/{os.uname().release}"
    with open(f"{folder}/modules.dep") as file:
        listing = file.read()
    at = listing.index(f"/{name}.ko:")
    line = listing[listing.rfind("\n", 0, at) + 1 : listing.index("\n", at)]
    for module in reversed(line.replace(":", "").split()):
        with open(f"{folder}/{module}", "rb") as code:
            checked(LIBC.syscall(_FINIT_MODULE, code.fileno(), b"", 0), module)


def set_address(address: str) -> None:
    """Give the guest's one interface an address. With ``NO_ADDRESS`` it drops all that arrives."""
    name, packed = INTERFACE.encode(), _socket.inet_aton(address)
    any_socket = _socket.socket()
    try:
        fcntl.ioctl(
            any_socket, _SET_ADDRESS, struct.pack("16sH2x4s16x", name, _socket.AF_INET, packed)
        )
        fcntl.ioctl(any_socket, _SET_FLAGS, struct.pack("16sH22x", name, _UP | _NO_ARP))
    finally:
        any_socket.close()


def _open_console() -> int:
    """Open the line to the host, and make it pass each byte as it is."""
    console = os.open(_CONSOLE, os.O_RDWR | os.O_NOCTTY)
    input_modes, output_modes, local_modes = 0, 1, 3
    settings = termios.tcgetattr(console)
    settings[input_modes] = settings[output_modes] = settings[local_modes] = 0
    termios.tcsetattr(console, termios.TCSANOW, settings)
    return console


def _check_inside_guest() -> None:
    """What follows would change the settings of a real machine, and then power it off."""
    if os.getpid() != 1 or not any(map(os.path.exists, (MAILBOX_DEVICE, DISK_DEVICE))):
        raise SystemExit("This runs only as the first process of user-mode Linux.")


def run(module: str, serve: Callable[[int], None]) -> None:
    """Load a kernel module, wait for an empty line from the host, and call ``serve`` with the console.

    Until that line the guest touches neither the link nor the disk, so it can be booted ahead of need.
    """
    _check_inside_guest()
    try:
        os.umask(0)
        mount("proc", "proc", "/proc")
        # The host's modprobe would only be run in vain.
        tell_kernel("/proc/sys/kernel/modprobe", "")
        # No timer may write anything back, or a verdict would depend on how busy the host was. An
        # interval of 0 would not do: it wakes the flusher at once for a mount's first dirty file.
        tell_kernel("/proc/sys/vm/dirty_writeback_centisecs", str(_DAY_CENTISECONDS))
        _load_module(module)
        console = _open_console()
        os.write(console, DONE)
        os.read(console, 1)
        serve(console)
    except Exception as error:
        print(f"{type(error).__name__}: {error}", flush=True)
    # If the first process ended instead, the kernel's panic would bury that message.
    LIBC.reboot(_POWER_OFF)
