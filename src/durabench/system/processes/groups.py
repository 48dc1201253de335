"""Runs code under test as the ranks of one ``torch.distributed`` job, in children on this host.

The parent stays outside the job, so it can kill every rank and then judge what they left. For the
processes of durabench itself that time a run side by side, see ``teams``.
"""

import os
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

from durabench.system.processes.children import Channel, Child, ChildError, forked, readable

_POLL_S = 0.05


def join_group(store: dist.Store, rank: int, ranks: int, timeout_s: float, local: bool) -> None:
    """Make this process one rank of a gloo process group. ``local`` means that all share this host.

    Call it only in a child. A process group starts threads, after which forking is unsafe.
    """
    if local:
        os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
        # The ranks share the cores, and one rank's idle OpenMP threads would spin on another's.
        torch.set_num_threads(max(torch.get_num_threads() // ranks, 1))
    timeout = timedelta(seconds=timeout_s)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=ranks, timeout=timeout)


def barrier() -> None:
    """Wait for the other ranks, if there are any."""
    if dist.is_available() and dist.is_initialized():
        dist.barrier()


@contextmanager
def local_store() -> Iterator[Callable[[], dist.Store]]:
    """Yield a function that opens one key-value store, in this process or in any forked from it.

    The store's file has no name, so even a killed run leaves nothing behind.
    """
    with tempfile.TemporaryFile() as file:
        yield lambda: dist.FileStore(f"/proc/self/fd/{file.fileno()}", -1)


class ForkedRanks:
    """A parent's handle on the children that it forked as ranks. The parent is not a rank itself."""

    def __init__(self, children: list[Child]) -> None:
        self._children = children

    def send(self, message: object) -> None:
        for child in self._children:
            child.channel.send(message)

    def receive(self, timeout_s: float, grace_s: float = 0) -> list[Any]:
        """Return the next message from each rank, or raise the earliest failure as ``ChildError``.

        Once a rank has failed, the others may run on for ``grace_s`` before that error is raised.
        """
        if len(self._children) == 1:
            return [self._children[0].receive(timeout_s)]
        messages: dict[int, Any] = {}
        waiting = dict(enumerate(self._children))
        errors = []
        deadline_s = time.monotonic() + timeout_s
        while waiting and time.monotonic() < deadline_s:
            ready = readable([child.channel.fileno() for child in waiting.values()], _POLL_S)
            for rank, child in list(waiting.items()):
                if child.channel.fileno() in ready or child.exited():
                    del waiting[rank]
                    try:
                        messages[rank] = child.receive(timeout_s)
                    except ChildError as error:
                        errors.append(f"{error} (rank {rank})")
                        deadline_s = min(deadline_s, time.monotonic() + grace_s)
        # The first to fail is the cause; the others fail because it has gone.
        errors += [f"hung for {timeout_s:.3g} s (rank {rank})" for rank in waiting]
        if errors:
            raise ChildError(errors[0])
        return [messages[rank] for rank in sorted(messages)]


@contextmanager
def forked_group(
    ranks: int, body: Callable[[Channel, int], object], timeout_s: float
) -> Iterator[ForkedRanks]:
    """Run ``body`` in one child for each rank. A single rank gets no process group."""
    with ExitStack() as stack:
        open_store = stack.enter_context(local_store()) if ranks > 1 else None

        def member(channel: Channel, rank: int) -> None:
            if open_store:
                join_group(open_store(), rank, ranks, timeout_s, local=True)
            body(channel, rank)

        yield ForkedRanks(
            [stack.enter_context(forked(partial(member, rank=r))) for r in range(ranks)]
        )


def call_group(ranks: int, function: Callable[[int], Any], timeout_s: float) -> list[Any]:
    """Call ``function`` as each rank and return the results, or raise ``ChildError``."""

    def body(channel: Channel, rank: int) -> None:
        result = function(rank)
        # A rank that exited early would close connections that the others are still using.
        barrier()
        channel.send(result)

    with forked_group(ranks, body, timeout_s) as group:
        return group.receive(timeout_s)
