"""The server guest, which exports an ext4 disk with the kernel's nfsd and then obeys the host.

It tells the kernel directly what ``exportfs``, ``rpc.mountd`` and ``rpc.nfsd`` would. Installing those
would start an NFS service on the user's machine.
"""

import _thread
import os
import select
import sys
import time

from . import machine
from .outage import Outage

KERNEL_MODULE = "nfsd"
#: The host's commands. Each is one line, and ``DROP_LINK`` is followed by a number of seconds.
FLUSH, COMMIT, EVICT, DROP_LINK = "flush", "commit", "evict", "drop"

_DISK, _NFSD, _PIPES = "/dev/disk", "/proc/fs/nfsd", "/dev/pipes"
_EXPORT, _NEIGHBOUR = f"{_DISK}/export", f"{_DISK}/neighbour"
#: The journal is committed when something asks for that, and never by its timer.
_DISK_OPTIONS = "commit=1000000,noinit_itable"
_THREADS = 4
_NEVER = 2**31 - 1
#: These are ``NFSEXP_*`` of <linux/nfsd/export.h>.
_ASYNC, _NO_SUBTREE_CHECK, _HAS_FSID = 0x10, 0x400, 0x2000
_NOBODY = 65534
_MESSAGE_BYTES = 4096
_POLL_S = 0.01


def _keep_no_records_of_clients() -> None:
    """Stand in for ``nfsdcld``, whose absence nfsd would take a second to be sure of.

    A request that is sent back unchanged means success, and that no client has state to reclaim. So
    the server skips its grace period.
    """
    while not os.path.exists(path := f"{_PIPES}/nfsd/cld"):
        time.sleep(_POLL_S)
    pipe = os.open(path, os.O_RDWR)
    while select.select([pipe], [], []):
        if request := os.read(pipe, _MESSAGE_BYTES):
            os.write(pipe, request)


def _start_nfsd(asynchronous: bool) -> None:
    machine.mount("nfsd", "nfsd", _NFSD)
    machine.mount("rpc_pipefs", "rpc_pipefs", _PIPES)
    _thread.start_new_thread(_keep_no_records_of_clients, ())
    flags = _NO_SUBTREE_CHECK | _HAS_FSID | (_ASYNC if asynchronous else 0)
    # They name the client, export the folder to it with fsid=0, and make that its root.
    for cache, entry in {
        "auth.unix.ip": f"nfsd {machine.CLIENT_ADDRESS} {_NEVER} client",
        "nfsd.export": f"client {_EXPORT} {_NEVER} {flags} {_NOBODY} {_NOBODY} 0",
        "nfsd.fh": rf"client 1 \x00000000 {_NEVER} {_EXPORT}",
    }.items():
        machine.tell_kernel(f"/proc/net/rpc/{cache}/channel", entry)
    machine.tell_kernel(f"{_NFSD}/versions", "-3 +4")
    # Left to itself, nfsd would take a smaller size than a real server does, for want of memory.
    machine.tell_kernel(f"{_NFSD}/max_block_size", str(2**20))
    machine.tell_kernel(f"{_NFSD}/portlist", "tcp 2049")
    machine.tell_kernel(f"{_NFSD}/threads", str(_THREADS))


def _obey(console: int, neighbour: int) -> None:
    outage: Outage | None = None
    commands = open(console, "rb", closefd=False)  # noqa: SIM115
    while True:
        if outage and outage.last(console):
            outage = None
        command, _, argument = commands.readline().decode().strip().partition(" ")
        if command == FLUSH:
            machine.checked(machine.LIBC.syncfs(neighbour))
        elif command == COMMIT:
            os.write(neighbour, b".")
            os.fsync(neighbour)
        elif command == EVICT:
            machine.tell_kernel("/proc/sys/vm/drop_caches", "3")
        elif command == DROP_LINK:
            outage = Outage(float(argument))
        else:
            raise ValueError(f"{command!r} is not a command")
        os.write(console, machine.DONE)


def serve(console: int) -> None:
    machine.mount("ext4", machine.DISK_DEVICE, _DISK, _DISK_OPTIONS)
    os.makedirs(_EXPORT, 0o755, exist_ok=True)
    neighbour = os.open(_NEIGHBOUR, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
    machine.checked(machine.LIBC.syncfs(neighbour))
    _start_nfsd(asynchronous="async" in sys.argv)
    # nfsd takes a client that it last heard from in second 0 of its uptime for one that has expired.
    time.sleep(max(1 - time.monotonic(), 0))
    machine.set_address(machine.SERVER_ADDRESS)
    os.write(console, machine.DONE)
    _obey(console, neighbour)
