"""The snapshot managers, which save and load a job's state for each epoch."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

from durabench.checkpoint.files import StrPath, absolute
from durabench.checkpoint.snapshot.epochs import Device, EpochStore
from durabench.checkpoint.snapshot.file_names import FileNames
from durabench.checkpoint.snapshot.ranks import Ranks
from durabench.checkpoint.snapshot.states import NodeState


class BaseSnapshotManager:
    """What the two snapshot managers have in common.

    The first ``save`` makes a manager the only writer, until ``close``. Any number of processes may
    load. Tensors come back on the ``device`` given, or else on the one that they were saved from.
    """

    def __init__(self, epochs: EpochStore) -> None:
        self._epochs = epochs

    def epochs(self) -> list[int]:
        """Return the committed epochs, lowest first."""
        return self._epochs.names.committed()

    def close(self) -> None:
        """Release the lock, so that another process can save here."""
        self._epochs.lock.release()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()


class SnapshotManager(BaseSnapshotManager):
    """Keeps one node's state, as ``<db>.000003`` for epoch 3."""

    def __init__(self, db: StrPath, db_type: str = "minidb", *, max_to_keep: int | None = None):
        path = absolute(db)
        self._node = path.name
        super().__init__(
            EpochStore(FileNames(path.parent, path.name), db_type, max_to_keep, Ranks())
        )

    def save(self, epoch: int, state: Mapping[str, Any]) -> None:
        """Return once the epoch is committed and on stable storage."""
        self._epochs.save(epoch, {self._node: state})

    def load(self, epoch: int, device: Device = None) -> NodeState:
        return self._epochs.load(epoch, [self._node], device)[self._node]

    def load_latest(self, device: Device = None) -> tuple[int, NodeState] | None:
        """Return the last saved epoch that verifies, and its state, or ``None`` if none was committed."""
        found = self._epochs.load_latest([self._node], device)
        return (found[0], found[1][self._node]) if found else None


class MultiNodeSnapshotManager(BaseSnapshotManager):
    """Keeps a state for each node, as ``<db_prefix>/<node>.000003`` for epoch 3.

    With a ``torch.distributed`` ``group``, each rank saves nodes of its own to one shared directory,
    and all ranks must make the same calls.
    """

    def __init__(
        self,
        db_prefix: StrPath,
        db_type: str = "minidb",
        *,
        max_to_keep: int | None = None,
        group: object = None,
    ):
        names = FileNames(Path(db_prefix).absolute())
        super().__init__(EpochStore(names, db_type, max_to_keep, Ranks(group)))

    def save(self, epoch: int, states: Mapping[str, Mapping[str, Any]]) -> None:
        """Return once every node's file, and after them the commit, is on stable storage."""
        self._epochs.save(epoch, states)

    def load(self, epoch: int, device: Device = None) -> dict[str, NodeState]:
        """Return every node's state."""
        return self._epochs.load(epoch, None, device)

    def load_latest(self, device: Device = None) -> tuple[int, dict[str, NodeState]] | None:
        """Return the last saved epoch that verifies, and its states, or ``None`` if none was committed."""
        return self._epochs.load_latest(None, device)
