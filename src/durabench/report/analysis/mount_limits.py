"""Finds what a strategy can be relied on for, on a mount where none is safe under every fault.

A server may lose flushed data in a power cut, and the user's own server cannot be cut at all. A strategy
is still worth naming there if it is safe under all that can befall the client, as long as what it does
not survive is said with it.
"""

from dataclasses import dataclass

from durabench.records.cells import CellResult, Level, Row
from durabench.records.prospects import evidence_on
from durabench.records.safety import Safety
from durabench.records.verdicts import MOUNT_FAULTS
from durabench.report.analysis.cause_kinds import Cause, Party
from durabench.report.analysis.failures import failures


@dataclass(frozen=True, eq=False)
class Limit:
    """A fault under which a strategy is unsafe, or not known to be safe."""

    cell: CellResult
    #: Why it is unsafe, if it is and the reason was found.
    cause: Cause | None


def limits_of(row: Row, safety: Safety) -> list[Limit]:
    return [
        Limit(cell, next((failure.cause for failure in failures(cell) if failure.cause), None))
        for cell in evidence_on(row, safety)
        if cell.level is not Level.SAFE
    ]


def cause_in_the_client(row: Row, safety: Safety) -> Cause | None:
    """Return a fault of the mount's alone that harms the row with no power cut, if there is one."""
    limits = (limit for limit in limits_of(row, safety) if limit.cell.fault in MOUNT_FAULTS)
    causes = (limit.cause for limit in limits if limit.cause)
    return next((cause for cause in causes if cause.at_fault == (Party.MOUNT,)), None)
