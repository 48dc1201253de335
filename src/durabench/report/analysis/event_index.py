"""Works out how many of a trial's events had happened when a fault struck."""

import bisect
import itertools
from collections.abc import Sequence

from durabench.records.schema import Event, Outcome
from durabench.records.verdicts import NAMED_FAULTS, Fault


class EventIndex:
    """An index of one trial's events, which places the trial's crash states among them."""

    def __init__(self, events: Sequence[Event]) -> None:
        # The running maximum keeps the positions sorted, even if the events' own are not.
        self._positions = list(itertools.accumulate((event.position for event in events), max))
        #: For each acknowledgement, the number of events up to and including it, and its step.
        self._acks = [(n, event.step) for n, event in enumerate(events, 1) if event.kind == "ack"]

    def events_before(self, outcome: Outcome) -> int:
        """Return the number of events that came before a crash state.

        The state's position gives that number, but its acknowledged step can overrule it in two ways.
        A disk stays the same until its next flush, so one state is also judged against later
        acknowledgements. And a call that was made to fail has the same position as the
        acknowledgement which followed it in the recording, but never came in the failed run.
        """
        if outcome.position is None:
            return 0
        count, step = bisect.bisect_right(self._positions, outcome.position), outcome.acked_step
        if step is None or outcome.fault in NAMED_FAULTS:
            return count
        # A step may be saved twice. The last of its acknowledgements that had come is then meant.
        own = [through for through, acked in self._acks if acked == step]
        through_own = max((through for through in own if through <= count), default=min(own or [0]))
        later = [through for through, _ in self._acks if through > through_own]
        if later and (own or step < (self._acks[0][1] or 0)):
            count = min(count, later[0] - 1)
        # What a job acknowledged after a failed call or a dropped link is not in the recording.
        went_on = outcome.fault in (Fault.IO_ERROR, Fault.LINK_LOSS)
        return count if went_on else max(count, through_own)


def failed_call(outcome: Outcome, events: Sequence[Event]) -> Event | None:
    """Return the call that was made to fail, if the fault was an I/O error."""
    return call_at(outcome, events) if outcome.fault is Fault.IO_ERROR else None


def call_at(outcome: Outcome, events: Sequence[Event]) -> Event | None:
    """Return the last call that had begun when the fault struck."""
    calls = (event for event in reversed(events) if event.kind == "call")
    return next((call for call in calls if call.position <= (outcome.position or 0)), None)
