"""The kernel's own NFS 4.2 client and server, each in a guest of user-mode Linux.

The host's kernel needs no NFS, and a guest can be killed with all that it had in memory. The saver
stays on the host, and a FUSE mount, the *bridge*, carries each of its calls into the client guest.
"""

from durabench.records.errors import BadInputError
from durabench.records.names import quoted
from durabench.records.sizes import GIB
from durabench.storage.mounts.nfs import guests, kernels
from durabench.storage.mounts.service import ServiceKind
from durabench.system.linux.fuse_device import check_fuse

__all__ = ["NFS"]


def _parse_options(options: tuple[str, ...]) -> tuple[str, ...]:
    """The export's mode is always spelled out, and ``hard``, which is the default, never is."""
    for option in options:
        if option not in ("sync", "async", "hard", "soft"):
            raise BadInputError(
                f"nfs has no option {quoted(option)}. Give sync or async for the export, "
                "and hard or soft for the client, as in nfs:async,soft."
            )
    for first, second in (("sync", "async"), ("hard", "soft")):
        if first in options and second in options:
            raise BadInputError(f"nfs cannot be both {first} and {second}. Leave one out.")
    export = "async" if "async" in options else "sync"
    return (export, "soft") if "soft" in options else (export,)


def _check() -> None:
    kernels.check_bootable()
    check_fuse()


NFS = ServiceKind(
    name="nfs",
    summary="the Linux NFS 4.2 client and server, in user-mode Linux",
    programs={
        kernels.KERNEL: kernels.PACKAGE,
        "mkfs.ext4": guests.DISK.row.package,
        "unshare": "util-linux",
        "setarch": "util-linux",
    },
    parse_options=_parse_options,
    start=guests.start,
    client_remedy="Flush or close each file, and check the result, before the save returns.",
    server_remedy="Export with sync. An async export acknowledges flushes that it has not made.",
    check=_check,
    timing_caveat="Times through user-mode Linux and its bridge are no measure of real NFS.",
    # The client and the server each have a spare guest booted, and a guest has 256 MiB.
    memory_bytes=GIB,
)
