"""A failure's timeline: the writer's calls in order, and the window in which a fault loses data."""

import itertools
from collections import Counter, defaultdict
from dataclasses import dataclass, replace

from durabench.records.schema import Event
from durabench.records.verdicts import Verdict, worst
from durabench.report.analysis.failures import Failure
from durabench.report.analysis.unflushed import EventIndex
from durabench.report.blocks import Tone, tone_of
from durabench.report.wording import clipped

_MOST_STEPS = 24
_MOST_SEGMENTS = 100
_WORDS = {
    "begin": "begin saving {}",
    "ack": "{} acknowledged",
    "flush": "the disk's cache is flushed",
}
_ENGINE_KINDS = ("flush", "commit")


@dataclass(frozen=True)
class TimelineRow:
    """An event, and what became of the faults that struck between it and the next."""

    text: str
    kind: str
    counts: Counter[Verdict]
    #: The state that the failure describes struck here.
    shown: bool = False

    @property
    def tone(self) -> Tone:
        return tone_of(worst(self.counts)) if self.counts else ""

    @property
    def tally(self) -> str:
        return ", ".join(f"{self.counts[v]:,} {v}" for v in Verdict if self.counts[v])


@dataclass(frozen=True)
class DrawnTimeline:
    schedule: str
    #: The whole trial, for a strip.
    overview: list[TimelineRow]
    #: The save in which the fault struck.
    steps: list[TimelineRow]


def timeline(failure: Failure) -> DrawnTimeline | None:
    trial = failure.trial
    if trial is None or not trial.events or failure.outcome.position is None:
        return None
    events = trial.events
    ruler = EventIndex(events)
    counts: dict[int, Counter[Verdict]] = defaultdict(Counter)
    for outcome in failure.search.outcomes:
        if outcome.trial == trial.id and outcome.position is not None:
            counts[ruler.events_before(outcome)][outcome.verdict] += 1
    struck = ruler.events_before(failure.outcome)
    steps = [TimelineRow("start", "start", counts[0], struck == 0)] + [
        TimelineRow(_words(event), event.kind, counts[count], count == struck)
        for count, event in enumerate(events, 1)
    ]
    return DrawnTimeline(trial.schedule, _coarse(steps), _around(steps, struck))


def _words(event: Event) -> str:
    if event.kind == "call" and event.action == "flush" and event.paths == ["."]:
        return "flush the directory"
    return clipped(_WORDS.get(event.kind, "{}").format(event.label), 120)


def _merged(steps: list[TimelineRow], text: str = "") -> TimelineRow:
    kind = "ack" if not text and any(step.kind == "ack" for step in steps) else "fold"
    counts = sum((step.counts for step in steps), Counter[Verdict]())
    return TimelineRow(text or steps[0].text, kind, counts, any(step.shown for step in steps))


def _coarse(steps: list[TimelineRow]) -> list[TimelineRow]:
    stride = -(-len(steps) // _MOST_SEGMENTS)
    return [_merged(steps[start : start + stride]) for start in range(0, len(steps), stride)]


def _around(steps: list[TimelineRow], struck: int) -> list[TimelineRow]:
    begins = [place for place, step in enumerate(steps) if step.kind == "begin"]
    start = max((place for place in begins if place <= struck), default=0)
    end = min((place for place in begins if place > struck), default=len(steps))
    # A fault at the very start of a save shows what the save before it left.
    if not any(step.kind == "call" for step in steps[start : struck + 1]):
        start = max((place for place in begins if place < start), default=0)
    steps = _condensed(steps[start:end])
    if len(steps) <= _MOST_STEPS:
        return steps
    struck = next(place for place, step in enumerate(steps) if step.shown)
    kept = {*range(4), *range(struck - 6, struck + 5), *range(len(steps) - 7, len(steps))}
    folded: list[TimelineRow] = []
    for keep, group in itertools.groupby(enumerate(steps), lambda pair: pair[0] in kept):
        run = [step for _, step in group]
        folded += run if keep or len(run) == 1 else [_merged(run, f"{len(run):,} more events")]
    return folded


def _condensed(steps: list[TimelineRow]) -> list[TimelineRow]:
    """A run of writes to one file takes one line, and so does all the engine did between two calls."""
    runs: list[list[TimelineRow]] = []
    for step in steps:
        first = runs[-1][0] if runs else None
        writing = first is not None and first.text.startswith("write ")
        if first and (
            (step.kind in _ENGINE_KINDS and (writing or first.kind in _ENGINE_KINDS))
            or (writing and step.text == first.text)
        ):
            runs[-1].append(step)
        else:
            runs.append([step])
    return [_line(run) for run in runs]


def _line(run: list[TimelineRow]) -> TimelineRow:
    telling = [step for step in run if step.kind != "flush"] or run
    text = ", ".join(dict.fromkeys(step.text for step in telling))
    return replace(_merged(run), text=clipped(text, 160), kind=run[0].kind)
