"""Collects a trial's events, from which the report draws a timeline and explains a failure."""

from durabench.records.schema import Action, Event, SourceLine
from durabench.subjects.subject import STEP_LINE


class Timeline:
    """The events of one trial, in order. A *position* is the engine's measure of progress in the run."""

    def __init__(self) -> None:
        self.events: list[Event] = []
        self._read_bytes = 0

    def add_output(self, output: bytes | bytearray, position: int) -> None:
        """Add an event for each new ``begin N`` or ``ack N`` line. Pass all the output so far."""
        end = output.rfind(b"\n") + 1
        for word, step in STEP_LINE.findall(output, self._read_bytes, end):
            self.events.append(
                Event(
                    position=position,
                    kind="begin" if word == b"begin" else "ack",
                    label=f"step {int(step)}",
                    step=int(step),
                )
            )
        self._read_bytes = end

    def add_call(
        self,
        action: Action,
        paths: tuple[str, ...],
        position: int,
        call: str = "",
        file: int | None = None,
        overwrites: bool | None = None,
        source: SourceLine | None = None,
    ) -> None:
        """Add an event for a call. Of consecutive writes to one file, keep only the first and last.

        ``Event`` explains the optional arguments.
        """
        label = f"{action} {' -> '.join(paths)}"
        if action == "write" and [event.label for event in self.events[-2:]] == [label, label]:
            self.events.pop()
        self.events.append(
            Event(
                position=position,
                kind="call",
                label=label,
                action=action,
                paths=list(paths),
                call=call,
                file=file,
                overwrites=overwrites,
                source=source,
            )
        )
