"""A disk in memory that is small enough for every crash state to be listed.

It offers the functions of ``savers/disk.py``, and promises only what POSIX does. A file's data is durable
once the file is flushed, and a name once its folder is. Changes to one name keep their order.
"""

import errno
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import PurePosixPath

ROOT = PurePosixPath("/checkpoints")
_PACKED_BYTES = 4

#: A folder's contents: each name with a file's bytes, or with another folder's contents.
Tree = tuple[tuple[str, "bytes | Tree"], ...]


@dataclass(eq=False)
class _File:
    """``versions`` are what a power cut may leave of it. The last is what a reader sees now."""

    versions: list[bytes]


@dataclass(eq=False)
class _Folder:
    """Its names as a reader sees them now, and as they are certain to survive."""

    now: dict[str, "_File | _Folder"] = field(default_factory=dict)
    durable: dict[str, "_File | _Folder"] = field(default_factory=dict)


@dataclass(eq=False)
class _NameChange:
    """Names that change together or not at all. ``None`` removes one."""

    folder: _Folder
    entries: dict[tuple[_Folder, str], _File | _Folder | None]
    #: A flush of it has failed. The kernel then counts it as written, so no later flush keeps it.
    forgotten: bool = False


class ModelDisk:
    """``before_change`` is called before each change. If it returns true, that change fails."""

    def __init__(self, tree: Tree, before_change: Callable[[], bool] = lambda: False) -> None:
        self._root, self._before_change = _built(tree), before_change
        self._pending: list[_NameChange] = []

    def pack(self, step: int) -> bytes:
        return bytes([step + 1] * _PACKED_BYTES)

    def unpack(self, data: bytes) -> int:
        if not data or data != self.pack(data[0] - 1):
            raise ValueError("damaged")
        return data[0] - 1

    def names(self, path: PurePosixPath) -> list[str]:
        return sorted(self._find(path, _Folder).now)

    def read(self, path: PurePosixPath) -> bytes:
        return self._find(path, _File).versions[-1]

    def write(self, path: PurePosixPath, data: bytes) -> None:
        self._change()
        if path.name not in self._find(path.parent, _Folder).now:
            self._set({path: _File([b""])})
        file = self._find(path, _File)
        for written in (b"", data[: len(data) // 2]):
            file.versions.append(written)
            self._change()
        file.versions.append(data)

    def flush(self, path: PurePosixPath) -> None:
        node, failed = self._find(path, object), self._before_change()
        if isinstance(node, _File):
            node.versions = node.versions[:1] if failed else node.versions[-1:]
        else:
            own = [c for c in self._pending if c.folder is node and not c.forgotten]
            for change in own:
                change.forgotten = failed
            self._make_durable([] if failed else own)
        if failed:
            raise OSError(errno.EIO, "flush")

    def mkdir(self, path: PurePosixPath) -> None:
        if path.name in self.names(path.parent):
            raise OSError(errno.EEXIST, path)
        self._change()
        self._set({path: _Folder()})

    def rename(self, source: PurePosixPath, target: PurePosixPath) -> None:
        node, old = (
            self._find(source, object),
            self._find(target.parent, _Folder).now.get(target.name),
        )
        occupied = old and (type(old) is not type(node) or (isinstance(old, _Folder) and old.now))
        if occupied or source in target.parents:
            raise OSError(errno.EINVAL, target)
        self._change()
        self._set({target: node, source: None})

    def delete(self, path: PurePosixPath) -> None:
        try:
            node = self._find(path, object)
        except FileNotFoundError:
            return
        for name in sorted(node.now) if isinstance(node, _Folder) else []:
            self.delete(path / name)
        self._change()
        self._set({path: None})

    def after_a_kill(self) -> Tree:
        return next(_trees(self._root, lambda folder: folder.now, lambda file: file.versions[-1:]))

    def after_a_power_cut(self) -> set[Tree]:
        # Changes inside a folder that no cut can bring back would only multiply the work.
        reachable = list(self._folders_under(self._root))
        self._pending = [change for change in self._pending if change.folder in reachable]
        trees: set[Tree] = set()
        for count in range(len(self._pending) + 1):
            for kept in itertools.combinations(self._pending, count):
                if len(self._with_earlier(list(kept))) == count:
                    trees.update(
                        _trees(self._root, _names_with(kept), lambda file: set(file.versions))
                    )
        return trees

    def _folders_under(self, folder: _Folder) -> Iterator[_Folder]:
        """Yield the folder, and each one that it may hold after a power cut."""
        yield folder
        pending = (n for c in self._pending for (f, _), n in c.entries.items() if f is folder)
        for node in {*folder.durable.values(), *pending}:
            if isinstance(node, _Folder):
                yield from self._folders_under(node)

    def _change(self) -> None:
        if self._before_change():
            raise OSError(errno.EIO, "change")

    def _find(self, path: PurePosixPath, kind: type) -> "_File | _Folder":
        node = self._root
        for name in path.relative_to(ROOT).parts:
            if not isinstance(node, _Folder) or name not in node.now:
                raise OSError(errno.ENOENT, path)
            node = node.now[name]
        if not isinstance(node, kind):
            raise OSError(errno.EINVAL, path)
        return node

    def _set(self, nodes: dict[PurePosixPath, _File | _Folder | None]) -> None:
        """Change names. A flush of the first one's folder makes them all durable."""
        entries = {(self._find(p.parent, _Folder), p.name): node for p, node in nodes.items()}
        for (folder, name), node in entries.items():
            _put(folder.now, name, node)
        self._pending.append(_NameChange(next(iter(entries))[0], entries))

    def _with_earlier(self, changes: list[_NameChange]) -> list[_NameChange]:
        """Add the pending changes that came before these to any of the same names."""
        chosen, names = [], set()
        for change in reversed(self._pending):
            if change in changes or names & change.entries.keys():
                chosen.insert(0, change)
                names |= change.entries.keys()
        return chosen

    def _make_durable(self, changes: list[_NameChange]) -> None:
        for change in self._with_earlier(changes):
            self._pending.remove(change)
            for (folder, name), node in change.entries.items():
                _put(folder.durable, name, node)


def _put(names: dict, name: str, node: _File | _Folder | None) -> None:
    if node is None:
        names.pop(name, None)
    else:
        names[name] = node


def _built(tree: Tree) -> _Folder:
    names = {
        name: _File([item]) if isinstance(item, bytes) else _built(item) for name, item in tree
    }
    return _Folder(names, dict(names))


def _names_with(kept: tuple[_NameChange, ...]) -> Callable[[_Folder], dict]:
    def names_of(folder: _Folder) -> dict:
        names = dict(folder.durable)
        for change in kept:
            for (owner, name), node in change.entries.items():
                if owner is folder:
                    _put(names, name, node)
        return names

    return names_of


def _trees(folder: _Folder, names_of: Callable, versions_of: Callable) -> Iterator[Tree]:
    """Yield the folder's contents with every choice of a version for each file."""
    choices = [
        [
            (name, item)
            for item in (
                versions_of(node)
                if isinstance(node, _File)
                else _trees(node, names_of, versions_of)
            )
        ]
        for name, node in sorted(names_of(folder).items())
    ]
    yield from itertools.product(*choices)
