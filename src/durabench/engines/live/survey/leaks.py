"""Finds the files, bytes and descriptors that keep growing over a long run of saves."""

import itertools
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import partial

from durabench.engines.live.survey.observed import Usage
from durabench.records.schema import Cell, Leak
from durabench.records.sizes import KIB

_QUARTERS = 4
#: Longer step numbers and uneven compression make files grow a little, so less than this is no leak.
_LEAST_BYTES = 4 * KIB
_EXAMPLES = 3


def leaks_in(usages: Sequence[Usage], cell: Cell) -> Iterator[Leak]:
    """``usages`` holds what was in use after each save of one job."""
    if len(usages) < _QUARTERS:
        return
    first, middle, last = usages[0], usages[len(usages) // 2], usages[-1]
    leak = partial(Leak, **cell.model_dump(), per="save", repeats=len(usages) - 1)
    if growth := _growth([len(usage.files) for usage in usages]):
        left = [path for path in middle.files if path in last.files and path not in first.files]
        yield leak(what="files", growth=growth, examples=sorted(left)[:_EXAMPLES])
    if (growth := _growth([usage.size_bytes for usage in usages])) >= _LEAST_BYTES:
        grown = Counter({path: last.files.get(path, 0) for path in middle.files})
        grown.subtract(first.files)
        examples = [path for path, _ in (+grown).most_common(_EXAMPLES)]
        yield leak(what="bytes", growth=growth, examples=examples)
    if growth := _growth([len(usage.descriptors) for usage in usages]):
        opened = Counter(last.descriptors) - Counter(first.descriptors)
        yield leak(
            what="descriptors",
            growth=growth,
            examples=[name for name, _ in opened.most_common(_EXAMPLES)],
            deleted_bytes=last.deleted_bytes,
        )


def _growth(amounts: Sequence[int]) -> int:
    """Return how much the amount grew in all, or zero if it had stopped growing.

    Its least and its most must both be higher in each quarter of the run than in the one before. A
    rotation stops rising once it is full, and a compaction falls back to the same least.
    """
    edges = [len(amounts) * quarter // _QUARTERS for quarter in range(_QUARTERS + 1)]
    quarters = [amounts[start:end] for start, end in itertools.pairwise(edges)]
    pairs = itertools.pairwise(quarters)
    rising = all(min(after) > min(before) and max(after) > max(before) for before, after in pairs)
    return max(amounts[-1] - amounts[0], 0) if rising else 0
