"""What durabench's own work must allow for on a FUSE mount, whose daemon may keep few of POSIX's rules.

- A file that the writer has open must be left alone. s3fs 1.90 drops a new file's data when a reader
  closes it. Without its cache, rclone makes the reader wait, and then gives it the old file or none.
- An inode number need not follow its file. rclone derives it from the name, and sshfs gives each hard
  link its own.
- Only a whole file, written once from start to end, is sure to be taken. Its mode and times may not be.
"""

import errno
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from durabench.system.linux.mount_table import mount_of

#: The errors by which a mount says that it does not have a call, whatever the call.
NOT_SUPPORTED = frozenset({errno.ENOSYS, errno.EOPNOTSUPP})
#: libfuse and NFS keep a deleted file under such a name, until a moment after its last close.
_HIDDEN = re.compile(r"\.fuse_hidden[0-9a-f]{16}|\.nfs[0-9a-f]{16,}")


def on_fuse(path: Path) -> bool:
    mount = mount_of(path)
    return mount is not None and mount.is_fuse


def is_deleted_name(name: str) -> bool:
    """Return whether a name is only the mount's way to keep a deleted file that is still open."""
    return bool(_HIDDEN.fullmatch(name))


@contextmanager
def unless_refused() -> Iterator[None]:
    """End the block quietly if the mount does not let a mode, a time or a size be set.

    No saver can set one there either, so the file is then as a saver would have left it.
    """
    try:
        yield
    except OSError as error:
        if error.errno not in (*NOT_SUPPORTED, errno.EPERM):
            raise
