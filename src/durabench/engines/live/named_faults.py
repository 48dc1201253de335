"""The live engine's plans for the faults that are asked for by name."""

from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from durabench.engines.engine import Recording
from durabench.engines.live.named.bit_rot import every_damage
from durabench.engines.live.named.clock import every_clock_step
from durabench.engines.live.named.overlap import every_overlap
from durabench.engines.live.named.stale import kills_among_stale_steps
from durabench.records.errors import UntestableError
from durabench.records.verdicts import Fault
from durabench.subjects.named.bit_rot import RottenFiles
from durabench.subjects.named.clock import SteppedClock
from durabench.subjects.named.overlap import OverlappingSaves
from durabench.subjects.named.stale import AmongStaleSteps
from durabench.subjects.subject import Subject

_S = TypeVar("_S")
#: It takes the subject, a scratch folder and the seed.
_Planner = Callable[[Subject, Path, int], Recording]


def _only_for(kind: type[_S], plan: Callable[[_S, Path], Recording]) -> _Planner:
    """Each fault needs the subject that ``subject_under`` makes for it. None leaves a choice to chance."""

    def planner(subject: Subject, scratch: Path, seed: int) -> Recording:
        if not isinstance(subject, kind):
            raise UntestableError(
                "This fault can be made only for a strategy, whose saves durabench calls itself.",
                "Put your save and load in a class, and give it to durabench crash.",
            )
        return plan(subject, scratch)

    return planner


PLANNERS: dict[Fault, _Planner] = {
    Fault.OVERLAP: _only_for(OverlappingSaves, every_overlap),
    Fault.STALE: _only_for(AmongStaleSteps, kills_among_stale_steps),
    Fault.CLOCK: _only_for(SteppedClock, every_clock_step),
    Fault.BIT_ROT: _only_for(RottenFiles, every_damage),
}
