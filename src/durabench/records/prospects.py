"""What a strategy that is not simply safe can be relied on for, and whether it can still be named."""

from collections.abc import Iterable

from durabench.records.cells import CellResult, Level, Row
from durabench.records.safety import Safety
from durabench.records.schema import MountFacts
from durabench.records.verdicts import MOUNT_FAULTS, NAMED_FAULTS, Fault


def evidence_on(row: Row, safety: Safety) -> list[CellResult]:
    faults = dict.fromkeys([*safety.faults_of(row), *MOUNT_FAULTS])
    return [safety.evidence(row, fault) for fault in faults]


def faults_survived(row: Row, safety: Safety) -> list[Fault]:
    safe = (cell.fault for cell in evidence_on(row, safety) if cell.level is Level.SAFE)
    return [fault for fault in safe if fault is not Fault.NONE]


def safe_on_the_client(row: Row, safety: Safety) -> bool:
    """Whether a row is safe under all but the server's power cut, and a link that was never dropped."""
    return not _failed_a_named_fault(row, safety) and all(
        cell.level is Level.SAFE
        or cell.fault is Fault.POWER_CUT
        or (cell.fault is Fault.LINK_LOSS and not any(search.tried for search in cell.searches))
        for cell in evidence_on(row, safety)
    )


def server_loses_flushed_data(facts: MountFacts) -> bool:
    return facts.survives_power_cut is False and not facts.survives_with_second_flush


def usable_on_a_mount(rows: Iterable[Row], facts: MountFacts, safety: Safety) -> list[Row]:
    """Return those safe on the client, less those that a power cut harms, unless it would harm all."""
    usable = [row for row in rows if safe_on_the_client(row, safety)]
    unharmed = [row for row in usable if not safety.evidence(row, Fault.POWER_CUT).verdict.unsafe]
    return unharmed if unharmed and not server_loses_flushed_data(facts) else usable


def beyond_recommending(row: Row, safety: Safety) -> bool:
    """Whether the row has failed in a way that no further test could make up for."""
    if safety.level_of(row) is not Level.UNSAFE:
        return False
    if not safety.targets[row.target].mount:
        return True
    others = (cell for cell in evidence_on(row, safety) if cell.fault is not Fault.POWER_CUT)
    return _failed_a_named_fault(row, safety) or any(cell.verdict.unsafe for cell in others)


def _failed_a_named_fault(row: Row, safety: Safety) -> bool:
    """A named fault tests the code and not the storage, so its failure counts on every target."""
    named = (c for c in safety.cells if c.fault in NAMED_FAULTS and c.row.code == row.code)
    return any(cell.verdict.unsafe for cell in named)
