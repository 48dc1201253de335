"""The saves that a writer makes, in order."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Save:
    """One call to a strategy's ``save``."""

    step: int
    #: Its step was acknowledged before, and the strategy may refuse it with an error.
    refusable: bool = False


@dataclass(frozen=True)
class Script:
    """What a job does with a strategy, after it has resumed from step 0."""

    saves: tuple[Save, ...]
    #: The saves that faults strike, counted from 1. The others only lead up to them. ``None`` is all.
    focus: frozenset[int] | None = None
    #: After a save has failed, the job goes on to later steps with the same instance of the strategy.
    goes_on: bool = False
    #: Small saves can follow each other so fast that their files get the same time, which those of a
    #: real job never do. With this, each save waits for the next tick of the files' clock.
    paced: bool = False
    #: The job saves the very tensors that ``load`` returned, and its training changes them in place.
    loaded: bool = False

    @classmethod
    def of_steps(cls, steps: int) -> "Script":
        return cls(tuple(Save(step) for step in range(1, steps + 1)))

    def words_for(self, number: int) -> str:
        """Name the save with this number, counted from 1."""
        save = self.saves[number - 1]
        before = self.saves[number - 2].step if number > 1 else 0
        words = f"{'the second' if save.step == before else 'the'} save of step {save.step}"
        return f"{words} from the loaded tensors" if self.loaded else words

    def in_focus(self, saves_begun: int) -> bool:
        """Whether a fault may strike once so many saves have begun."""
        return self.focus is None or saves_begun in self.focus
