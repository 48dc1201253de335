"""The processes that time a run together: one alone, several on this host, or torchrun's.

They run the same code, and meet through a ``torch.distributed`` store, which needs no threads. Only
durations pass between them, never the reading of a clock.
"""

import itertools
import os
import pickle
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from datetime import timedelta
from functools import partial
from typing import TypeVar

import torch.distributed as dist

from durabench.records.errors import BadInputError, UntestableError
from durabench.system.processes.children import Channel, ChildError, describe, forked
from durabench.system.processes.groups import join_group, local_store

_T = TypeVar("_T")
_BEAT_S = 1.0
_SILENCE_S = 20.0
_START_S = 120.0
_REFUSAL = "refusal"


class Team:
    """A team of one, and the interface of the larger ones."""

    rank = 0
    size = 1
    #: How many of its ranks are on this host.
    local_size = 1

    def gather(self, value: _T) -> list[_T]:
        """Every rank's value, on every rank."""
        return [value]

    def new_group(self, timeout_s: float) -> Callable[[], None]:
        """What a child of each rank calls to form a process group with the others' children."""
        return lambda: None

    def together(self, work: Callable[[], _T]) -> list[_T]:
        """Every rank's result. If the child of any rank failed, a ``ChildError`` on all."""
        try:
            mine: _T | ChildError = work()
        except ChildError as error:
            mine = ChildError(f"{error} (rank {self.rank})") if self.size > 1 else error
        results = self.gather(mine)
        if errors := [result for result in results if isinstance(result, ChildError)]:
            # When one goes, the others' collectives fail too, and say only that.
            raise min(errors, key=lambda error: "gloo" in str(error))
        return [result for result in results if not isinstance(result, ChildError)]


def _broken(cause: str) -> UntestableError:
    return UntestableError(
        f"{cause}, so the run ends here.",
        "Look for its error, or for a lack of memory on its host. The result so far still reports.",
    )


class _StoreTeam(Team):
    def __init__(
        self, open_store: Callable[[], dist.Store], rank: int, size: int, local_size: int
    ) -> None:
        self.rank, self.size, self.local_size = rank, size, local_size
        self._open_store = open_store
        self._store = open_store()
        self._turns = itertools.count()

    def gather(self, value: _T) -> list[_T]:
        turn = next(self._turns)
        try:
            self._store.set(f"{turn}/{self.rank}", pickle.dumps(value))  # type: ignore[arg-type]
            return [pickle.loads(self._wait(f"{turn}/{rank}", rank)) for rank in range(self.size)]
        except dist.DistError as error:
            raise _broken(f"The host of rank 0 stopped answering ({describe(error)})") from None

    def new_group(self, timeout_s: float) -> Callable[[], None]:
        prefix, local = f"group-{next(self._turns)}", self.local_size == self.size
        return lambda: join_group(
            dist.PrefixStore(prefix, self._open_store()), self.rank, self.size, timeout_s, local
        )

    def _wait(self, key: str, rank: int) -> bytes:
        """A rank may take long, as all its own waits are bounded, but its pulse may not stop."""
        beats, heard_s, pause_s = 0, time.monotonic(), 0.001
        while not self._store.check([key]):
            if self._store.check([_REFUSAL]):
                raise BadInputError(self._store.get(_REFUSAL).decode())
            if (now := self._store.add(f"beats/{rank}", 0)) != beats:
                beats, heard_s = now, time.monotonic()
            if time.monotonic() - heard_s > (_SILENCE_S if beats else _START_S):
                raise _broken(f"Rank {rank} died or stopped answering")
            time.sleep(pause_s)
            pause_s = min(pause_s * 1.5, 0.1)
        return self._store.get(key)

    @contextmanager
    def playing(self) -> Iterator[Team]:
        """Keeps up this rank's pulse, from a child that dies with it, and passes on a refusal."""

        def pulse(channel: Channel) -> None:
            store = self._open_store()
            while True:
                store.add(f"beats/{self.rank}", 1)
                time.sleep(_BEAT_S)

        with forked(pulse):
            try:
                yield self
            except BadInputError as error:
                with suppress(dist.DistError):
                    text = f"On rank {self.rank}: {error}".encode(errors="backslashreplace")
                    self._store.compare_set(_REFUSAL, "", text.decode())
                raise


@contextmanager
def launched_team() -> Iterator[Team]:
    """torchrun's ranks if it started this process, and otherwise a team of one."""
    size = int(os.environ.get("WORLD_SIZE", 1)) if "TORCHELASTIC_RUN_ID" in os.environ else 1
    if size == 1:
        yield Team()
        return
    rank, local_size = int(os.environ["RANK"]), int(os.environ["LOCAL_WORLD_SIZE"])
    address = (os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))
    prefix = f"durabench/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}"
    connect = partial(dist.TCPStore, *address, timeout=timedelta(seconds=_START_S))
    try:
        # Some kinds of rendezvous leave it to rank 0 to serve the store.
        serves = rank == 0 and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"
        server = connect(is_master=True, wait_for_workers=False) if serves else None
        team = _StoreTeam(lambda: dist.PrefixStore(prefix, connect()), rank, size, local_size)
    except dist.DistError as error:
        raise _broken(f"Rank {rank} cannot reach rank 0 ({describe(error)})") from None
    with team.playing():
        yield team
    del server


@contextmanager
def local_team(size: int, follow: Callable[[Team], object]) -> Iterator[Team]:
    """Makes this process rank 0, and forks the others, which run ``follow``."""
    with ExitStack() as stack:
        open_store = stack.enter_context(local_store())

        def follower(channel: Channel, rank: int) -> None:
            with _StoreTeam(open_store, rank, size, size).playing() as team:
                follow(team)

        for rank in range(1, size):
            stack.enter_context(forked(partial(follower, rank=rank)))
        yield stack.enter_context(_StoreTeam(open_store, 0, size, size).playing())
