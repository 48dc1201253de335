"""Publishes a folder that every rank of a job writes into.

Rank 0 makes the staging folder, and the framework writes there on all ranks. Then one rank on each
host flushes, since each host has its own cache. Rank 0 publishes once all have done so.
"""

import os
import socket
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import torch.distributed as dist

from durabench.checkpoint.errors import DamagedCheckpointError
from durabench.checkpoint.io import staging, trees
from durabench.checkpoint.publishing import Publication
from durabench.checkpoint.runtime.process_identity import ProcessIdentity
from durabench.checkpoint.snapshot.ranks import Ranks
from durabench.integrations.common import guards, wholeness


def all_ranks() -> Ranks:
    return Ranks(dist.group.WORLD if dist.is_available() and dist.is_initialized() else None)


@contextmanager
def saving_folder(final: Path, stage_in: Path | None = None) -> Iterator[Path]:
    """Yield the folder for this rank to write in. After the block, it is durably at ``final``.

    Every rank must call this. Files that something else put in an old ``final`` stay there.
    """
    ranks = all_ranks()
    with ExitStack() as stack:
        publications: list[Publication] = []

        def stage() -> Path:
            publications.append(publication := Publication(os.path.realpath(final), stage_in))
            stack.callback(publication.close)
            publication.staged.mkdir()
            return publication.staged

        staged = ranks.on_rank_zero(stage)
        ranks.on_each(lambda: check_shared(staged))
        # An error here goes straight up. The other ranks may be in one of the framework's own
        # collectives, and could not join one of ours.
        yield staged
        # This is also the barrier after which no rank writes.
        writers = ranks.on_each(_this_process)
        found = ranks.on_each(lambda: _flush_for_host(staged, writers))
        ranks.on_rank_zero(lambda: _commit(publications[0], set().union(*found)))


def check_shared(staged: Path) -> None:
    """Raise unless this rank sees the staging folder that another rank made."""
    if not trees.mode_of(staged.with_name(staging.CLAIM)):
        raise guards.not_covered(
            f"a folder that the ranks do not share, as {staged.parents[1]} is not",
            "Save to storage that every node has mounted at that path",
        )


def _this_process() -> tuple[str, ProcessIdentity]:
    return socket.gethostname(), ProcessIdentity.current()


def _flush_for_host(staged: Path, writers: list[tuple[str, ProcessIdentity]]) -> list[str]:
    """Return the files that this host sees. Its first rank flushes them, but rank 0 does so later."""
    me = _this_process()
    neighbours = [
        writer for writer in writers if (writer[0], writer[1].scope) == (me[0], me[1].scope)
    ]
    if me != neighbours[0]:
        return []
    if me != writers[0]:
        trees.flush(staged)
    return trees.files_under(staged)


def _commit(publication: Publication, names: set[str]) -> None:
    staged = publication.staged
    if not names:
        raise guards.not_covered(
            "code that writes the checkpoint somewhere else",
            f"Nothing was written for {staged.name}",
        )
    wholeness.write_manifest(staged, names)
    if unseen := names.difference(trees.files_under(staged)):
        raise guards.not_covered(
            f"a mount on which rank 0 cannot yet see {min(unseen)}, which another node wrote",
            "Turn off the mount's cache of names",
        )
    # Safetensors and torch both ignore an error from close, which is when NFS reports a full disk.
    for name in names:
        wholeness.check_by_name(staged / name, checksums=False)
    publication.commit(_written_by_others(publication.final))


def _written_by_others(old: Path) -> Callable[[str], bool]:
    ours: list[str] = []
    with suppress(DamagedCheckpointError):
        ours = wholeness.listed_files(old) or []
    return lambda name: name not in ours
