"""One recorded run: the disk's requests, and among them the marks of what the subject was doing."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from pydantic import BaseModel, ConfigDict, Field

from durabench.engines.block.extents import ExtentMap
from durabench.engines.block.log import DiskRequest, Kind, replayed
from durabench.engines.timeline import Timeline
from durabench.records.schema import Action, Count, Event
from durabench.records.sizes import format_size

#: The numbers by which a state's extents name the two logs.
BASE_LOG, TRIAL_LOG = 0, 1


class Mark(BaseModel):
    model_config = ConfigDict(frozen=True)

    #: How many requests the disk had served, and how much the subject had printed.
    requests: Count
    output_bytes: Count
    kind: Literal["call", "output", "commit", "end"]
    label: str
    action: Action | None = None
    paths: tuple[str, ...] = ()


class Cut(BaseModel):
    """One crash state. Stored in result files, as an outcome's ``replay``."""

    model_config = ConfigDict(frozen=True)

    #: How many requests and marks came before the cut, and how many of those requests were flushed.
    requests: Count
    marks: Count
    flushed: Count
    #: Which of the unflushed requests arrived: a hexadecimal mask, the first in its lowest bit.
    kept: str = Field(default="0", pattern=r"^[0-9a-f]+$")
    #: A request among those that arrived, and the range of its bytes that did not.
    torn: tuple[Count, Count, Count] | None = None

    @property
    def position(self) -> int:
        return self.requests + self.marks

    def arrived(self) -> list[int]:
        bits = reversed(f"{int(self.kept, 16):b}")
        return [self.flushed + index for index, bit in enumerate(bits) if bit == "1"]

    def loss(self) -> str:
        unflushed, arrived = self.requests - self.flushed, len(self.arrived())
        if not unflushed:
            return "no write in the disk's cache"
        torn = ", one torn" if self.torn else ""
        return f"{arrived} of {unflushed} unflushed disk writes kept{torn}"


@dataclass(frozen=True)
class BlockTrace:
    requests: list[DiskRequest]
    marks: list[Mark]
    #: The requests before this one were those of mounting, and are never lost.
    start: int
    output: bytes = b""

    def disk(self, base: ExtentMap, cut: Cut) -> ExtentMap:
        disk = replayed(self.requests[: cut.flushed], TRIAL_LOG, base)
        for index in cut.arrived():
            lost = cut.torn[1:] if cut.torn and cut.torn[0] == index else None
            self.requests[index].apply(disk, TRIAL_LOG, lost)
        return disk

    def output_after(self, marks: int) -> bytes:
        return self.output[: self.marks[marks - 1].output_bytes] if marks else b""

    def point(self, cut: Cut) -> str:
        """Where the cut struck, in words."""
        last: dict[str, Mark] = {}
        for mark in self.marks[: cut.marks]:
            if mark.kind in ("call", "end"):
                last.clear()
            last.pop(mark.kind, None)
            last[mark.kind] = mark
        if not last.keys() - {"commit"}:
            return f"before the first call; {cut.loss()}"
        *earlier, latest = (
            f"a {m.label}" if m.kind == "commit" else m.label for m in last.values()
        )
        if earlier:
            return f"after {', '.join(earlier)} and {latest}; {cut.loss()}"
        # A call is marked as it starts, and the disk does its work for a flush before that returns.
        during = "call" in last and last["call"].action == "flush"
        return f"{'during' if during else 'after'} {latest}; {cut.loss()}"

    def in_order(self) -> Iterator[Mark | DiskRequest]:
        """The item at position ``n`` is the ``n``th, after the ``start`` that are left out."""
        done = self.start
        for mark in self.marks:
            yield from self.requests[done : mark.requests]
            yield mark
            done = mark.requests
        yield from self.requests[done:]

    def events(self) -> list[Event]:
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
                timeline.add_call(item.action, item.paths, position)
        return timeline.events

    def operations(self, cut: Cut) -> list[str]:
        """What came before the cut, a line each. The disk's work between two marks takes one."""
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
