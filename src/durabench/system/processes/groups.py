"""Runs code under test as the ranks of one ``torch.distributed`` job, in children on this host.

The parent stays outside the job, so it can kill every rank and then judge what they left. For the
processes of durabench itself that time a run side by side, see ``teams``.
"""

import math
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

from durabench.system.processes.children import Channel, Child, ChildError, forked, hung, readable
from durabench.system.processes.patience import Patience, longest_wait_s
from durabench.system.processes.symptoms import harness_work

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
        Time for which the machine keeps the ranks waiting does not count towards ``timeout_s``.
        """
        messages: dict[int, Any] = {}
        waiting = dict(enumerate(self._children))
        errors: dict[int, ChildError] = {}
        patience = Patience([child.pid for child in self._children], timeout_s)
        deadline_s = math.inf
        while waiting and time.monotonic() < deadline_s:
            ready = readable([child.channel.fileno() for child in waiting.values()], _POLL_S)
            for rank, child in list(waiting.items()):
                if child.channel.fileno() in ready or (not ready and child.exited()):
                    del waiting[rank]
                    try:
                        messages[rank] = child.receive(timeout_s)
                    except ChildError as error:
                        errors[rank] = error
                        deadline_s = min(deadline_s, time.monotonic() + grace_s)
            if waiting and patience.spent():
                break
        errors |= {rank: hung(timeout_s, patience.held_up) for rank in waiting}
        if errors:
            # The first to fail is the cause; the others fail because it has gone.
            rank, first = next(iter(errors.items()))
            raise first.on_rank(rank) if len(self._children) > 1 else first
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
                with harness_work("connect the ranks"):
                    # The parent must be first to give up, since only it can tell a hang from a delay.
                    join_group(open_store(), rank, ranks, 2 * longest_wait_s(timeout_s), local=True)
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
