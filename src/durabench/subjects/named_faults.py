"""The subjects that stand for a strategy under the faults that are asked for by name."""

from durabench.records.verdicts import Fault
from durabench.subjects.strategy import StrategySubject


def subject_under(fault: Fault, ordinary: StrategySubject) -> StrategySubject:
    """Return the subject for ``fault``, which for most faults is the ordinary one."""
    return ordinary
