"""A failure's timeline: the trial's events in order, each with the verdicts of the faults just after it.

It shows the reader the window of calls within which a fault loses data.
"""

import itertools
import math
from collections import Counter, defaultdict
from dataclasses import dataclass, replace

from durabench.records.schema import Event
from durabench.records.verdicts import Verdict, worst
from durabench.report.analysis.event_index import EventIndex
from durabench.report.analysis.failures import Failure
from durabench.report.blocks import Tone, tone_of
from durabench.report.labels import line_name
from durabench.report.wording import clipped

_MOST_STRIP_ENTRIES = 100
#: A longer list is folded. It keeps its first and last entries, and those around the fault.
_MOST_LIST_ENTRIES = 24
_KEPT_AT_START, _KEPT_BEFORE_FAULT, _KEPT_AFTER_FAULT, _KEPT_AT_END = 4, 6, 4, 7
_MOST_EVENT_CHARACTERS, _MOST_LINE_CHARACTERS = 120, 160
_TEXT_BY_KIND = {
    "begin": "begin saving {}",
    "ack": "{} acknowledged",
    "flush": "the disk's cache is flushed",
}
#: These kinds of event are the work of the filesystem or the engine, and not of the writer.
_BACKGROUND_KINDS = ("flush", "commit")


@dataclass(frozen=True)
class TimelineEntry:
    """One or more events, and the verdicts of the faults that struck between them and the next."""

    text: str
    #: An ``Event.kind``, or ``start``, or ``fold`` for several events. The page styles it by this.
    kind: str
    counts: Counter[Verdict]
    #: Whether the crash state that the failure describes lies here.
    has_failure: bool = False
    is_write: bool = False
    #: The line of the user's code that made the call, if that is known.
    line: str = ""

    @property
    def tone(self) -> Tone:
        return tone_of(worst(self.counts)) if self.counts else Tone.PLAIN

    @property
    def tally(self) -> str:
        """The counts in words, such as "2 lost, 5 intact"."""
        return ", ".join(f"{self.counts[v]:,} {v}" for v in Verdict if self.counts[v])


@dataclass(frozen=True)
class FailureTimeline:
    """The two views of a failure's trial that the page draws."""

    schedule: str
    #: The whole trial, in few enough entries to draw as one strip.
    strip: list[TimelineEntry]
    #: The save in which the fault struck, in few enough entries to list.
    around_fault: list[TimelineEntry]


def timeline(failure: Failure) -> FailureTimeline | None:
    """Return the failure's timeline, or ``None`` if its engine recorded no events."""
    trial = failure.trial
    if trial is None or not trial.events or failure.outcome.position is None:
        return None
    index = EventIndex(trial.events)
    counts: dict[int, Counter[Verdict]] = defaultdict(Counter)
    for outcome in failure.search.outcomes:
        if outcome.trial == trial.id and outcome.position is not None:
            counts[index.events_before(outcome)][outcome.verdict] += 1
    fault_at = index.events_before(failure.outcome)
    entries = [TimelineEntry("start", "start", counts[0], fault_at == 0)] + [
        _entry(event, counts[n], n == fault_at) for n, event in enumerate(trial.events, 1)
    ]
    around_fault = _folded(_condensed(_save_at(entries, fault_at)))
    return FailureTimeline(trial.schedule, _strip(entries), around_fault)


def _entry(event: Event, counts: Counter[Verdict], has_failure: bool) -> TimelineEntry:
    line = line_name(event.source) if event.source else ""
    return TimelineEntry(
        _text(event), event.kind, counts, has_failure, event.action == "write", line
    )


def _text(event: Event) -> str:
    if event.action == "flush" and event.paths == ["."]:
        return "flush the directory"
    return clipped(_TEXT_BY_KIND.get(event.kind, "{}").format(event.label), _MOST_EVENT_CHARACTERS)


def _merged(entries: list[TimelineEntry], text: str, kind: str) -> TimelineEntry:
    counts = sum((entry.counts for entry in entries), Counter[Verdict]())
    return TimelineEntry(text, kind, counts, any(entry.has_failure for entry in entries))


def _strip(entries: list[TimelineEntry]) -> list[TimelineEntry]:
    stride = math.ceil(len(entries) / _MOST_STRIP_ENTRIES)
    strip = []
    for start in range(0, len(entries), stride):
        batch = entries[start : start + stride]
        kind = "ack" if any(entry.kind == "ack" for entry in batch) else "fold"
        strip.append(_merged(batch, batch[0].text, kind))
    return strip


def _save_at(entries: list[TimelineEntry], fault_at: int) -> list[TimelineEntry]:
    """Return the entries of the save in which the fault struck."""
    begins = [place for place, entry in enumerate(entries) if entry.kind == "begin"]
    start = max((place for place in begins if place <= fault_at), default=0)
    end = min((place for place in begins if place > fault_at), default=len(entries))
    # A fault before a save's first call finds what the previous save left, so that save is shown too.
    if not any(entry.kind == "call" for entry in entries[start : fault_at + 1]):
        start = max((place for place in begins if place < start), default=0)
    return entries[start:end]


def _condensed(entries: list[TimelineEntry]) -> list[TimelineEntry]:
    """Give one line to repeated writes to a file, and one to the background events between calls."""
    batches: list[list[TimelineEntry]] = []
    for entry in entries:
        if batches and _shares_a_line(batches[-1][0], entry):
            batches[-1].append(entry)
        else:
            batches.append([entry])
    return [_one_line(batch) for batch in batches]


def _shares_a_line(first: TimelineEntry, later: TimelineEntry) -> bool:
    if later.kind in _BACKGROUND_KINDS:
        return first.is_write or first.kind in _BACKGROUND_KINDS
    return first.is_write and later.text == first.text


def _one_line(batch: list[TimelineEntry]) -> TimelineEntry:
    # Flushes of the disk's cache are frequent, so a line names them only if it holds nothing else.
    named = [entry for entry in batch if entry.kind != "flush"] or batch
    text = ", ".join(dict.fromkeys(entry.text for entry in named))
    merged = _merged(batch, clipped(text, _MOST_LINE_CHARACTERS), batch[0].kind)
    return replace(merged, line=batch[0].line)


def _folded(entries: list[TimelineEntry]) -> list[TimelineEntry]:
    if len(entries) <= _MOST_LIST_ENTRIES:
        return entries
    fault_at = next(place for place, entry in enumerate(entries) if entry.has_failure)
    kept = {
        *range(_KEPT_AT_START),
        *range(fault_at - _KEPT_BEFORE_FAULT, fault_at + 1 + _KEPT_AFTER_FAULT),
        *range(len(entries) - _KEPT_AT_END, len(entries)),
    }
    folded: list[TimelineEntry] = []
    for keep, places in itertools.groupby(range(len(entries)), kept.__contains__):
        batch = [entries[place] for place in places]
        if keep or len(batch) == 1:
            folded += batch
        else:
            folded.append(_merged(batch, f"{len(batch):,} more events", "fold"))
    return folded
