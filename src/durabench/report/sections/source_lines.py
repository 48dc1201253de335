"""Lists the calls before a fault beside the lines of the user's code that made them, for ``replay``."""

import itertools
from collections.abc import Sequence

from durabench.records.schema import Event, Outcome
from durabench.records.verdicts import Fault
from durabench.report.analysis.event_index import EventIndex
from durabench.report.labels import line_and_text, line_name

_WIDEST_LABEL = 40


def lines_before_fault(outcome: Outcome, events: Sequence[Event]) -> list[str]:
    """Return a row for each call whose line is known. Repeats of one call share a row."""
    if outcome.fault is Fault.OVERLAP:
        return []  # Its events are of a run in which the calls came in another order.
    before = events[: EventIndex(events).events_before(outcome)]
    calls = [(event.label, event.source) for event in before if event.source]
    width = min(max((len(label) for label, _ in calls), default=0), _WIDEST_LABEL)
    return [
        ", from ".join(
            [f"{label:<{width}}  {line_and_text(source)}", *map(line_name, source.callers)]
        )
        for (label, source), _ in itertools.groupby(calls)
    ]
