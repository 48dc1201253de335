"""The user's own mount with a second mount of the same storage beside it: ``--other-client``.

Nothing is killed but the writer. While the writer is held, its directory is copied as the second client
sees it. That copy then takes the directory's place, so that it is judged at the path where it was made.
"""

import itertools
import os
import shutil
import tempfile
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from durabench.records.errors import BadInputError, UntestableError
from durabench.records.sizes import KIB
from durabench.records.verdicts import Fault
from durabench.storage.mounts.probes import PROBE_ROOM_BYTES, MountProbes
from durabench.storage.mounts.site import NetworkMount, Site
from durabench.system.linux.cache import disk_usage_bytes, evict_tree, flush_tree
from durabench.system.processes import waits
from durabench.system.processes.children import time_limit_s
from durabench.system.scratch.folders import remove_tree, scratch_folder

#: NFS keeps what it knows of a directory for up to a minute.
_LONGEST_LAG_S, _POLL_S = 70.0, 0.02
_LAG_MARGIN = 1.25
#: A timed checkpoint has arrived when each file has its size, and so many of its bytes at three places.
_SAMPLE_BYTES = 64 * KIB


def _came_true(condition: Callable[[], bool], limit_s: float) -> bool:
    deadline_s = time.monotonic() + limit_s
    while time.monotonic() < deadline_s:
        with suppress(OSError):
            if condition():
                return True
        waits.tick()
        time.sleep(_POLL_S)
    return False


def _copy_tree(source: Path, destination: Path) -> None:
    """Copy names and bytes, and times where they can be set. A mount may refuse all the rest."""
    destination.mkdir(parents=True, exist_ok=True)
    for path in sorted(source.iterdir(), key=lambda path: path.lstat().st_mtime_ns):
        copy, status = destination / path.name, path.lstat()
        if path.is_symlink():
            copy.symlink_to(path.readlink())
        elif path.is_dir():
            _copy_tree(path, copy)
        else:
            shutil.copyfile(path, copy)
        with suppress(OSError):
            os.utime(copy, ns=(status.st_atime_ns, status.st_mtime_ns), follow_symlinks=False)


def _samples(path: Path) -> tuple[object, ...]:
    with path.open("rb", buffering=0) as file:
        size_bytes = os.fstat(file.fileno()).st_size
        offsets = (0, size_bytes // 2, max(size_bytes - _SAMPLE_BYTES, 0))
        return size_bytes, *(os.pread(file.fileno(), _SAMPLE_BYTES, at) for at in offsets)


class OtherClientSite(Site):
    """A scratch folder, and the same folder through the second client."""

    def __init__(self, root: Path, other_root: Path, seen: Path, lag_s: float) -> None:
        self.root, self._other_root, self._seen, self._lag_s = root, other_root, seen, lag_s
        self._signs = (root / f"sign-{number}" for number in itertools.count())

    def measure_lag_s(self) -> float:
        """Return how long a new file takes to show in a folder at which the other client has looked."""
        self._send_sign()
        began_s = time.monotonic()
        self._send_sign()
        return _LAG_MARGIN * (time.monotonic() - began_s)

    def settle(self) -> None:
        """The other client never looks into a writer's directory, lest it cache what it finds."""
        self._send_sign()
        time.sleep(self._lag_s)

    def lose_client(self, directory: Path) -> None:
        remove_tree(self._seen)
        self._seen.mkdir()
        if self._other(directory).is_dir():
            _copy_tree(self._other(directory), self._seen)

    def resume(self, directory: Path) -> None:
        self.discard(directory)
        _copy_tree(self._seen, directory)

    def discard(self, directory: Path) -> None:
        """rclone leaves a file's old version on the server if it is deleted before its upload."""
        self._send_sign()
        remove_tree(directory)

    def wait_for_server(self, directory: Path) -> bool:
        files = {path: _samples(path) for path in directory.rglob("*") if path.is_file()}
        return _came_true(
            lambda: all(_samples(self._other(path)) == ours for path, ours in files.items()),
            _LONGEST_LAG_S + time_limit_s(disk_usage_bytes(directory)),
        )

    def evict(self, directory: Path) -> bool:
        """The client may keep a cache of its own, so a load here is never known to be cold."""
        evict_tree(directory)
        return False

    def _other(self, path: Path) -> Path:
        return self._other_root / path.relative_to(self.root)

    def _send_sign(self) -> None:
        """Write a file, and wait until the other client has it, and so all that was written before."""
        sign = next(self._signs)
        sign.mkdir()
        (sign / "file").write_bytes(os.urandom(KIB))
        flush_tree(sign)
        ours = _samples(sign / "file")
        if not _came_true(lambda: _samples(self._other(sign / "file")) == ours, _LONGEST_LAG_S):
            raise UntestableError(
                f"A flushed file did not show through --other-client within {_LONGEST_LAG_S:g} s.",
                "Name the same folder of the same storage, and mount it with no cache of names: "
                "--dir-cache-time 0 for rclone, or lookupcache=none for NFS.",
            )


@dataclass(frozen=True, eq=False)
class WithOtherClient(NetworkMount):
    """A directory that the user has mounted, and which durabench leaves mounted."""

    #: The same directory through the second client.
    other: Path = field(kw_only=True)
    #: How long that client may take to show a change.
    lag_s: float = field(default=0, kw_only=True)

    @contextmanager
    def site(self, room_bytes: int, for_faults: bool = True) -> Iterator[OtherClientSite]:
        with (
            scratch_folder(self.directory) as root,
            scratch_folder(Path(tempfile.gettempdir())) as local,
        ):
            other_root = self.other / root.relative_to(self.directory)
            yield OtherClientSite(root, other_root, local / "seen", self.lag_s)

    def probed(self, faults: Collection[Fault]) -> "WithOtherClient":
        with self.site(PROBE_ROOM_BYTES) as site:
            try:
                timed = replace(self, lag_s=site.measure_lag_s())
            except UntestableError as error:
                raise BadInputError(str(error)) from None
        with timed.site(PROBE_ROOM_BYTES) as site:
            probes = MountProbes(site, self.refused)
            facts = probes.facts(self.facts, faults)
            return timed.with_facts(facts, keeps_unflushed=probes.keeps_unflushed())
