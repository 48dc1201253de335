"""The names of a job's files."""

import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

_EPOCH = "([0-9]{6}|[1-9][0-9]{6,})"


class StagedFile(NamedTuple):
    """A node's file of an epoch that is saved again, while the earlier save still has the name."""

    node: str
    epoch: int
    serial: int


@dataclass(frozen=True)
class FileNames:
    directory: Path
    #: The one node, where several databases may share the directory. ``None``: it is all one job's.
    only_node: str | None = None

    def node(self, node: str, epoch: int) -> Path:
        if not isinstance(node, str) or not node or "/" in node:
            raise ValueError(f"A node's name must be fit to be a file's name, unlike {node!r}.")
        return self.directory / f"{node}.{epoch:06d}"

    def commit(self, epoch: int) -> Path:
        return self.directory / f"{self._prefix}{epoch:06d}.commit"

    def staged(self, file: StagedFile) -> Path:
        return self.directory / f".{self.node(file.node, file.epoch).name}.{file.serial}.new"

    @property
    def first_save(self) -> Path:
        """An empty file that tells an unfinished first save from commits that have gone missing."""
        return self.directory / f".{self._prefix}first-save"

    @property
    def place(self) -> Path:
        return self.directory / (self.only_node or "")

    def committed(self) -> list[int]:
        matches = self._matches(rf"{re.escape(self._prefix)}{_EPOCH}\.commit")
        return sorted(int(match[1]) for match in matches)

    def written(self) -> list[int]:
        return sorted({int(match[2]) for match in self._matches(self._node_pattern)})

    def all_staged(self) -> list[StagedFile]:
        matches = self._matches(rf"\.{self._node_pattern}\.([1-9][0-9]*)\.new")
        return [StagedFile(match[1], int(match[2]), int(match[3])) for match in matches]

    @property
    def _prefix(self) -> str:
        return f"{self.only_node}." if self.only_node else ""

    @property
    def _node_pattern(self) -> str:
        return rf"({re.escape(self.only_node) if self.only_node else '.+'})\.{_EPOCH}"

    def _matches(self, pattern: str) -> list[re.Match[str]]:
        try:
            names = os.listdir(self.directory)
        except FileNotFoundError:
            return []
        return list(filter(None, map(re.compile(pattern, re.DOTALL).fullmatch, names)))
