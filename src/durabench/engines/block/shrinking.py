"""Offers simpler power cuts in place of one that failed.

A cut at a flush, which loses all that the disk had cached, is simpler than one that keeps a part. Of two
cuts of one kind, the earlier is simpler, and of two at one moment, the one that loses less. Every offer
is simpler in that order, so shrinking always ends.
"""

from collections.abc import Iterator, Sequence

from durabench.engines.block.cuts import spread
from durabench.engines.block.trace import Cut

#: So many earlier cuts of each kind are offered. Those that lie between come up in a later round.
_EARLIER_CUTS = 12


def simpler_cuts(cut: Cut, planned: Sequence[Cut]) -> Iterator[Cut]:
    """Yield cuts of the same run, the simplest first. ``planned`` are those of its bound."""
    earlier = sorted(
        (other for other in planned if _place(other) < _place(cut)),
        key=lambda other: (_place(other), len(_lost(other)), bool(other.torn)),
    )
    offers = _some([other for other in earlier if not _is_partial(other)])
    if _is_partial(cut):
        offers.append(cut.model_copy(update={"kept": "0", "torn": None}))
        offers += _some([other for other in earlier if _is_partial(other)])
        offers += _losing_less(cut)
    return iter(dict.fromkeys(offers))


def _place(cut: Cut) -> tuple[int, int]:
    return cut.flushed, cut.position


def _is_partial(cut: Cut) -> bool:
    return cut.kept != "0"


def _lost(cut: Cut) -> list[int]:
    return sorted(set(range(cut.flushed, cut.requests)) - set(cut.arrived()))


def _some(cuts: list[Cut]) -> list[Cut]:
    """Return all of a few cuts, or else an even choice of them and the last."""
    return spread(cuts, _EARLIER_CUTS) + cuts[-1:]


def _losing_less(cut: Cut) -> Iterator[Cut]:
    """Yield the cut with its tear mended, and with a half or one of its lost requests restored."""
    lost = _lost(cut)
    if cut.torn:
        yield cut.model_copy(update={"torn": None})
    half = len(lost) // 2
    for restored in (lost, lost[:half], lost[half:], *([index] for index in lost)):
        if restored:
            mask = sum(1 << (index - cut.flushed) for index in restored)
            yield cut.model_copy(update={"kept": f"{int(cut.kept, 16) | mask:x}"})
