"""Saves and loads epochs. A save writes each node's file, then the commit, and then deletes old epochs.

When an epoch that already has a commit is saved again, its files are first written under other
names, called staged files. They are moved into place after the new commit. So at every moment the
epoch is either the old save or the new one, whole.
"""

import errno
import operator
import time
import warnings
from collections.abc import Collection, Mapping
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import torch

from durabench.checkpoint import fallback
from durabench.checkpoint.blobs import store
from durabench.checkpoint.errors import DamagedCheckpointError
from durabench.checkpoint.io.directories import flush_names
from durabench.checkpoint.io.locks import WriterLock
from durabench.checkpoint.rotation import Rotation
from durabench.checkpoint.snapshot import commits, states
from durabench.checkpoint.snapshot.commits import Commit
from durabench.checkpoint.snapshot.file_names import FileNames, StagedFile
from durabench.checkpoint.snapshot.ranks import Ranks
from durabench.checkpoint.snapshot.states import NodeState

Device = torch.device | str | None
_READ_ATTEMPTS = 20


class EpochStore:
    """The epochs of one job on disk. Both snapshot managers do all their work through it."""

    def __init__(
        self, names: FileNames, db_type: str, max_to_keep: int | None, ranks: Ranks
    ) -> None:
        if max_to_keep is not None and operator.index(max_to_keep) < 1:
            raise ValueError(f"max_to_keep must be at least 1, or None, not {max_to_keep}.")
        self.names = names
        self.ranks = ranks
        self.lock = WriterLock(names.place, beside=names.only_node is not None)
        self._db_type = db_type
        self._checksummed = store.find_type(db_type).checksummed
        self._max_to_keep = max_to_keep
        self._serial: int | None = None
        #: To the rotation, an epoch goes by the name of its commit file.
        self._rotation = Rotation(names.directory)

    def save(self, epoch: int, nodes: Mapping[str, Mapping[str, Any]]) -> None:
        epoch = _checked(epoch)
        self._all_nodes(nodes)
        with ExitStack() as held:
            serial, again = self.ranks.on_rank_zero(lambda: self._begin(epoch, held))
            written = self.ranks.on_each(
                lambda: {
                    n: self._write(StagedFile(n, epoch, serial), again, nodes[n]) for n in nodes
                }
            )
            crcs = {node: crc for part in written for node, crc in part.items()}
            self.ranks.on_rank_zero(
                lambda: self._commit(Commit(epoch, serial, self._db_type, crcs))
            )

    def load(
        self, epoch: int, nodes: Collection[str] | None, device: Device
    ) -> dict[str, NodeState]:
        """Load one epoch: all of its nodes, or with ``nodes`` only those of this rank.

        In the second case, the ranks together must name exactly the nodes that the epoch has.
        """
        self._note_resume()
        commit = self.ranks.on_rank_zero(lambda: self._commit_of(_checked(epoch)))
        return self._load(commit, nodes, device)

    def load_latest(
        self, nodes: Collection[str] | None, device: Device
    ) -> tuple[int, dict[str, NodeState]] | None:
        for _ in range(_READ_ATTEMPTS):
            self._note_resume()
            whole, unreadable = self.ranks.on_rank_zero(self._commits)
            troubles = list(unreadable)
            found = fallback.first_whole(whole, lambda c: self._load(c, nodes, device), troubles)
            # If the commits have changed, a writer deleted those files meanwhile, so try again.
            if not troubles or self.ranks.on_rank_zero(self._commits) == (whole, unreadable):
                break
        if found:
            fallback.warn_of_fallback(troubles, f"epoch {found[0].epoch}")
            return found[0].epoch, found[1]
        troubles = troubles or self.ranks.on_rank_zero(self._missing_commits)
        if troubles:
            raise fallback.none_whole(self.names.place, troubles)
        return None

    def _note_resume(self) -> None:
        # Only rank 0 takes the lock. A directory that cannot be listed is for the load to report.
        if self.ranks.is_rank_zero():
            with suppress(OSError):
                self.lock.note_resume(self.names.committed())

    def _all_nodes(self, own: Collection[str]) -> list[str]:
        """Return the nodes of all ranks. Refuse a name that is repeated or cannot be a file's name."""
        paths = self.ranks.on_each(lambda: [(node, self.names.node(node, 0)) for node in own])
        nodes = sorted(node for part in paths for node, _ in part)
        if not nodes or len(set(nodes)) < len(nodes):
            raise ValueError(f"A job needs nodes, each with a name of its own, unlike {nodes}.")
        return nodes

    def _missing_commits(self) -> list[str]:
        """Return a complaint if there are node files with no commit, other than from a first save.

        The node files are listed first, because a writer may be making its first save just now.
        """
        written = self.names.written()
        if not written or self.names.first_save.exists() or self.names.committed():
            return []
        return [f"Epoch {written[-1]} has files, but {self.names.commit(written[-1])} is missing."]

    def _begin(self, epoch: int, held: ExitStack) -> tuple[int, bool]:
        """Take the lock. Return this save's serial, and whether its files must be staged."""
        if held.enter_context(self.lock.writing(self.names.committed)):
            self._serial = None
        if self._serial is None:
            self._serial = self._highest_serial()
        self._serial += 1
        committed = self.names.committed()
        if not committed and not self.names.written():
            self.names.first_save.touch()
            flush_names(self.names.directory)
        # A crashed save may have left a staged file with this same serial. Staging again overwrites
        # it, where otherwise the new commit would make it look valid.
        staged = [file.epoch for file in self.names.all_staged()]
        return self._serial, epoch in committed + staged

    def _highest_serial(self) -> int:
        whole, unreadable = self._commits()
        highest = max((commit.serial for commit in whole), default=0)
        # A commit that cannot be read now may be readable later, and must not then outrank this
        # save. No count of saves comes near the time in nanoseconds.
        return max(highest, time.time_ns()) if unreadable else highest

    def _write(self, file: StagedFile, again: bool, state: Mapping[str, Any]) -> int | None:
        path = self.names.staged(file) if again else self.names.node(file.node, file.epoch)
        store.save(states.to_blobs(state, list(file)), path, self._db_type)
        return None if self._checksummed else commits.crc_of_file(path)

    def _commit(self, commit: Commit) -> None:
        self.lock.confirm()
        commits.write(commit, self.names.commit(commit.epoch))
        self.lock.confirm()
        # The save is durable whatever happens next, and the next save finishes any tidying that
        # fails.
        for tidy in (self._settle_staged, lambda: self._delete_old(commit)):
            try:
                tidy()
            except OSError as error:
                warnings.warn(f"An old file could not be cleared away: {error}", stacklevel=1)
        self._rotation.saved(self._name_of(commit), self._files_of(commit))

    def _settle_staged(self) -> None:
        """Move each committed staged file into place, and delete the other staged files."""
        self.names.first_save.unlink(missing_ok=True)
        for file in self.names.all_staged():
            try:
                commit = self._commit_of(file.epoch)
            except (FileNotFoundError, DamagedCheckpointError):
                commit = None
            if commit and commit.serial == file.serial and file.node in commit.nodes:
                self.names.staged(file).replace(self.names.node(file.node, file.epoch))
            else:
                self.names.staged(file).unlink()

    def _delete_old(self, newest: Commit) -> None:
        if self._max_to_keep is None:
            return
        older = {self._name_of(old): old for old in self._commits()[0] if old.epoch != newest.epoch}
        files = {name: self._files_of(old) for name, old in older.items()}
        unwanted = self._rotation.to_delete(
            files, self._max_to_keep - 1, lambda name: self._verify(older[name])
        )
        # Go newest first, so that an epoch that cannot be deleted does not block the deletion of
        # every later one.
        for old in (older[name] for name in unwanted):
            self.lock.confirm()
            for path in self._files_of(old):
                path.unlink(missing_ok=True)
            # Delete the commit last. After a crash, it tells the next save to finish the deletion.
            self.names.commit(old.epoch).unlink()

    def _verify(self, commit: Commit) -> None:
        for node in commit.nodes:
            self._read(commit, node, "cpu")

    def _files_of(self, commit: Commit) -> list[Path]:
        return [self.names.node(node, commit.epoch) for node in commit.nodes]

    def _name_of(self, commit: Commit) -> str:
        return self.names.commit(commit.epoch).name

    def _commits(self) -> tuple[list[Commit], list[str]]:
        """Return the readable commits, latest first, and what is wrong with each of the others."""
        whole, troubles = list[Commit](), list[str]()
        for epoch in self.names.committed():
            if found := fallback.first_whole([epoch], self._commit_of, troubles):
                whole.append(found[1])
        return sorted(whole, key=lambda commit: (commit.serial, commit.epoch))[::-1], troubles

    def _commit_of(self, epoch: int) -> Commit:
        path = self.names.commit(epoch)
        with suppress(FileNotFoundError):
            return commits.read(path, epoch)
        others = ", ".join(map(str, self.names.committed()[-10:])) or "none"
        message = f"Epoch {epoch} is not committed (the highest that are: {others})"
        raise FileNotFoundError(errno.ENOENT, message, str(path))

    def _load(
        self, commit: Commit, own: Collection[str] | None, device: Device
    ) -> dict[str, NodeState]:
        path, saved = self.names.commit(commit.epoch), sorted(commit.nodes)
        if commit.db_type != self._db_type:
            raise ValueError(f"{path} is for db_type {commit.db_type!r}, not {self._db_type!r}.")
        if own is not None and (asked := self._all_nodes(own)) != saved:
            raise ValueError(f"{path} is for the nodes {saved}, but this job has {asked}.")
        nodes = commit.nodes if own is None else own
        loaded: dict[str, NodeState] = {}
        # Only rank 0 deletes epochs, so the other ranks need not look at every node's file.
        files = self._files_of(commit) if self.ranks.is_rank_zero() else []
        with self._rotation.loading(self._name_of(commit), files):
            self.ranks.on_each(
                lambda: loaded.update({n: self._read(commit, n, device) for n in nodes})
            )
        return loaded

    def _read(self, commit: Commit, node: str, device: Device) -> NodeState:
        staged = self.names.staged(StagedFile(node, commit.epoch, commit.serial))
        if staged.exists():
            with suppress(FileNotFoundError):  # A writer has just moved it into place.
                return self._read_at(staged, commit, node, device)
        return self._read_at(self.names.node(node, commit.epoch), commit, node, device)

    def _read_at(self, path: Path, commit: Commit, node: str, device: Device) -> NodeState:
        crc = commit.nodes[node]
        if crc is not None and crc != commits.crc_of_file(path):
            raise DamagedCheckpointError(f"{path} is damaged: it fails its commit's checksum.")
        blobs = store.load(path, None, commit.db_type, device is None, device or "cpu")
        if states.stamp_of(blobs) != [node, commit.epoch, commit.serial]:
            raise DamagedCheckpointError(f"{path} is from another save than its commit.")
        return states.from_blobs(blobs)


def _checked(epoch: int) -> int:
    if operator.index(epoch) < 0:
        raise ValueError(f"Epochs count from 0, so there is no epoch {epoch}.")
    return int(epoch)
