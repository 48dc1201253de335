"""A scenario is something that a job does besides its ordinary saves, which needs searches of its own."""

from dataclasses import dataclass

from durabench.records.verdicts import DEFAULT_FAULTS, Fault
from durabench.subjects.judgement import Judgement
from durabench.subjects.subject import Subject


@dataclass(frozen=True)
class Scenario:
    """A subject to be crashed once the ordinary saves have passed."""

    #: The words complete "The fault struck ...", as "in the first save" does.
    name: str
    subject: Subject
    faults: tuple[Fault, ...] = DEFAULT_FAULTS
    #: Why it cannot be searched, if it cannot. The result is then unknown under its faults.
    skip_reason: Judgement | None = None
    #: It is false for a job that only loads. The faults of network mounts strike saves alone.
    saves: bool = True

    def applies_to(self, fault: Fault) -> bool:
        return (fault.local_like if self.saves else fault) in self.faults
