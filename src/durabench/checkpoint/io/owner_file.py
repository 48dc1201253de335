"""The owner file, which names the one writer of a directory on a network mount.

No lock will do there. Most FUSE clients keep locks to themselves. NFS and Lustre do pass on the lock
of a regular file, but their servers keep a lost node's lock until its lease ends, and the job that
resumes on another node cannot wait for that.

A new writer cannot tell a lost node from a slow one either. So it takes the file over, provided that
it has resumed from all that the last writer saved. Every writer reads the file again before it
publishes or deletes anything, and stops once the file names another.

The file always has the same length and is never removed. Clients cache sizes and listings for
minutes, but ask their server for the contents at each open.
"""

import errno
import json
import os
import socket
import time
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO, NamedTuple

from durabench.checkpoint.files import errors_naming
from durabench.checkpoint.io import new_files
from durabench.checkpoint.io.directories import make_directories
from durabench.checkpoint.io.replace import replacing
from durabench.checkpoint.runtime.process_identity import ProcessIdentity

_FILE_BYTES = 1024
_HOST_CHARACTERS = 64
_POLL_S = 0.1


def second_writer(place: Path, evidence: str) -> OSError:
    """Return the error that refuses a save because of another writer."""
    advice = "Stop one of the two writers, or give each a place of its own"
    return OSError(errno.EBUSY, f"Another writer {evidence}. {advice}", str(place))


class _Owner(NamedTuple):
    """The contents of an owner file. The defaults stand for a file that is damaged."""

    token: str = ""
    host: str = "an unknown host"
    process: ProcessIdentity = ProcessIdentity("", 0, 0)
    #: The mount and a checksum of the path through which the writer reached the directory.
    device: int = 0
    path_crc: int = 0
    closed: bool = False


class OwnerFile:
    """One writer's claim on the owner file at ``path``. Errors name ``place``."""

    def __init__(self, path: Path, place: Path, needs_rename: bool) -> None:
        self._path = path
        self._place = place
        self._needs_rename = needs_rename
        self._random = os.urandom(8).hex()
        self._claimed = False

    def hold(self, has_resumed: Callable[[], bool], patience_s: float) -> bool:
        """Become or remain the owner, and return whether the file had to be written for that."""
        deadline_s = time.monotonic() + patience_s
        owner = self._read()
        if owner and (self._claimed or owner.token == self._token):
            self._require_ours(owner)
            self._claimed = True
            return False
        self._claimed = False
        while owner and self._is_writing(owner):
            if time.monotonic() > deadline_s:
                evidence = f"(process {owner.process.pid}) is saving here through another mount"
                raise second_writer(self._place, evidence)
            time.sleep(_POLL_S)
            owner = self._read()
        if owner and self._is_writing(owner) is None and not has_resumed():
            raise second_writer(
                self._place,
                f"on {owner.host} may be saving here, and this process has not resumed from its "
                f"last checkpoint. If it has ended, resume first, or delete {self._path.name}",
            )
        self._write(closed=False)
        self._claimed = True
        return True

    def confirm(self) -> None:
        self._require_ours(self._read() or _Owner())

    def release(self) -> None:
        """Let any writer follow. If this fails, the next one treats this one as lost."""
        with suppress(OSError):
            if self._claimed:
                self.confirm()
                self._write(closed=True)

    @property
    def _token(self) -> str:
        # A forked child has a copy of this object, and must not pass for its parent.
        return f"{self._random}-{os.getpid()}"

    def _require_ours(self, owner: _Owner) -> None:
        if owner.token != self._token:
            raise second_writer(self._place, f"on {owner.host} has taken over")

    def _is_writing(self, owner: _Owner) -> bool | None:
        """Return whether that writer still uses this directory, or ``None`` if there is no telling."""
        if owner.closed:
            return False
        if not (running := owner.process.is_running()):
            return running
        us = self._us(closed=False)
        if owner.path_crc == us.path_crc:
            # Within one process, a newer writer takes over from an older one.
            return owner.process != us.process
        # Another path on the same mount is another directory, of which this one is a copy.
        return owner.device != us.device

    def _us(self, closed: bool) -> _Owner:
        return _Owner(
            self._token,
            socket.gethostname()[:_HOST_CHARACTERS],
            ProcessIdentity.current(),
            self._path.parent.stat().st_dev,
            zlib.crc32(os.fsencode(os.path.realpath(self._path))),
            closed,
        )

    def _read(self) -> _Owner | None:
        try:
            with errors_naming(self._path):
                fields = json.loads(self._path.read_bytes())
            return _Owner(**fields | {"process": ProcessIdentity(*fields["process"])})
        except FileNotFoundError:
            return None
        except (ValueError, TypeError, KeyError, RecursionError):
            return _Owner()

    def _write(self, closed: bool) -> None:
        text = json.dumps(self._us(closed)._asdict()).encode().ljust(_FILE_BYTES)
        if self._needs_rename:
            placing = replacing(self._path)
        else:
            placing = replacing(self._path, without_rename=_recreating)
        with placing as file:
            file.write(text)


@contextmanager
def _recreating(path: Path, phases_s: dict[str, float]) -> Iterator[BinaryIO]:
    path.unlink(missing_ok=True)
    # In a bucket, a directory vanishes with its last file.
    make_directories(path.parent)
    with new_files.filling(new_files.create(path), phases_s) as file:
        yield file
