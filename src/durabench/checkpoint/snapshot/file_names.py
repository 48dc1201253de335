"""The names of the files in which a job's epochs are kept."""

import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

_EPOCH = "([0-9]{6}|[1-9][0-9]{6,})"


class StagedFile(NamedTuple):
    """A node's file of an epoch that is being saved again, before it replaces the earlier save's."""

    node: str
    epoch: int
    serial: int


@dataclass(frozen=True)
class FileNames:
    """Builds the paths of one job's files, and lists the files that exist."""

    directory: Path
    #: The name of the job's only node, which prefixes every file so that jobs can share the
    #: directory. With ``None``, the job has the directory to itself.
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
        """An empty file that exists during the first save.

        Without it, node files with no commit mean that the commits have been lost.
        """
        return self.directory / f".{self._prefix}first-save"

    @property
    def place(self) -> Path:
        """The path that the user gave to the manager."""
        return self.directory / (self.only_node or "")

    def committed(self) -> list[int]:
        """Return the epochs that have a commit file, lowest first."""
        matches = self._matches(rf"{re.escape(self._prefix)}{_EPOCH}\.commit")
        return sorted(int(match[1]) for match in matches)

    def written(self) -> list[int]:
        """Return the epochs that have any node's file, lowest first."""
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
