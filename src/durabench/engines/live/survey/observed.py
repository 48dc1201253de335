"""What the survey notes about each save: its calls, and what the writer held once it was over."""

import os
import stat
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import psutil

from durabench.engines.live.attempt import PausedCall
from durabench.records.schema import Action

#: These flags of an open decide what a crash can do to the file.
_TELLING_FLAGS = os.O_TRUNC | os.O_APPEND | os.O_SYNC | getattr(os, "O_DIRECT", 0)
#: These calls leave a file and its name as they are.
HARMLESS_ACTIONS = ("flush", "close")
_DELETED = " (deleted)"


@dataclass(frozen=True)
class ObservedCall:
    """A call that changed or flushed the directory."""

    action: Action
    paths: tuple[str, ...]
    #: The system call of a flush or the flags of an open, since those do not all promise the same.
    variant: str | int = ""
    #: The name that it opens, renames to or links was there already.
    existed: bool = False
    rank: int | None = None
    thread_id: int = 0
    #: The file and line of the user's code that made it, if those are known.
    line: tuple[str, int] | None = None

    @classmethod
    def of(cls, paused: PausedCall) -> "ObservedCall":
        call, notification = paused.call, paused.call.notification
        flags = notification.syscall.flags_argument
        variant: str | int = notification.name if call.action == "flush" else ""
        if flags is not None:
            variant = notification.arguments[flags] & _TELLING_FLAGS
        existed = call.action in ("open", "rename", "link") and os.path.lexists(call.places[-1])
        line = (paused.source.file, paused.source.line) if paused.source else None
        rank, thread_id = paused.id.rank, notification.thread_id
        return cls(call.action, call.paths, variant, existed, rank, thread_id, line)


@dataclass(frozen=True)
class Usage:
    """What a directory and its writer held at one moment."""

    #: The size of each file, folder and link, by its relative path. Hard links have it only once.
    files: Mapping[str, int] = field(default_factory=dict)
    #: What each open descriptor leads to.
    descriptors: tuple[str, ...] = ()
    #: The size of the deleted files that those keep from being freed.
    deleted_bytes: int = 0

    @property
    def size_bytes(self) -> int:
        return sum(self.files.values())

    @classmethod
    def of(cls, directory: Path, writer_pid: int) -> "Usage":
        names: list[str] = []
        deleted: dict[int, int] = {}
        for link in _descriptor_links(writer_pid):
            with suppress(OSError):
                target = os.readlink(link)
                if target.endswith(_DELETED):
                    status = os.stat(link)
                    deleted[status.st_ino] = status.st_size
                path = Path(target.removesuffix(_DELETED))
                inside = path.is_relative_to(directory)
                names.append(str(path.relative_to(directory)) if inside else path.name)
        return cls(_sizes(directory), tuple(names), sum(deleted.values()))


@dataclass
class ObservedSave:
    """One save. Its calls run up to the next save, so they include its work in the background."""

    calls: list[ObservedCall] = field(default_factory=list)
    writes: int = 0
    #: It is ``None`` if some write did not say how long it was.
    written_bytes: int | None = 0
    #: It is ``None`` until the save has ended.
    usage: Usage | None = None
    refused: bool = False
    #: The paths that the save before it added or changed, which hold the newest checkpoint.
    newest: frozenset[str] = frozenset()

    def add(self, call: ObservedCall, size_bytes: int | None) -> None:
        if call.action == "write":
            self.writes += 1
            known = size_bytes is not None and self.written_bytes is not None
            self.written_bytes = (self.written_bytes or 0) + (size_bytes or 0) if known else None
            if self.calls[-1:] == [call]:
                return
        self.calls.append(call)

    @property
    def changed_paths(self) -> set[str]:
        return {call.paths[-1] for call in self.calls if call.action not in HARMLESS_ACTIONS}

    def without_writes(self) -> "ObservedSave":
        """Return the save as a job that sees no writes would have noted it."""
        calls = [call for call in self.calls if call.action != "write"]
        return ObservedSave(calls, newest=self.newest)


def _sizes(directory: Path) -> dict[str, int]:
    sizes, inodes = {}, set()
    for parent, folders, files in os.walk(directory):
        prefix = parent[len(str(directory)) + 1 :]
        for name in (*folders, *files):
            with suppress(FileNotFoundError):
                status = os.lstat(os.path.join(parent, name))
                counts = stat.S_ISREG(status.st_mode) and status.st_ino not in inodes
                sizes[os.path.join(prefix, name)] = status.st_size if counts else 0
                if status.st_nlink > 1:
                    inodes.add(status.st_ino)
    return sizes


def _descriptor_links(pid: int) -> list[str]:
    """Return the links in ``/proc`` to the open files of a process and all its descendants."""
    pids = [pid]
    with suppress(psutil.Error):
        pids += [child.pid for child in psutil.Process(pid).children(recursive=True)]
    links = []
    for folder in (f"/proc/{each}/fd" for each in pids):
        with suppress(OSError):
            links += [f"{folder}/{number}" for number in os.listdir(folder)]
    return links
