"""The subjects that stand for a strategy under the faults that are asked for by name."""

from collections.abc import Callable

from durabench.records.verdicts import Fault
from durabench.subjects.named.bit_rot import RottenFiles
from durabench.subjects.named.clock import SteppedClock
from durabench.subjects.named.overlap import OverlappingSaves
from durabench.subjects.named.stale import AmongStaleSteps
from durabench.subjects.strategy import StrategySubject

_SUBJECTS: dict[Fault, Callable[[StrategySubject], StrategySubject]] = {
    Fault.OVERLAP: OverlappingSaves,
    Fault.STALE: AmongStaleSteps,
    Fault.CLOCK: SteppedClock,
    Fault.BIT_ROT: RottenFiles,
}


def subject_under(fault: Fault, ordinary: StrategySubject) -> StrategySubject:
    """Return the subject for ``fault``, which for most faults is the ordinary one."""
    return _SUBJECTS[fault](ordinary) if fault in _SUBJECTS else ordinary
