"""The client guest, which mounts the export and then carries out the host's FUSE requests on it.

A request lies in the *mailbox*, a file that both sides have mapped. One byte on the console says that it
is there, and one byte back says that the replies have taken its place.
"""

import mmap
import os
import sys

from . import fuse, machine
from .bridge import Bridge

KERNEL_MODULE = "nfsv4"
#: It holds the largest request or reply, with room to spare for the replies to waiting locks.
MAILBOX_BYTES = 2 * fuse.TRANSFER_BYTES
#: A reply's length comes first, and a length of zero follows the last reply.
NO_MORE_REPLIES = bytes(fuse.LENGTH.size)

_POINT = "/dev/nfs"
_OPTIONS = "vers=4.2,proto=tcp,sec=sys"
#: A soft mount takes minutes to give up, and an outage here lasts a second. So its time limit shrinks too.
_SOFT = "soft,timeo=2,retrans=1"


def serve(console: int) -> None:
    machine.set_address(machine.CLIENT_ADDRESS)
    # Every client has the same name. The server takes a new one for the last one after a reboot, and
    # so drops the dead one's locks and delegations without waiting for its lease to end.
    addresses = f"addr={machine.SERVER_ADDRESS},clientaddr={machine.CLIENT_ADDRESS}"
    recovery = _SOFT if "soft" in sys.argv else "hard"
    machine.mount("nfs4", "server:/", _POINT, f"{_OPTIONS},{addresses},{recovery}")
    bridge = Bridge(_POINT)
    mailbox = memoryview(mmap.mmap(os.open(machine.MAILBOX_DEVICE, os.O_RDWR), MAILBOX_BYTES))
    # The mailbox is device memory to the guest's kernel, which cannot do direct I/O from it.
    request = memoryview(mmap.mmap(-1, MAILBOX_BYTES, mmap.MAP_PRIVATE))
    while os.write(console, machine.DONE) and os.read(console, 1):
        (length,) = fuse.LENGTH.unpack_from(mailbox)
        request[:length] = mailbox[:length]
        at = 0
        for part in (*bridge.answer(request[:length]), NO_MORE_REPLIES):
            mailbox[at : at + len(part)] = part
            at += len(part)
