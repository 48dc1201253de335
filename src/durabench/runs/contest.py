"""Works out from a run's records which strategies might be recommended, and which need more rounds.

It asks what the report will ask, so a run stops just when its report has nothing left open.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from durabench.records.cells import Level, Row
from durabench.records.prospects import beyond_recommending, usable_on_a_mount
from durabench.records.safety import Safety
from durabench.records.schema import Timing
from durabench.records.speed.fair_times import fair_times
from durabench.records.speed.standings import CONFIDENCE_AT_EACH_LOOK, FEWEST_TO_DECIDE, standing


@dataclass(frozen=True)
class Contest:
    """Where the strategies stand, on every target together."""

    #: Those with the lowest median of a measure, which the report would recommend.
    leaders: frozenset[Row]
    #: The leaders, and those that are not shown to be slower than one.
    contenders: frozenset[Row]
    #: The pairs that are neither ranked nor shown to tie, each with its leader first.
    open_pairs: frozenset[tuple[Row, Row]]
    #: The contenders that have too few rounds for any interval.
    barely_timed: frozenset[Row]

    @property
    def undecided(self) -> set[Row]:
        return {row for pair in self.open_pairs for row in pair} | self.barely_timed


def eligible(rows: Sequence[Row], safety: Safety) -> list[Row]:
    """Return the rows of one target among which the report chooses.

    If it can name none, they are those that a further test might clear, or else all. Their times are
    then what the user came for.
    """
    mount = safety.targets[rows[0].target].mount
    return (
        [row for row in rows if safety.level_of(row) is Level.SAFE]
        or (usable_on_a_mount(rows, mount, safety) if mount else [])
        or [row for row in rows if not beyond_recommending(row, safety)]
        or list(rows)
    )


def contest(timings: Iterable[Timing], choose: Callable[[list[Row]], list[Row]]) -> Contest:
    """``choose`` is given the timed rows of one target, and returns those that may be recommended."""
    rounds: dict[Row, list[Timing]] = defaultdict(list)
    for timing in timings:
        rounds[Row.of(timing)].append(timing)
    leaders: set[Row] = set()
    contenders: set[Row] = set()
    open_pairs: set[tuple[Row, Row]] = set()
    for target in {row.target for row in rounds}:
        rows = choose([row for row in rounds if row.target == target])
        for measure in _measures([timing for row in rows for timing in rounds[row]]):
            times = {
                row: fair_times([(getattr(t, measure), t.load) for t in rounds[row]], in_turns=True)
                for row in rows
            }
            found = standing(times, CONFIDENCE_AT_EACH_LOOK)
            leaders.add(found.leader)
            contenders.update([found.leader, *found.doubts])
            open_pairs.update((found.leader, rival) for rival in found.open)
    barely_timed = (row for row in contenders if len(rounds[row]) < FEWEST_TO_DECIDE)
    return Contest(
        frozenset(leaders), frozenset(contenders), frozenset(open_pairs), frozenset(barely_timed)
    )


def _measures(timings: list[Timing]) -> list[str]:
    if not timings:
        return []
    at_server = all(timing.at_server_s is not None for timing in timings)
    return ["stall_s", "durable_s", *(["at_server_s"] if at_server else [])]
