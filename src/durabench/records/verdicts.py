"""Faults, engines and verdicts, and what a set of verdicts adds up to."""

from collections.abc import Iterable
from enum import StrEnum


class Fault(StrEnum):
    NONE = "none"
    KILL = "kill"
    IO_ERROR = "io-error"
    POWER_CUT = "power-cut"


class EngineName(StrEnum):
    LIVE = "live"
    BLOCK = "block"
    MODEL = "model"
    PLUG = "plug"


class Verdict(StrEnum):
    """In order from worst to best. Not having been tested ranks below a pass, so it hides in none."""

    CORRUPT = "corrupt"
    LOST = "lost"
    FAILED = "failed"
    STUCK = "stuck"
    ROLLED_BACK = "rolled-back"
    UNSUPPORTED = "unsupported"
    UNTESTED = "untested"
    INTACT = "intact"

    @property
    def tested(self) -> bool:
        return self not in (Verdict.UNSUPPORTED, Verdict.UNTESTED)

    @property
    def unsafe(self) -> bool:
        return self.tested and self is not Verdict.INTACT


_RANK = {verdict: rank for rank, verdict in enumerate(Verdict)}


def worst(verdicts: Iterable[Verdict]) -> Verdict:
    """The worst verdict; no state at all counts as untested."""
    return min(verdicts, key=_RANK.__getitem__, default=Verdict.UNTESTED)


def exit_status(verdicts: Iterable[Verdict]) -> int:
    """0 if every state was intact, 1 if any was unsafe, and otherwise 3 for what went untested."""
    verdict = worst(verdicts)
    return 1 if verdict.unsafe else 0 if verdict.tested else 3
