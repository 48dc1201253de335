"""Where a subject writes. Timing and the engines use every kind of storage through this one role."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path
from typing import ClassVar

from durabench.records.errors import UntestableError
from durabench.records.schema import Cell, Note, Target
from durabench.records.verdicts import EngineName
from durabench.storage.filesystems import FilesystemSpec


@dataclass(frozen=True, eq=False)
class Storage(ABC):
    """A target, and the means to get an empty directory on it."""

    #: The user's directory, in which scratch folders and image files are made.
    directory: Path
    target: Target
    #: The calls that it does not allow, each with the system's reason.
    refused: Mapping[str, str] = field(default_factory=dict)
    #: For each rank, the lowest rank that sees the same directory as it does.
    hosts: tuple[int, ...] = (0,)
    #: Why this machine can give out no directory on it, if that is so.
    unavailable: UntestableError | None = field(default=None, kw_only=True)

    #: The engine that cuts its power, if the user chose the storage for that and no other may stand in.
    power_cut_engine: ClassVar[EngineName | None] = None
    #: Whether durabench mounts it. Such mounts are kept from the rest of the machine.
    mounted_by_us: ClassVar[bool] = False

    @abstractmethod
    def fresh(self, room_bytes: int) -> AbstractContextManager[Path]:
        """Return an empty directory with this much room, which inherits nothing from an earlier one."""

    @abstractmethod
    def evict(self, directory: Path) -> bool:
        """Drop a ``fresh`` directory's files from every cache, and return whether that succeeded."""

    @abstractmethod
    def image_filesystem(self) -> FilesystemSpec:
        """Return the scratch filesystem that stands for this storage, or raise ``UntestableError``."""

    def wait_for_server(self, directory: Path) -> bool:
        """Wait until a server has the directory's flushed files, and return whether that is known."""
        return False

    def disk_bytes(self, room_bytes: int) -> int:
        """Return the space that ``fresh`` takes in the user's directory."""
        return room_bytes

    def memory_bytes(self) -> int:
        """Return the memory that ``fresh`` takes for programs of its own, such as a server."""
        return 0

    def timing_notes(self, directory: Path) -> list[Note]:
        """Return what a reader must know about times taken in a ``fresh`` directory."""
        return []

    def cell(self, strategy: str, format: str, size_bytes: int) -> Cell:
        return Cell(
            target=self.target.name,
            filesystem=self.target.filesystem,
            strategy=strategy,
            format=format,
            size_bytes=size_bytes,
            ranks=len(self.hosts),
        )
