"""The saves that a writer makes, in order."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Save:
    """One call to a strategy's ``save``."""

    step: int


@dataclass(frozen=True)
class Script:
    """What a job does with a strategy, after it has resumed from step 0."""

    saves: tuple[Save, ...]
    #: The saves that faults strike, counted from 1. The others only lead up to them. ``None`` is all.
    focus: frozenset[int] | None = None
    #: After a save has failed, the job goes on to later steps with the same instance of the strategy.
    goes_on: bool = False

    @classmethod
    def of_steps(cls, steps: int) -> "Script":
        return cls(tuple(Save(step) for step in range(1, steps + 1)))

    def in_focus(self, saves_begun: int) -> bool:
        """Whether a fault may strike once so many saves have begun."""
        return self.focus is None or saves_begun in self.focus
