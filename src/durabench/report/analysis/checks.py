"""Turns a comparison into a pass or a failure, for CI. What could not be checked is never a pass."""

import re
from collections import defaultdict
from dataclasses import dataclass, field

from durabench.records.cells import CellResult, Level
from durabench.records.errors import BadInputError
from durabench.records.names import quoted
from durabench.records.speed.intervals import FEWEST_ROUNDS
from durabench.report.analysis.comparison import Comparison
from durabench.report.analysis.verdict_changes import Direction
from durabench.report.labels import cell_title, verdict_words
from durabench.report.wording import listed

_PERCENTAGE = re.compile(r"([0-9]{1,6}(?:\.[0-9]{1,6})?)\s*%")
_FAILED_STATUS, _UNCHECKED_STATUS = 1, 3


@dataclass(frozen=True)
class RegressionCheck:
    """What the ``--fail-on`` flags of ``durabench compare`` found, with a sentence for each thing."""

    #: What was shown to be worse in the new result.
    regressions: list[str] = field(default_factory=list)
    #: What the two results are not enough to decide.
    unchecked: list[str] = field(default_factory=list)

    @property
    def exit_status(self) -> int:
        if self.regressions:
            return _FAILED_STATUS
        return _UNCHECKED_STATUS if self.unchecked else 0


def parse_slowdown(text: str) -> float:
    """Read "10%" as 0.1. The sign is required, since 1.1 could be a ratio, a share or a percentage."""
    match = _PERCENTAGE.fullmatch(text.strip())
    if not match:
        raise BadInputError(f"{quoted(text)} is not a percentage. Write it like 10% or 2.5%.")
    return float(match[1]) / 100


def check(comparison: Comparison, max_slowdown: float | None, verdicts: bool) -> RegressionCheck:
    """Check the times if ``max_slowdown`` is given, and the verdicts if ``verdicts`` is true."""
    found = RegressionCheck()
    if max_slowdown is not None:
        _check_times(comparison, max_slowdown, found)
    if verdicts:
        _check_verdicts(comparison, found)
    if max_slowdown is not None or verdicts:
        for file in [*comparison.old.sources, *comparison.new.sources]:
            if not file.complete:
                found.unchecked.append(f"{file.path} is of a run that did not finish.")
    return found


def _check_times(comparison: Comparison, max_slowdown: float, found: RegressionCheck) -> None:
    changes = [(p.new_target, c) for p in comparison.pairs for c in p.times if not c.raw]
    too_few_rounds = False
    busy_runs: dict[str, list[str]] = defaultdict(list)
    for target, change in changes:
        what = f"{change.name} on {target} at {change.size_label}, {change.measure_label}"
        interval = change.ratio.interval
        too_few_rounds |= interval is None
        if change.why_incomparable:
            found.unchecked.append(f"{what}: {change.why_incomparable}.")
        elif interval and min(interval) > 1 + max_slowdown and not change.new.busy:
            allowed = f"{max_slowdown * 100:g}%"
            found.regressions.append(f"{what}: {change.ratio}, over the {allowed} allowed.")
        elif interval and change.old.busy:
            # The old times may be too long, and a real slowdown could hide behind them.
            busy_runs["old"].append(change.name)
        elif interval and change.new.busy and max(interval) > 1 + max_slowdown:
            busy_runs["new"].append(change.name)
    for side, names in busy_runs.items():
        found.unchecked.append(
            f"The host was busy while the {side} run timed {listed(names)}, so a slowdown can be "
            "neither shown nor ruled out. Make that run again on a quiet machine."
        )
    if too_few_rounds:
        found.unchecked.append(
            f"Too few rounds to show a slowdown. Run both with --rounds {FEWEST_ROUNDS} or more."
        )
    if not changes:
        found.unchecked.append("No timings could be compared.")
    found.unchecked.extend(f"{name} was not timed again." for name in comparison.timed_only_in_old)


def _check_verdicts(comparison: Comparison, found: RegressionCheck) -> None:
    changes = [change for pair in comparison.pairs for change in pair.verdicts]
    for change in changes:
        direction = change.direction
        if direction in (Direction.WORSE, Direction.NEW_AND_UNSAFE):
            found.regressions.append(_moved(change.new, direction))
        elif direction in (
            Direction.NO_LONGER_TESTED,
            Direction.NEW_AND_UNKNOWN,
            Direction.NOT_COMPARABLE,
        ):
            found.unchecked.append(_moved(change.new, direction))
    for cell in comparison.cells_on_added_targets:
        if cell.level is Level.UNSAFE:
            found.regressions.append(_moved(cell, Direction.NEW_AND_UNSAFE))
        elif cell.level is Level.UNKNOWN:
            found.unchecked.append(_moved(cell, Direction.NEW_AND_UNKNOWN))
    found.regressions.extend(comparison.no_longer_durable)
    if not any(change.new.verdict.tested for change in changes):
        found.unchecked.append("No verdicts could be compared.")
    found.unchecked.extend(f"Nothing stands for {name} now." for name in comparison.dropped_targets)


def _moved(cell: CellResult, direction: Direction) -> str:
    return f"{cell_title(cell)}: {verdict_words(cell)} ({direction})."
