"""A stand-in for Mountpoint: a real FUSE mount that enforces the rules in Mountpoint's manual.

It is not Mountpoint, and passing on it does not show that anything works there. Its rules are:

- A file is written once, from front to back. It cannot be read, renamed or deleted meanwhile.
- It reaches the bucket whole, at fsync or close, and takes no write after that. If it is empty, close
  leaves the upload for later, and here that means never.
- There is no truncate, append, overwrite, lock, chmod, link, rename or flush of a directory.
- A directory is in the bucket only while it holds a file.

Run as a script, this file is the mount's daemon. The bucket is a folder, which mounts can share.
"""

import errno
import os
import signal
import stat
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def bucket_mount(bucket, *options, lifetime_s=240):
    """Yields a new mount of the folder ``bucket``. Skips the test without FUSE.

    The option ``rename`` allows the rename of closed files, and ``no-delete`` refuses unlink.
    """
    # The daemon needs none of these, and starts far sooner without them.
    import pytest

    from durabench.system.scratch.leftovers import release_under
    from tests.support.limited_fuse import wait_for_mount

    if os.geteuid() != 0 or not os.path.exists("/dev/fuse"):
        pytest.skip("Mounting takes root and /dev/fuse.")
    bucket.mkdir(exist_ok=True)
    point = Path(tempfile.mkdtemp(prefix="mount-", dir=bucket.parent)).resolve()
    command = [sys.executable, "-P", __file__, str(bucket), str(point), str(lifetime_s), *options]
    daemon = subprocess.Popen(command)
    try:
        wait_for_mount(point, daemon)
        yield point
    finally:
        daemon.kill()
        daemon.wait(30)
        release_under(point)


def _serve(bucket, point, lifetime_s, *options):
    import mfusepy

    def require(condition, number=errno.EPERM):
        if not condition:
            raise mfusepy.FuseOSError(number)

    def refusing(number):
        return lambda *_: require(False, number)

    #: The bytes of each file that is open for writing, and which of those files are uploaded.
    writing, uploaded = {}, set()
    #: The directories that were made here, and have never held an uploaded file.
    local_directories = set()

    def upload(path):
        if path in writing and path not in uploaded:
            os.makedirs(bucket + os.path.dirname(path), exist_ok=True)
            Path(bucket + path).write_bytes(writing[path])
            uploaded.add(path)
            local_directories.difference_update(map(str, Path(path).parents))

    def drop_empty_directories(path):
        for parent in Path(path).parents[:-1]:
            if not os.listdir(f"{bucket}{parent}"):
                os.rmdir(f"{bucket}{parent}")

    class Bucket(mfusepy.Operations):
        use_ns = True
        chmod = chown = link = symlink = truncate = refusing(errno.EPERM)
        fallocate = refusing(errno.EOPNOTSUPP)
        flock = refusing(errno.ENOLCK)
        # The kernel would take ENOSYS for success.
        fsyncdir = refusing(errno.EINVAL)

        def getattr(self, path, fh=None):
            if path in writing:
                return {"st_mode": stat.S_IFREG | 0o644, "st_size": len(writing[path])}
            if path in local_directories or os.path.isdir(bucket + path):
                return {"st_mode": stat.S_IFDIR | 0o755, "st_nlink": 2}
            status = os.stat(bucket + path)
            fields = {"st_size": status.st_size, "st_mtime": status.st_mtime_ns, "st_nlink": 1}
            return fields | {"st_mode": stat.S_IFREG | 0o644}

        def readdir(self, path, fh):
            remote = os.listdir(bucket + path) if os.path.isdir(bucket + path) else []
            local = (*writing, *local_directories)
            own = (os.path.basename(each) for each in local if os.path.dirname(each) == path)
            return [".", "..", *sorted({*remote, *own})]

        def mkdir(self, path, mode):
            local_directories.add(path)

        def create(self, path, mode, flags):
            require(not flags & (os.O_RDWR | os.O_APPEND))
            writing[path] = bytearray()
            return 0

        def open(self, path, flags):
            require(not flags & (os.O_WRONLY | os.O_RDWR) and path not in writing)
            return os.open(bucket + path, os.O_RDONLY)

        def read(self, path, size, offset, fh):
            return os.pread(fh, size, offset)

        def write(self, path, data, offset, fh):
            require(path not in uploaded, errno.EBADF)
            require(offset == len(writing[path]), errno.EINVAL)
            writing[path] += data
            return len(data)

        def fsync(self, path, datasync, fh):
            upload(path)

        def flush(self, path, fh):
            if writing.get(path):
                upload(path)

        def release(self, path, fh):
            if fh:
                os.close(fh)
            else:
                del writing[path]
                uploaded.discard(path)

        def utimens(self, path, times):
            require(path in writing)

        def unlink(self, path):
            require(path not in writing and "no-delete" not in options)
            os.unlink(bucket + path)
            drop_empty_directories(path)

        def rename(self, old, new):
            require("rename" in options, errno.ENOSYS)
            require(old not in writing and new not in writing)
            os.rename(bucket + old, bucket + new)

    # Its death frees whoever is waiting on the mount.
    signal.alarm(int(lifetime_s))
    uncached = {"entry_timeout": 0, "attr_timeout": 0, "direct_io": True}
    mfusepy.FUSE(Bucket(), point, foreground=True, nothreads=True, hard_remove=True, **uncached)


if __name__ == "__main__":
    _serve(*sys.argv[1:])
