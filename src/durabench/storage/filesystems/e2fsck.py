"""Repairs an ext4 without a journal after a power cut, as a boot does.

With a journal, the kernel recovers the filesystem while it mounts it. Without one, the disk holds
whichever metadata blocks happened to arrive, and the kernel mounts it as it is. So a boot first runs
``e2fsck -p``, which makes the repairs that cannot lose data.

When that is not enough, the boot stops until a person runs ``e2fsck -y``, unless the machine is set
to do so itself (``fsck.repair=yes``). We run it too, and judge the files that it leaves. A verdict
says whether the checkpoint comes back, and one that is whole after this repair was not lost. To
call every such state lost would also give all savers the same verdict. The need for a person is a
property of the filesystem, and ``storage.facts.warnings`` reports it as one.
"""

import errno

from durabench.storage.filesystems.ext4_superblock import HAS_JOURNAL, read_superblock
from durabench.storage.filesystems.programs import program_failure, run_program
from durabench.system.linux.loops import Loop
from durabench.system.linux.mounts import MountError

PACKAGE = "e2fsprogs"

# The exit status of e2fsck is a sum of bits. Any other bit means that it could not do its work.
_CORRECTED, _CORRECTED_AND_WANTS_REBOOT, _ERRORS_LEFT, _UNREADABLE = 1, 2, 4, 8
_NOT_REPAIRED = _ERRORS_LEFT | _UNREADABLE
_ABOUT_THE_DISK = _CORRECTED | _CORRECTED_AND_WANTS_REBOOT | _NOT_REPAIRED


def repair_if_unjournalled(loop: Loop) -> None:
    """Repair the disk if its superblock says that it has no journal and was not unmounted.

    A disk that even ``e2fsck -y`` cannot repair raises ``MountError``.
    """
    try:
        superblock = read_superblock(loop.descriptor)
    except OSError:
        superblock = None
    # A disk with no readable superblock is left to the kernel, which refuses it and says why.
    if superblock is None or superblock.compat & HAS_JOURNAL or superblock.clean:
        return
    for mode in ("-p", "-y"):
        status, complaint = run_program(["e2fsck", mode, str(loop.path)], PACKAGE)
        complaint = complaint.replace(str(loop.path), "the disk") or f"status {status}"
        if status & ~_ABOUT_THE_DISK:
            raise program_failure(f"e2fsck failed ({complaint}).", PACKAGE)
        if not status & _NOT_REPAIRED:
            return
    raise MountError(errno.EIO, f"e2fsck -y could not repair it ({complaint})")
