"""A crash state as a few choices about a trace, and the tree of files that those choices leave."""

from collections import defaultdict
from dataclasses import dataclass
from typing import Literal

import xxhash

from durabench.engines.model.contents import Extent, FileContents
from durabench.engines.model.persistence import History
from durabench.engines.model.trace import ROOT, Chmod, Node, Resize, Write
from durabench.records.schema import Count

PAGE_BYTES = 4096
_DEEPEST = 256

#: What becomes of a file's unflushed changes: all land, none does, only the new size does, or all
#: but one page in the middle of the longest write.
Loss = Literal["kept", "missing", "zeroed", "holed"]


@dataclass(frozen=True)
class Patch:
    start_bytes: Count
    end_bytes: Count
    version: Count


@dataclass(frozen=True)
class FileDamage:
    """What one node holds. Version *v* has its durable steps, and the pending ones before step *v*."""

    node: Count
    version: Count
    #: ``None`` leaves the size of that version.
    size_bytes: Count | None = None
    #: Ranges that hold another version.
    patches: tuple[Patch, ...] = ()


@dataclass(frozen=True)
class ModelledState:
    """Stored in ``Outcome.replay``."""

    cut: Count
    #: The namings that did not survive.
    undone: tuple[Count, ...] = ()
    fates: tuple[FileDamage, ...] = ()
    #: For the nodes that ``fates`` leaves out.
    others: Loss = "kept"


@dataclass(frozen=True)
class Item:
    """One name in a crash state."""

    path: tuple[bytes, ...]
    number: int
    node: Node
    mode: int
    time_ns: int
    size_bytes: int = 0
    extents: tuple[Extent, ...] = ()


def version(history: History, node: int, cut: int, number: int) -> FileContents:
    return FileContents(
        change
        for index, change in history.edits.get(node, {}).items()
        if _lands(history, index, cut, number) and not isinstance(change, Chmod)
    )


def fate(history: History, node: int, cut: int, loss: Loss) -> FileDamage:
    edits = history.edits.get(node, {})
    pending = history.pending(edits, cut)
    if loss == "kept" or not pending:
        return FileDamage(node, cut)
    if loss == "missing":
        return FileDamage(node, 0)
    # What was written before the file was last emptied is no longer there to be damaged.
    emptied = max((i + 1 for i in pending if edits[i] == Resize(node, 0)), default=0)
    if loss == "zeroed":
        return FileDamage(node, emptied, version(history, node, cut, cut).size_bytes)
    writes = {i: edit for i in pending if i >= emptied and isinstance(edit := edits[i], Write)}
    if not writes:
        return FileDamage(node, cut)
    index, write = max(writes.items(), key=lambda pair: pair[1].size_bytes)
    return FileDamage(node, cut, None, (page(write.offset_bytes + write.size_bytes // 2, index),))


def page(offset_bytes: int, number: int) -> Patch:
    """The page around an offset, at this version."""
    start_bytes = offset_bytes - offset_bytes % PAGE_BYTES
    return Patch(start_bytes, start_bytes + PAGE_BYTES, number)


def tree(history: History, state: ModelledState) -> list[Item]:
    """Every name that the state holds, parents first. The root's path is empty."""
    entries: dict[int, dict[bytes, int | None]] = defaultdict(dict)
    times_ns: dict[int, int] = {}
    undone = set(state.undone)
    for index, naming in history.namings.items():
        for entry in naming.entries if index < state.cut and index not in undone else ():
            entries[entry.directory][entry.name] = entry.node
            times_ns[entry.directory] = history.trace.steps[index].time_ns
    fates = {chosen.node: chosen for chosen in state.fates}
    names: list[tuple[tuple[bytes, ...], int]] = [((), ROOT)]
    items, directories = [], set()
    for path, node in names:
        chosen = fates.get(node) or fate(history, node, state.cut, state.others)
        items.append(_item(history, path, chosen, state.cut, times_ns.get(node)))
        if node in directories:
            raise ValueError("a directory has two names")
        if len(path) > _DEEPEST:
            raise ValueError(f"directories are nested more than {_DEEPEST} deep")
        if items[-1].node.kind == "directory":
            directories.add(node)
            children = sorted(entries[node].items())
            names += [((*path, name), child) for name, child in children if child is not None]
    return items


def fingerprint(items: list[Item]) -> bytes:
    """Return a hash that is equal for two trees only if a loader could not tell them apart.

    It covers modification times, because some loaders resume from the newest file.
    """
    digest = xxhash.xxh3_128()
    first: dict[int, tuple[bytes, ...]] = {}
    for item in items:
        names = item.path, first.setdefault(item.number, item.path)
        kind = item.node.kind, item.node.target, item.node.rooted
        status = item.mode, item.time_ns, item.size_bytes
        digest.update(repr((names, kind, status, item.extents)).encode())
    return digest.digest()


def _lands(history: History, index: int, cut: int, number: int) -> bool:
    return index < cut and (index < number or history.durable_at[index] <= cut)


def _item(
    history: History, path: tuple[bytes, ...], chosen: FileDamage, cut: int, time_ns: int | None
) -> Item:
    node = history.trace.nodes[chosen.node]
    mode, time_ns = node.mode, time_ns or node.time_ns
    for index, change in history.edits.get(chosen.node, {}).items():
        if not _lands(history, index, cut, chosen.version):
            continue
        if isinstance(change, Chmod):
            mode = change.mode
        else:
            time_ns = history.trace.steps[index].time_ns
    contents = version(history, chosen.node, cut, chosen.version)
    size_bytes = contents.size_bytes if chosen.size_bytes is None else chosen.size_bytes
    for patch in chosen.patches:
        other = version(history, chosen.node, cut, patch.version)
        span = patch.start_bytes, patch.end_bytes
        contents.replace(*span, other.between(*span))
    contents.resize(size_bytes)
    return Item(path, chosen.node, node, mode, time_ns, size_bytes, contents.merged())
