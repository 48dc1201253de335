"""Finds what a strategy can be relied on for, on a mount where none is safe under every fault.

A server may lose flushed data in a power cut, and the user's own server cannot be cut at all. A strategy
is still worth naming there if it is safe under all that can befall the client, as long as what it does
not survive is said with it.
"""

from dataclasses import dataclass

from durabench.records.cells import CellResult, Level, Row
from durabench.records.safety import Safety
from durabench.records.verdicts import MOUNT_FAULTS, NAMED_FAULTS, Fault
from durabench.report.analysis.cause_kinds import Cause, Party
from durabench.report.analysis.failures import failures


@dataclass(frozen=True, eq=False)
class Limit:
    """A fault under which a strategy is unsafe, or not known to be safe."""

    cell: CellResult
    #: Why it is unsafe, if it is and the reason was found.
    cause: Cause | None


def _evidence(row: Row, safety: Safety) -> list[CellResult]:
    faults = dict.fromkeys([*safety.faults_of(row), *MOUNT_FAULTS])
    return [safety.evidence(row, fault) for fault in faults]


def faults_survived(row: Row, safety: Safety) -> list[Fault]:
    safe = (cell.fault for cell in _evidence(row, safety) if cell.level is Level.SAFE)
    return [fault for fault in safe if fault is not Fault.NONE]


def safe_on_the_client(row: Row, safety: Safety) -> bool:
    """Whether a row is safe under all but the server's power cut, and a link that was never dropped."""
    return not _failed_a_named_fault(row, safety) and all(
        cell.level is Level.SAFE
        or cell.fault is Fault.POWER_CUT
        or (cell.fault is Fault.LINK_LOSS and not any(search.tried for search in cell.searches))
        for cell in _evidence(row, safety)
    )


def beyond_recommending(row: Row, safety: Safety) -> bool:
    """Whether the row has failed in a way that no further test could make up for."""
    if safety.level_of(row) is not Level.UNSAFE:
        return False
    if not safety.targets[row.target].mount:
        return True
    others = (cell for cell in _evidence(row, safety) if cell.fault is not Fault.POWER_CUT)
    return _failed_a_named_fault(row, safety) or any(cell.verdict.unsafe for cell in others)


def _failed_a_named_fault(row: Row, safety: Safety) -> bool:
    """A named fault tests the code and not the storage, so its failure counts on every target."""
    named = (c for c in safety.cells if c.fault in NAMED_FAULTS and c.row.code == row.code)
    return any(cell.verdict.unsafe for cell in named)


def limits_of(row: Row, safety: Safety) -> list[Limit]:
    return [
        Limit(cell, next((failure.cause for failure in failures(cell) if failure.cause), None))
        for cell in _evidence(row, safety)
        if cell.level is not Level.SAFE
    ]


def cause_in_the_client(row: Row, safety: Safety) -> Cause | None:
    """Return a fault of the mount's alone that harms the row with no power cut, if there is one."""
    limits = (limit for limit in limits_of(row, safety) if limit.cell.fault in MOUNT_FAULTS)
    causes = (limit.cause for limit in limits if limit.cause)
    return next((cause for cause in causes if cause.at_fault == (Party.MOUNT,)), None)
