"""Kills a writer once its files have grown by a chosen amount, which needs no call to be paused."""

import os
import random
from functools import partial
from pathlib import Path

from durabench.engines.live.attempt import Attempt, Strike, save_number, saves_ended
from durabench.engines.live.flushed_copies import unless_gone
from durabench.system.linux.fuse_limits import on_fuse
from durabench.system.syscalls.arguments import write_length_bytes

#: Kills in mid-write fall within this part of a save, clear of its two ends.
_EARLIEST_SHARE, _LATEST_SHARE = 0.05, 0.85
_POLL_S = 0.001
_SECTOR_BYTES = 512


def mid_write_strikes(size_bytes: int, save: int, count: int, seed: int) -> list[list[Strike]]:
    """Return one kill in each equal stretch of a save, each with a strike to fall back on.

    A saver that compresses may never write the chosen share of the bank's size. It is then killed at
    its first bytes.
    """
    chance = random.Random(seed)
    stretch = (_LATEST_SHARE - _EARLIEST_SHARE) / count
    shares = [_EARLIEST_SHARE + stretch * (n + chance.random()) for n in range(count)]
    strike = partial(_in_writes, save=save, size_bytes=max(size_bytes, 1))
    return [[partial(strike, share=share), partial(strike, share=0)] for share in shares]


def _in_writes(run: Attempt, save: int, share: float, size_bytes: int) -> None:
    """Strike once the files have grown by ``share`` of the bank, even inside one long write."""
    before = _files(run.directory)
    # Preallocation makes a file look written, so from then on only the bytes asked for can count.
    preallocated, asked_bytes = False, 0
    # s3fs does not list a new file until it has been closed, so on FUSE the writes are counted too.
    counts_writes, counted_bytes = on_fuse(run.directory), 0
    while not run.writer.finished:
        paused = run.poll(_POLL_S)
        action, progress = paused.call.action if paused else None, run.progress
        if save_number(progress) < save:
            # Printing an acknowledgement is no call on the directory, so a look always follows one.
            if not paused:
                before = _files(run.directory)
        elif saves_ended(progress) < save:
            written_bytes = sum(size for _, _, size in _files(run.directory) - before)
            written_bytes = max(written_bytes, counted_bytes)
            if preallocated and action not in ("flush", "close", "rename"):
                written_bytes = min(written_bytes, asked_bytes)
            if written_bytes >= max(share * size_bytes, 1):
                written = min(written_bytes / size_bytes, 1)
                run.point = f"with {written:.0%} of step {progress.begun_step} written"
                return
            preallocated |= action == "resize"
            if paused and action == "write":
                asked_bytes += paused.call.size_bytes or size_bytes
            if paused and action == "write" and counts_writes:
                with unless_gone():
                    counted_bytes += write_length_bytes(paused.call.notification)
        if paused:
            run.release(paused)


def _files(directory: Path) -> set[tuple[int, int, int]]:
    """Return each file's inode, time of change and bytes stored."""
    files = set()
    for parent, _, names in os.walk(directory):
        for name in names:
            with unless_gone():
                status = os.lstat(os.path.join(parent, name))
                # Some filesystems report no blocks at all.
                allocated_bytes = status.st_blocks * _SECTOR_BYTES or status.st_size
                files.add((status.st_ino, status.st_mtime_ns, min(status.st_size, allocated_bytes)))
    return files
