"""Turns a comparison into a pass or a failure, for CI. What could not be checked is never a pass."""

import re
from dataclasses import dataclass

from durabench.records.errors import BadInputError
from durabench.records.names import quoted
from durabench.report.analysis.comparison import Comparison
from durabench.report.labels import cell_title, verdict_words

_PERCENTAGE = re.compile(r"([0-9]{1,6}(?:\.[0-9]{1,6})?)\s*%")


@dataclass(frozen=True)
class Check:
    failures: list[str]
    doubts: list[str]

    @property
    def exit_status(self) -> int:
        return 1 if self.failures else 3 if self.doubts else 0


def parse_slowdown(text: str) -> float:
    """The sign is required, since a bare 1.1 could be a ratio, a share or a percentage."""
    match = _PERCENTAGE.fullmatch(text.strip())
    if not match:
        raise BadInputError(f"{quoted(text)} is not a percentage. Write it like 10% or 2.5%.")
    return float(match[1]) / 100


def check(comparison: Comparison, max_slowdown: float | None, verdicts: bool) -> Check:
    found = Check([], [])
    if max_slowdown is not None:
        _check_times(comparison, max_slowdown, found)
    if verdicts:
        _check_verdicts(comparison, found)
    if max_slowdown is not None or verdicts:
        sources = [*comparison.old.sources, *comparison.new.sources]
        found.doubts.extend(
            f"{s.path} is of a run that did not finish." for s in sources if not s.complete
        )
    return found


def _check_times(comparison: Comparison, max_slowdown: float, found: Check) -> None:
    changes = [
        (p.new_target, change) for p in comparison.pairs for change in p.times if not change.raw
    ]
    few = False
    for target, change in changes:
        what = f"{change.name} on {target} at {change.load}, {change.measure}"
        interval = change.ratio.interval
        few |= interval is None
        if change.unlike:
            found.doubts.append(f"{what}: {change.unlike}.")
        elif interval and interval[0] > 1 + max_slowdown:
            found.failures.append(
                f"{what}: {change.ratio}, over the {max_slowdown * 100:g}% allowed."
            )
    if few:
        found.doubts.append("Too few rounds to show a slowdown. Run both with --rounds 4 or more.")
    if not changes:
        found.doubts.append("No timings could be compared.")
    found.doubts.extend(f"{name} was not timed again." for name in comparison.only_old)


def _check_verdicts(comparison: Comparison, found: Check) -> None:
    changes = [change for pair in comparison.pairs for change in pair.verdicts]
    for change in changes:
        what = f"{cell_title(change.new)}: {verdict_words(change.new)} ({change.direction})."
        if change.regressed:
            found.failures.append(what)
        elif change.direction == "no longer tested":
            found.doubts.append(what)
    found.failures.extend(comparison.no_longer_durable)
    if not any(change.new.verdict.tested for change in changes):
        found.doubts.append("No verdicts could be compared.")
    found.doubts.extend(f"Nothing stands for {name} now." for name in comparison.dropped_targets)
