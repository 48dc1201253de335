"""The block engine's record of one run, and the power cuts that can be made from it.

A disk holds new writes in its cache until it is told to flush. A power cut keeps every request from
before the last flush, and any subset of the later ones. *Marks* say what the subject was doing at each
point among the requests, so that a cut can be judged against what had been acknowledged by then.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from pydantic import BaseModel, ConfigDict, Field

from durabench.engines.block.log import DiskRequest, Kind, replayed
from durabench.engines.extents import ExtentMap
from durabench.engines.timeline import Timeline
from durabench.records.schema import Action, Count, Event, SourceLine
from durabench.records.sizes import format_size

#: A crash state's extents point into two logs: that of the starting state, and that of the run.
BASE_LOG, TRIAL_LOG = 0, 1

#: A request that arrives only in part: its index, and the range of its bytes that is lost.
Torn = tuple[int, int, int]


class Mark(BaseModel):
    """Something that happened above the disk, such as a system call, placed among the requests."""

    model_config = ConfigDict(frozen=True)

    #: How many requests the disk had served, and how much the subject had printed, by then.
    requests: Count
    output_bytes: Count
    kind: Literal["call", "output", "commit", "end"]
    label: str
    action: Action | None = None
    paths: tuple[str, ...] = ()
    #: The call is a write that flushes its own bytes.
    synchronous: bool = False
    #: The line of the user's code that made the call, if that is known.
    source: SourceLine | None = None

    @property
    def system_call(self) -> str:
        """The name of a call. Recordings store it only as the first word of the label."""
        return self.label.partition(" ")[0]


class Cut(BaseModel):
    """The choices that define one power cut. Result files store it in ``Outcome.replay``."""

    model_config = ConfigDict(frozen=True)

    #: How many requests and marks came before the cut, and how many of those requests were flushed.
    requests: Count
    marks: Count
    flushed: Count
    #: Which unflushed requests reached the disk, as a hexadecimal mask. Bit 0 is the earliest.
    kept: str = Field(default="0", pattern=r"^[0-9a-f]+$")
    #: For a request that arrived only in part: its index, and the range of its bytes that was lost.
    torn: tuple[Count, Count, Count] | None = None

    @property
    def position(self) -> int:
        """The cut's place on the trial's timeline, on which requests and marks both count."""
        return self.requests + self.marks

    def arrived(self) -> list[int]:
        """Return the indexes of the unflushed requests that reached the disk."""
        bits = reversed(f"{int(self.kept, 16):b}")
        return [self.flushed + index for index, bit in enumerate(bits) if bit == "1"]

    def loss(self) -> str:
        """Say how much of the disk's cache survived."""
        unflushed, arrived = self.requests - self.flushed, len(self.arrived())
        if not unflushed:
            return "no write in the disk's cache"
        torn = ", one torn" if self.torn else ""
        return f"{arrived} of {unflushed} unflushed disk writes kept{torn}"


@dataclass(frozen=True)
class BlockTrace:
    """The requests, marks and output of one run, from which any power cut can be rebuilt."""

    requests: list[DiskRequest]
    marks: list[Mark]
    #: The requests before this index came from mounting the filesystem, and are never lost.
    start: int
    output: bytes = b""

    def disk(self, earlier: ExtentMap, cut: Cut, served: int = 0) -> ExtentMap:
        """Return the disk as a cut leaves it, given the disk after ``served`` of the run's requests."""
        disk = replayed(self.requests[served : cut.flushed], TRIAL_LOG, earlier)
        for index in cut.arrived():
            lost = cut.torn[1:] if cut.torn and cut.torn[0] == index else None
            self.requests[index].apply(disk, TRIAL_LOG, lost)
        return disk

    def output_after(self, marks: int) -> bytes:
        """Return all that the subject had printed after this many marks."""
        return self.output[: self.marks[marks - 1].output_bytes] if marks else b""

    def point(self, cut: Cut) -> str:
        """Say in one line where the cut struck, and what it lost."""
        # Collect the last call and, in order, the last output and the last commit that followed it.
        last: dict[str, Mark] = {}
        calls = (i for i in reversed(range(cut.marks)) if self.marks[i].kind in ("call", "end"))
        for mark in self.marks[next(calls, 0) : cut.marks]:
            last.pop(mark.kind, None)
            last[mark.kind] = mark
        if not last.keys() - {"commit"}:
            return f"before the first call; {cut.loss()}"
        *earlier, latest = (
            f"a {m.label}" if m.kind == "commit" else m.label for m in last.values()
        )
        if earlier:
            return f"after {', '.join(earlier)} and {latest}; {cut.loss()}"
        # A call is marked when it starts. The requests that follow a flush's mark are therefore that
        # flush's own work, and it has not yet returned.
        during = "call" in last and last["call"].action == "flush"
        return f"{'during' if during else 'after'} {latest}; {cut.loss()}"

    def in_order(self) -> Iterator[Mark | DiskRequest]:
        """Yield the run's requests and marks as they happened. The first has position ``start + 1``."""
        done = self.start
        for mark in self.marks:
            yield from self.requests[done : mark.requests]
            yield mark
            done = mark.requests
        yield from self.requests[done:]

    def events(self) -> list[Event]:
        """Return the run's events for the report."""
        timeline = Timeline()
        for position, item in enumerate(self.in_order(), self.start + 1):
            if isinstance(item, DiskRequest):
                if item.kind is Kind.FLUSH:
                    timeline.events.append(Event(position=position, kind="flush", label="flush"))
            elif item.kind == "output":
                timeline.add_output(self.output[: item.output_bytes], position)
            elif item.kind == "commit":
                timeline.events.append(Event(position=position, kind="commit", label=item.label))
            elif item.action:
                call = item.paths, position, item.system_call
                timeline.add_call(item.action, *call, source=item.source)
                if item.synchronous:
                    timeline.add_call("flush", *call, source=item.source)
        return timeline.events

    def operations(self, cut: Cut) -> list[str]:
        """List what had happened by the cut. All the requests between two marks share a line."""
        lines: list[str] = []
        between: list[DiskRequest] = []
        for position, item in enumerate(self.in_order(), self.start + 1):
            if position > cut.position:
                break
            if isinstance(item, DiskRequest):
                between.append(item)
            else:
                lines += [*_disk_work(between), item.label]
                between = []
        return [*lines, *_disk_work(between), f"power cut: {cut.loss()}"]


def _disk_work(requests: list[DiskRequest]) -> list[str]:
    if not requests:
        return []
    written = format_size(sum(r.end - r.start for r in requests if r.kind is Kind.WRITE))
    flushes = sum(request.kind is Kind.FLUSH for request in requests)
    return [f"  disk: {written} written, {flushes} cache flush{'' if flushes == 1 else 'es'}"]
