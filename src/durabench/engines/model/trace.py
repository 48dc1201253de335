"""The model's record of one run: what it did to the directory, and what it printed, in order.

A *node* is a file, directory or symlink. Nodes are numbered, because names change and inode numbers are
reused. An *operation* is one change to a node, one flush, or one line of output. The bytes of the writes
lie apart, in the *data file*.

Recordings store these types field by field, so their field names and ``kind`` values must not change.
"""

from dataclasses import dataclass
from typing import Annotated, Literal

from pydantic import Field

from durabench.records.schema import Action, Count, SourceLine

#: The node of the folder that holds the directory under test. Recording starts from this parent, so
#: that a program may replace the directory itself.
ROOT = 0
#: The name of the directory under test inside that folder.
DIRECTORY_NAME = "data"

#: Stands for the call of a write that was made by storing into a memory mapping.
STORE_CALL = "mmap store"

#: The part of a file's mode that a trace keeps.
PERMISSION_BITS = 0o777
Mode = Annotated[int, Field(ge=0, le=PERMISSION_BITS)]


@dataclass(frozen=True)
class Node:
    """A file, directory or symlink as it was when first seen, without its contents."""

    kind: Literal["file", "directory", "symlink"]
    mode: Mode
    time_ns: Count
    #: Where a symlink leads.
    target: bytes = b""
    #: Whether the symlink was an absolute path into the root. If so, ``target`` holds only the part
    #: after the root's path, so that a state can be built in another place.
    rooted: bool = False


@dataclass(frozen=True)
class Write:
    """New bytes for a range of a file."""

    node: Count
    offset_bytes: Count
    size_bytes: Count
    #: Where the bytes lie in the data file. ``None`` punches a hole, and leaves the size alone.
    source_bytes: Count | None
    kind: Literal["write"] = "write"

    @property
    def end_bytes(self) -> int:
        return self.offset_bytes + self.size_bytes


@dataclass(frozen=True)
class Resize:
    """A new size for a file. Any bytes that it adds are zeros."""

    node: Count
    size_bytes: Count
    kind: Literal["resize"] = "resize"


@dataclass(frozen=True)
class Chmod:
    """New permissions for a file or directory."""

    node: Count
    mode: Mode
    kind: Literal["chmod"] = "chmod"


@dataclass(frozen=True)
class DirectoryEntry:
    """The node to which a name in a directory leads from now on."""

    directory: Count
    name: bytes
    #: ``None`` removes the name.
    node: Count | None


@dataclass(frozen=True)
class DirectoryChange:
    """The names that one call made, moved or removed. A crash keeps all of them or none."""

    entries: tuple[DirectoryEntry, ...]
    kind: Literal["naming"] = "naming"


@dataclass(frozen=True)
class Flush:
    """A flush that has finished. Its place in the trace is where it returned."""

    #: ``None`` means the whole filesystem.
    node: Count | None
    #: How many operations had finished when the flush began. It covers only those.
    began_at: Count
    #: ``all`` is fsync, ``data`` is fdatasync or msync, and ``write`` ends a synchronous write.
    scope: Literal["all", "data", "write"] = "all"
    #: Where the flushed range starts and ends, for an msync of only a part of the file.
    range_bytes: tuple[Count, Count] | None = None
    kind: Literal["flush"] = "flush"


@dataclass(frozen=True)
class Print:
    """At most one line of the subject's output."""

    text: bytes
    kind: Literal["print"] = "print"


Change = Write | Resize | Chmod | DirectoryChange | Flush | Print


@dataclass(frozen=True)
class Operation:
    """One entry of a trace: a change, with its time and a description of the call that made it."""

    change: Annotated[Change, Field(discriminator="kind")]
    time_ns: Count = 0
    #: The remaining fields are for people to read. The paths are relative to the directory.
    call: str = ""
    action: Action | None = None
    paths: tuple[str, ...] = ()
    source: SourceLine | None = None


@dataclass(frozen=True)
class CallTrace:
    """Everything that one run did under the root, and everything that it printed, in order."""

    nodes: tuple[Node, ...]
    #: The operations. They are not training steps, but the name is part of the stored format.
    steps: tuple[Operation, ...]
    #: The operations before this index build the starting state, and count as flushed.
    start: Count
    #: Whether the run renamed or linked a file into the root from outside, or the other way.
    crosses_root: bool = False

    def output(self, cut: int) -> bytes:
        """Return all that was printed in the first ``cut`` operations."""
        changes = (operation.change for operation in self.steps[:cut])
        return b"".join(change.text for change in changes if isinstance(change, Print))
