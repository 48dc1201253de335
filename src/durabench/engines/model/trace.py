"""What one run did to the directory, as steps on numbered nodes. Recordings store these types."""

from dataclasses import dataclass
from typing import Annotated, Literal

from pydantic import Field

from durabench.records.schema import Action, Count

#: The folder that holds the directory under test, so that replacing the directory is a step too.
ROOT = 0
#: The name of the directory under test inside that folder.
DIRECTORY_NAME = "data"

#: The part of a file's mode that a trace keeps.
PERMISSION_BITS = 0o777
Mode = Annotated[int, Field(ge=0, le=PERMISSION_BITS)]


@dataclass(frozen=True)
class Node:
    """An inode as it was when first seen, without contents."""

    kind: Literal["file", "directory", "symlink"]
    mode: Mode
    time_ns: Count
    target: bytes = b""
    #: The link was absolute and led into the root, and ``target`` is what followed the root's path.
    rooted: bool = False


@dataclass(frozen=True)
class Write:
    node: Count
    offset_bytes: Count
    size_bytes: Count
    #: Where the bytes lie in the data file. ``None`` is a punched hole, which keeps the file's size.
    source_bytes: Count | None
    kind: Literal["write"] = "write"


@dataclass(frozen=True)
class Resize:
    node: Count
    size_bytes: Count
    kind: Literal["resize"] = "resize"


@dataclass(frozen=True)
class Chmod:
    node: Count
    mode: Mode
    kind: Literal["chmod"] = "chmod"


@dataclass(frozen=True)
class DirectoryEntry:
    directory: Count
    name: bytes
    #: ``None`` removes the name.
    node: Count | None


@dataclass(frozen=True)
class DirectoryChange:
    """Names made, moved or removed, all or none."""

    entries: tuple[DirectoryEntry, ...]
    kind: Literal["naming"] = "naming"


@dataclass(frozen=True)
class Flush:
    #: ``None`` is the whole filesystem.
    node: Count | None
    #: The number of steps that had finished when it began. It covers no others.
    began_at: Count
    #: ``all`` is fsync, ``data`` is fdatasync, and ``write`` is the end of a synchronous write.
    scope: Literal["all", "data", "write"] = "all"
    kind: Literal["flush"] = "flush"


@dataclass(frozen=True)
class Print:
    """At most one line of the subject's output."""

    text: bytes
    kind: Literal["print"] = "print"


Change = Write | Resize | Chmod | DirectoryChange | Flush | Print


@dataclass(frozen=True)
class Operation:
    change: Annotated[Change, Field(discriminator="kind")]
    time_ns: Count = 0
    #: The rest is for people to read: the system call, and its paths relative to the directory.
    call: str = ""
    action: Action | None = None
    paths: tuple[str, ...] = ()


@dataclass(frozen=True)
class CallTrace:
    nodes: tuple[Node, ...]
    steps: tuple[Operation, ...]
    #: The steps before this one build the starting state, which is flushed.
    start: Count

    def output(self, cut: int) -> bytes:
        """All that was printed in the first ``cut`` steps."""
        return b"".join(s.change.text for s in self.steps[:cut] if isinstance(s.change, Print))
