"""Lets several durabench processes time a run together, on one host or under torchrun.

They are equals that all run the same code. They meet through a ``torch.distributed`` store, which needs
no threads, so each can still fork the child that does its saves. Only durations pass between them,
because the clocks of two hosts differ. For ranks that one parent forks in order to crash them, see
``groups``.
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
_HEARTBEAT_S = 1.0
#: A rank counts as dead after this long without a heartbeat. Its first may take longer to come.
_SILENCE_S, _START_S = 20.0, 120.0
#: The pauses between looks at the store start short, and grow up to a limit.
_FIRST_PAUSE_S, _PAUSE_GROWTH, _LONGEST_PAUSE_S = 0.001, 1.5, 0.1
#: The key under which a rank that has met bad input leaves the message for the others.
_BAD_INPUT_KEY = "refusal"


class Team:
    """This process's view of the durabench processes that time a run together, itself included.

    This class is a team of one, and the interface of the larger teams.
    """

    rank = 0
    size = 1
    #: How many of its ranks are on this host.
    local_size = 1

    def gather(self, value: _T) -> list[_T]:
        """Give a value to the other ranks, and return every rank's value. All ranks must call it."""
        return [value]

    def new_group(self, timeout_s: float) -> Callable[[], None]:
        """Return a function by which this rank's child joins the others' in a process group."""
        return lambda: None

    def together(self, work: Callable[[], _T]) -> list[_T]:
        """Call ``work``, and return every rank's result. A ``ChildError`` on one is raised on all."""
        try:
            mine: _T | ChildError = work()
        except ChildError as error:
            mine = error.on_rank(self.rank) if self.size > 1 else error
        results = self.gather(mine)
        if errors := [result for result in results if isinstance(result, ChildError)]:
            # When one child fails, the others fail in gloo. Prefer the error that gives the cause.
            raise min(errors, key=lambda error: "gloo" in str(error))
        return [result for result in results if not isinstance(result, ChildError)]


def _broken(cause: str) -> UntestableError:
    return UntestableError(
        f"{cause}, so the run ends here.",
        "Look for its error, or for a lack of memory on its host. The result so far still reports.",
    )


class _StoreTeam(Team):
    """A team of several processes, which exchange values through a key-value store."""

    def __init__(
        self, open_store: Callable[[], dist.Store], rank: int, size: int, local_size: int
    ) -> None:
        self.rank, self.size, self.local_size = rank, size, local_size
        self._open_store = open_store
        self._store = open_store()
        #: Numbers the exchanges. All ranks make the same calls in order, so their numbers agree.
        self._exchanges = itertools.count()

    def gather(self, value: _T) -> list[_T]:
        exchange = next(self._exchanges)
        try:
            self._store.set(f"{exchange}/{self.rank}", pickle.dumps(value))  # type: ignore[arg-type]
            return [
                pickle.loads(self._wait(f"{exchange}/{rank}", rank)) for rank in range(self.size)
            ]
        except dist.DistError as error:
            raise _broken(f"The host of rank 0 stopped answering ({describe(error)})") from None

    def new_group(self, timeout_s: float) -> Callable[[], None]:
        prefix, local = f"group-{next(self._exchanges)}", self.local_size == self.size
        return lambda: join_group(
            dist.PrefixStore(prefix, self._open_store()), self.rank, self.size, timeout_s, local
        )

    def _wait(self, key: str, rank: int) -> bytes:
        """Return the value that another rank stores under ``key``.

        The wait lasts as long as that rank's heartbeat does, since its own waits are all bounded.
        """
        beats, heard_s, pause_s = 0, time.monotonic(), _FIRST_PAUSE_S
        while not self._store.check([key]):
            if self._store.check([_BAD_INPUT_KEY]):
                raise BadInputError(self._store.get(_BAD_INPUT_KEY).decode())
            if (now := self._store.add(f"beats/{rank}", 0)) != beats:
                beats, heard_s = now, time.monotonic()
            if time.monotonic() - heard_s > (_SILENCE_S if beats else _START_S):
                raise _broken(f"Rank {rank} died or stopped answering")
            time.sleep(pause_s)
            pause_s = min(pause_s * _PAUSE_GROWTH, _LONGEST_PAUSE_S)
        return self._store.get(key)

    @contextmanager
    def taking_part(self) -> Iterator[Team]:
        """Send this rank's heartbeat during the block, and tell the others of a ``BadInputError``.

        The heartbeat comes from a child that dies with this process. A thread would make forks unsafe.
        """

        def send_heartbeats(channel: Channel) -> None:
            store = self._open_store()
            while True:
                store.add(f"beats/{self.rank}", 1)
                time.sleep(_HEARTBEAT_S)

        with forked(send_heartbeats):
            try:
                yield self
            except BadInputError as error:
                with suppress(dist.DistError):
                    text = f"On rank {self.rank}: {error}".encode(errors="backslashreplace")
                    self._store.compare_set(_BAD_INPUT_KEY, "", text.decode())
                raise


@contextmanager
def launched_team() -> Iterator[Team]:
    """Yield the team of all ranks if torchrun started this process, and otherwise a team of one."""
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
    with team.taking_part():
        yield team
    del server


@contextmanager
def local_team(size: int, follow: Callable[[Team], object]) -> Iterator[Team]:
    """Make this process rank 0 of a team, and fork the other ranks, each of which runs ``follow``."""
    with ExitStack() as stack:
        open_store = stack.enter_context(local_store())

        def follower(channel: Channel, rank: int) -> None:
            with _StoreTeam(open_store, rank, size, size).taking_part() as team:
                follow(team)

        for rank in range(1, size):
            stack.enter_context(forked(partial(follower, rank=rank)))
        yield stack.enter_context(_StoreTeam(open_store, 0, size, size).taking_part())
