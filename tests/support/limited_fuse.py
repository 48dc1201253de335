"""A real mount that refuses chosen calls, as those of object stores do.

Run as a script, this file is the server: it passes all else through to a folder.
"""

import errno
import os
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import pytest

from durabench.system.scratch.leftovers import release_under

_STAT_FIELDS = ("st_mode", "st_nlink", "st_size", "st_blocks", "st_uid", "st_gid")
_STATVFS_FIELDS = ("f_bsize", "f_frsize", "f_blocks", "f_bfree", "f_bavail", "f_namemax")


@contextmanager
def limited_filesystem(parent, refuse=("rename", "link"), lifetime_s=120):
    """Yields a new mount under ``parent``, which every user who can reach it may write in.

    ``refuse`` takes rename, link, symlink, fsync, dirsync, direct, chmod, seek, append and truncate.
    With ``modes``, chmod succeeds and changes nothing. Skips the test without FUSE.
    Reads of a file fail with EIO for as long as ``NAME.unreadable`` lies beside it. If that holds
    a number, they fail only from that offset on.
    """
    if os.geteuid() != 0 or not os.path.exists("/dev/fuse"):
        pytest.skip("Mounting for other users takes root and /dev/fuse.")
    folder = Path(tempfile.mkdtemp(prefix="limited-", dir=parent)).resolve()
    folder.chmod(0o755)
    backing, point = folder / "backing", folder / "mount"
    backing.mkdir()
    backing.chmod(0o777)
    point.mkdir()
    server = subprocess.Popen(server_command(backing, point, refuse, lifetime_s))
    try:
        wait_for_mount(point, server)
        yield point
    finally:
        release_under(point)
        server.kill()
        server.wait(30)


def server_command(backing, point, refuse=(), lifetime_s=120):
    return [sys.executable, __file__, str(backing), str(point), str(lifetime_s), *refuse]


def wait_for_mount(point, server):
    deadline_s = time.monotonic() + 60
    while not os.path.ismount(point):
        if server.poll() is not None:
            pytest.skip("FUSE does not mount here.")
        assert time.monotonic() < deadline_s
        time.sleep(0.02)


def _serve(backing, point, lifetime_s, *refuse):
    import mfusepy

    def allow(call, number=errno.ENOSYS):
        if call in refuse:
            raise mfusepy.FuseOSError(number)

    class Passthrough(mfusepy.Operations):
        use_ns = True

        def getattr(self, path, fh=None):
            status = os.lstat(backing + path) if path else os.fstat(fh)
            fields = {field: getattr(status, field) for field in _STAT_FIELDS}
            return fields | {"st_mtime": status.st_mtime_ns}

        def statfs(self, path):
            status = os.statvfs(backing)
            return {field: getattr(status, field) for field in _STATVFS_FIELDS}

        def readdir(self, path, fh):
            return [".", "..", *os.listdir(backing + path)]

        def create(self, path, mode, flags):
            descriptor = self.open(path, flags | os.O_CREAT, mode)
            os.fchown(descriptor, *mfusepy.fuse_get_context()[:2])
            return descriptor

        def open(self, path, flags, mode=0o666):
            if flags & os.O_DIRECT:
                allow("direct", errno.EINVAL)
            if flags & os.O_APPEND:
                allow("append", errno.EPERM)
            return os.open(backing + path, flags & ~os.O_DIRECT, mode)

        def read(self, path, size, offset, fh):
            flag = Path(f"{backing}{path}.unreadable")
            if flag.exists() and offset >= int(flag.read_text() or 0):
                raise mfusepy.FuseOSError(errno.EIO)
            return os.pread(fh, size, offset)

        def write(self, path, data, offset, fh):
            if offset != os.fstat(fh).st_size:
                allow("seek", errno.EPERM)
            return os.pwrite(fh, data, offset)

        def truncate(self, path, length, fh=None):
            if length:
                allow("truncate", errno.EPERM)
            os.truncate(backing + path if path else fh, length)

        def release(self, path, fh):
            os.close(fh)

        # The kernel takes ENOSYS from either flush for success.
        def fsync(self, path, datasync, fh):
            allow("fsync", errno.EINVAL)

        def fsyncdir(self, path, datasync, fh):
            allow("dirsync", errno.EINVAL)

        def mkdir(self, path, mode):
            os.mkdir(backing + path, mode)
            os.chown(backing + path, *mfusepy.fuse_get_context()[:2])

        def chmod(self, path, mode):
            allow("chmod", errno.EPERM)
            if "modes" not in refuse:
                os.chmod(backing + path, mode)

        def utimens(self, path, times):
            os.utime(backing + path, ns=times, follow_symlinks=False)

        def rmdir(self, path):
            os.rmdir(backing + path)

        def unlink(self, path):
            os.unlink(backing + path)

        def readlink(self, path):
            return os.readlink(backing + path)

        def rename(self, old, new):
            allow("rename")
            os.rename(backing + old, backing + new)

        def link(self, new, old):
            allow("link", errno.EPERM)
            os.link(backing + old, backing + new)

        def symlink(self, new, text):
            allow("symlink")
            os.symlink(text, backing + new)

    # Its death frees whoever is waiting on the mount.
    signal.alarm(int(lifetime_s))
    os.umask(0)
    # Without hard_remove, libfuse deletes an open file by renaming it.
    options = {"foreground": True, "nothreads": True, "allow_other": True, "hard_remove": True}
    mfusepy.FUSE(Passthrough(), point, **options)


if __name__ == "__main__":
    _serve(*sys.argv[1:])
