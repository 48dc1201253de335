"""The processes that run a job's nodes: one, or every rank of a ``torch.distributed`` group."""

import pickle
from collections.abc import Callable
from typing import Any, TypeVar

import torch.distributed as dist

_T = TypeVar("_T")


class Ranks:
    """Runs a piece of work on every rank of a group, or in this process alone if there is none.

    Every rank must make the same calls in the same order. The group's timeout bounds each wait.
    """

    def __init__(self, group: Any = None) -> None:
        self._group = group

    def is_rank_zero(self) -> bool:
        return self._group is None or dist.get_rank(self._group) == 0

    def on_each(self, work: Callable[[], _T]) -> list[_T]:
        """Return every rank's result. If any rank fails, all raise its error, and so stay in step."""
        if self._group is None:
            return [work()]
        reports: list[Any] = [None] * dist.get_world_size(self._group)
        failure = None
        try:
            report: tuple[_T | None, Exception | None] = (work(), None)
        except Exception as error:
            failure, report = error, (None, _sendable(error))
        dist.all_gather_object(reports, report, self._group)
        for rank, (_, raised) in enumerate(reports):
            if raised is not None:
                raised.add_note(f"This happened on rank {rank}.")
                raise raised from failure
        return [result for result, _ in reports]

    def on_rank_zero(self, work: Callable[[], _T]) -> _T:
        """Run the work on rank 0 only, and return its result on every rank."""
        results: list[Any] = self.on_each(work if self.is_rank_zero() else lambda: None)
        result: _T = results[0]
        return result


def _sendable(error: Exception) -> Exception:
    """Return the error, or a stand-in for it if it cannot be pickled."""
    try:
        pickle.loads(pickle.dumps(error))
    except Exception:
        return RuntimeError(repr(error))
    return error
