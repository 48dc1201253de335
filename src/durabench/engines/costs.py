"""How long a search should take, given how fast its subject is. No verdict rests on these figures."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Pace:
    """The speed of a subject, as a run with no fault has shown it, or as it is assumed until then."""

    #: The time to lay down the starting state and run the writer to its end.
    writing_s: float
    #: The time to judge one crash state.
    judging_s: float
    #: How many calls the writer makes in that run: its writes, and all its others.
    writes: float
    other_calls: float

    @property
    def calls(self) -> float:
        return self.writes + self.other_calls


@dataclass(frozen=True)
class Cost:
    """What an engine expects one search to take, if it has no budget and finds no failure."""

    recording_s: float
    required_states: float
    optional_states: float
    state_s: float
    #: A default budget ends the optional states after so many.
    usual_states: float = float("inf")
