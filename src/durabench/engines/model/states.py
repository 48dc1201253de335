"""Describes a crash state as a few choices about a trace, and works out the files that they leave.

The choices are where the fault struck (the *cut*), which unflushed directory changes were undone, and
which *version* of each file survived. Version ``v`` of a file has all its durable changes, and those of
its unflushed changes that come before operation ``v``. So version 0 has only what was flushed, and the
version whose number is the cut has everything.
"""

from array import array
from collections import defaultdict
from dataclasses import dataclass
from itertools import chain
from typing import Literal

import xxhash

from durabench.engines.extents import Extent
from durabench.engines.model.contents import FileContents
from durabench.engines.model.persistence import History
from durabench.engines.model.trace import ROOT, Node, Resize, Write
from durabench.records.schema import Count

PAGE_BYTES = 4096
_MOST_DEPTH = 256

#: The usual ways in which a power cut treats a file's unflushed changes. ``kept``: all survive.
#: ``missing``: none does. ``zeroed``: the new size survives, but no data. ``holed``: all survive
#: except one page in the middle of the longest write.
Loss = Literal["kept", "missing", "zeroed", "holed"]


@dataclass(frozen=True)
class Patch:
    """A range of a file that holds another version than the rest of the file does."""

    start_bytes: Count
    end_bytes: Count
    version: Count


@dataclass(frozen=True)
class FileDamage:
    """What one file holds in a crash state: a version, perhaps with another size and some patches."""

    node: Count
    version: Count
    #: ``None`` means the size of that version.
    size_bytes: Count | None = None
    patches: tuple[Patch, ...] = ()


@dataclass(frozen=True)
class ModelledState:
    """The choices that define one crash state. Result files store it in ``Outcome.replay``."""

    #: How many of the trace's operations had happened.
    cut: Count
    #: The indexes of the directory changes that did not survive.
    undone: tuple[Count, ...] = ()
    #: The damage to particular files. The field's name is part of the stored format.
    fates: tuple[FileDamage, ...] = ()
    #: What happened to all other files.
    others: Loss = "kept"


@dataclass(frozen=True)
class TreeEntry:
    """One path in a crash state, and the file, directory or symlink that lies there."""

    path: tuple[bytes, ...]
    #: The node's number in the trace. Hard links to one file share it.
    number: int
    node: Node
    mode: int
    time_ns: int
    size_bytes: int = 0
    extents: tuple[Extent, ...] = ()


def version(history: History, node: int, cut: int, number: int) -> FileContents:
    """Return the contents of version ``number`` of a file, at a cut."""
    return history.files[node].contents(cut, number)


def damage_for(history: History, node: int, cut: int, loss: Loss) -> FileDamage:
    """Return the damage that one of the usual losses does to a file, at a cut."""
    edits = history.edits.get(node, {})
    if loss == "kept" or not (pending := history.files[node].pending(cut)):
        return FileDamage(node, cut)
    if loss == "missing":
        return FileDamage(node, 0)
    # Writes from before the file was last emptied are gone anyway, so damaging them shows nothing.
    emptied = emptied_version(history, pending)
    if loss == "zeroed":
        return FileDamage(node, emptied, version(history, node, cut, cut).size_bytes)
    writes = {i: edit for i in pending if i >= emptied and isinstance(edit := edits[i], Write)}
    if not writes:
        return FileDamage(node, cut)
    index, write = max(writes.items(), key=lambda pair: pair[1].size_bytes)
    return FileDamage(
        node, cut, None, (page_patch(write.offset_bytes + write.size_bytes // 2, index),)
    )


def emptied_version(history: History, pending: list[int]) -> int:
    """Return the version of a file just after the last of these edits that emptied it, or else 0."""
    for index in reversed(pending):
        change = history.trace.steps[index].change
        if isinstance(change, Resize) and not change.size_bytes:
            return index + 1
    return 0


def page_patch(offset_bytes: int, number: int) -> Patch:
    """Return a patch that gives version ``number`` to the page around an offset."""
    start_bytes = offset_bytes - offset_bytes % PAGE_BYTES
    return Patch(start_bytes, start_bytes + PAGE_BYTES, number)


def damage_in(history: History, state: ModelledState, node: int) -> FileDamage:
    """Return the damage that a state does to one file, whether or not it singles that file out."""
    for damage in reversed(state.fates):
        if damage.node == node:
            return damage
    return damage_for(history, node, state.cut, state.others)


def tree(history: History, state: ModelledState) -> list[TreeEntry]:
    """Return every path in a state, parents first. The first is the root, whose path is empty.

    Raises ``ValueError`` if the directories do not form a tree, as in a damaged recording.
    """
    entries: dict[int, dict[bytes, int | None]] = defaultdict(dict)
    directory_times_ns: dict[int, int] = {}
    undone = set(state.undone)
    for index, change in history.directory_changes.items():
        if index >= state.cut:
            break
        if index not in undone:
            for entry in change.entries:
                entries[entry.directory][entry.name] = entry.node
                directory_times_ns[entry.directory] = history.trace.steps[index].time_ns
    # The list grows while it is read, which walks the tree breadth first.
    names: list[tuple[tuple[bytes, ...], int]] = [((), ROOT)]
    items, directories = [], set()
    for path, node in names:
        damage = damage_in(history, state, node)
        items.append(_item(history, path, damage, state.cut, directory_times_ns.get(node)))
        if node in directories:
            raise ValueError("a directory has two names")
        if len(path) > _MOST_DEPTH:
            raise ValueError(f"directories are nested more than {_MOST_DEPTH} deep")
        if items[-1].node.kind == "directory":
            directories.add(node)
            children = sorted(entries[node].items())
            names += [((*path, name), child) for name, child in children if child is not None]
    return items


def fingerprint(items: list[TreeEntry]) -> bytes:
    """Return a hash that is equal for two trees only if a loader could not tell them apart.

    It covers modification times, because some loaders resume from the newest file.
    """
    digest = xxhash.xxh3_128()
    first_paths: dict[int, tuple[bytes, ...]] = {}
    for item in items:
        # A file's first path stands for its identity, so that hard links differ from copies.
        names = item.path, first_paths.setdefault(item.number, item.path)
        kind = item.node.kind, item.node.target, item.node.rooted
        status = item.mode, item.time_ns, item.size_bytes
        digest.update(repr((names, kind, status, len(item.extents))).encode())
        digest.update(array("Q", chain.from_iterable(item.extents)).tobytes())
    return digest.digest()


def _item(
    history: History, path: tuple[bytes, ...], damage: FileDamage, cut: int, time_ns: int | None
) -> TreeEntry:
    node = history.trace.nodes[damage.node]
    file = history.files[damage.node]
    mode, last_change = file.mode(cut, damage.version), file.last_change(cut, damage.version)
    mode = node.mode if mode is None else mode
    time_ns = time_ns or node.time_ns
    if last_change is not None:
        time_ns = history.trace.steps[last_change].time_ns
    contents = version(history, damage.node, cut, damage.version)
    size_bytes = contents.size_bytes if damage.size_bytes is None else damage.size_bytes
    for patch in damage.patches:
        other = version(history, damage.node, cut, patch.version)
        contents.copy_range(other, patch.start_bytes, patch.end_bytes)
    if damage.patches or damage.size_bytes is not None:
        contents.resize(size_bytes)
    return TreeEntry(path, damage.node, node, mode, time_ns, size_bytes, tuple(contents.extents))
