"""Collects a trial's events, for the report to draw and to explain a failure from."""

from durabench.records.schema import Action, Event
from durabench.subjects.subject import STEP_LINE


class Timeline:
    def __init__(self) -> None:
        self.events: list[Event] = []
        self._read_bytes = 0

    def add_output(self, output: bytes | bytearray, position: int) -> None:
        """Notes the ``begin N`` and ``ack N`` lines that are new in a strategy's whole output."""
        end = output.rfind(b"\n") + 1
        for word, step in STEP_LINE.findall(output, self._read_bytes, end):
            self.events.append(
                Event(
                    position=position,
                    kind="begin" if word == b"begin" else "ack",
                    label=f"step {int(step)}",
                )
            )
        self._read_bytes = end

    def add_call(self, action: Action, paths: tuple[str, ...], position: int) -> None:
        """A run of writes to one file is kept as its first and its last."""
        label = f"{action} {' -> '.join(paths)}"
        if action == "write" and [event.label for event in self.events[-2:]] == [label] * 2:
            self.events.pop()
        self.events.append(
            Event(position=position, kind="call", label=label, action=action, paths=list(paths))
        )
