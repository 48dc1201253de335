"""Works out how many of a trial's events had happened when a fault struck."""

import bisect
import itertools
from collections.abc import Sequence

from durabench.records.schema import Event, Outcome


class EventIndex:
    """An index of one trial's events, which places the trial's crash states among them."""

    def __init__(self, events: Sequence[Event]) -> None:
        # The running maximum keeps the positions sorted, even if the events' own are not.
        self._positions = list(itertools.accumulate((event.position for event in events), max))
        self._events_through_ack = {
            event.step: count for count, event in enumerate(events, 1) if event.kind == "ack"
        }

    def events_before(self, outcome: Outcome) -> int:
        """Return the number of events that came before a crash state.

        The state's position gives that number, but its acknowledged step can overrule it in two ways.
        A disk stays the same until its next flush, so one state is also judged against later
        acknowledgements. And a call that was made to fail has the same position as the
        acknowledgement which followed it in the recording, but never came in the failed run.
        """
        if outcome.position is None:
            return 0
        count = bisect.bisect_right(self._positions, outcome.position)
        if outcome.acked_step is None:
            return count
        if through_next_ack := self._through_ack_of(outcome.acked_step + 1):
            count = min(count, through_next_ack - 1)
        return max(count, self._through_ack_of(outcome.acked_step))

    def _through_ack_of(self, step: int) -> int:
        """Count the events up to and including a step's acknowledgement, or return 0 if it has none."""
        return self._events_through_ack.get(step, 0)
