"""The live engine's plans for the faults that are asked for by name."""

from collections.abc import Callable
from pathlib import Path

from durabench.engines.engine import Recording
from durabench.records.verdicts import Fault
from durabench.subjects.subject import Subject

#: Each takes the subject, a scratch folder and the seed.
PLANNERS: dict[Fault, Callable[[Subject, Path, int], Recording]] = {}
