"""A one-process strategy over many ranks: each saves its shard, and rank 0 commits once all have.

    rank-R/slot-S/        rank R's shard, saved there by the strategy
    commit-STEP-S         empty; the highest step names the slot that holds a whole checkpoint

Saves alternate between two slots, so the committed one is never touched. ``overwrite``, whose nature
is to reuse its file, gets one. Only rank 0 reads the commit, so the directory need not be shared.
"""

import os
import re
from dataclasses import replace
from pathlib import Path

import torch
import torch.distributed as dist

from durabench.checkpoint.files import flush_directory
from durabench.records.errors import BadInputError
from durabench.strategies.background import InBackground
from durabench.strategies.contract import Layout, RankSupport, State, Strategy, StrategySpec

#: Among a strategy's needs: every rank must see one directory.
SHARED = "sharing one directory between hosts"
_COMMIT = re.compile(r"commit-([0-9]+)-([01])")


class Sharded:
    def __init__(self, directory: Path, layout: Layout, inner: StrategySpec) -> None:
        self._directory = directory
        self._flushes = "dirsync" in inner.needs
        own = directory / f"rank-{dist.get_rank()}"
        self._slots = [own / f"slot-{slot}" for slot in range(_slots(inner))]
        self._savers = [inner.build(slot, layout) for slot in self._slots]
        self._last = self._savers[0]

    @property
    def phases_s(self) -> dict[str, float]:
        return getattr(self._last, "phases_s", {})

    @property
    def io_mode(self) -> str:
        return getattr(self._last, "io_mode", "")

    def save(self, state: State, step: int) -> None:
        slot = (self._committed_slot() + 1) % len(self._slots)
        if not self._slots[slot].is_dir():
            self._slots[slot].mkdir(parents=True)
        # Every time, since the process that made these folders may have died before flushing them.
        self._flush(self._slots[slot].parent, self._directory)
        self._last = self._savers[slot]
        self._last.save(state, step)
        # A rank that raised never arrives, and then this fails on the others.
        dist.barrier()
        if dist.get_rank() == 0:
            self._commit(f"commit-{step}-{slot}")
        dist.barrier()

    def load(self) -> State | None:
        slot = self._committed_slot()
        return None if slot < 0 else self._savers[slot].load()

    def _commits(self) -> list[re.Match[str]]:
        matches = filter(None, map(_COMMIT.fullmatch, os.listdir(self._directory)))
        return sorted(matches, key=lambda match: int(match[1]))

    def _committed_slot(self) -> int:
        commits = self._commits() if dist.get_rank() == 0 else []
        slot = torch.tensor(int(commits[-1][2]) if commits else -1)
        dist.broadcast(slot, 0)
        return int(slot)

    def _commit(self, name: str) -> None:
        (self._directory / name).write_bytes(b"")
        self._flush(self._directory)
        for old in self._commits():
            if old[0] != name:
                (self._directory / old[0]).unlink()

    def _flush(self, *directories: Path) -> None:
        for directory in directories if self._flushes else ():
            flush_directory(directory)


def _slots(inner: StrategySpec) -> int:
    return 1 if inner.in_place else 2


def over_ranks(spec: StrategySpec) -> StrategySpec:
    """``dcp`` and a user's class are collective already, and get the process group as it is."""
    if spec.rank_support is RankSupport.COLLECTIVE_IN_ONE_DIRECTORY:
        return replace(spec, needs=spec.needs | {SHARED})
    if spec.rank_support is RankSupport.COLLECTIVE:
        return spec
    if spec.rank_support is RankSupport.NONE:
        raise BadInputError(
            f"{spec.name} runs in one process only. With several ranks, choose a recipe, durable, "
            "dcp or your own class."
        )
    # The wait for the other ranks belongs in the background too, so the snapshot goes outside.
    inner = spec.blocking or spec

    def build(directory: Path, layout: Layout) -> Strategy:
        sharded = Sharded(directory, layout, inner)
        return sharded if inner is spec else InBackground(sharded)

    return replace(spec, build=build, keeps=inner.keeps * _slots(inner))
