"""Finds what the crash tests left open, for the section on what was not tested."""

from collections import defaultdict

from durabench.records.cells import CellResult, Row, SearchResult
from durabench.records.prospects import beyond_recommending
from durabench.records.safety import Safety
from durabench.records.verdicts import EngineName, Fault, Reason

_MOST_GAPS_PER_CELL = 2


def rows_by_gap(safety: Safety, timed_rows: list[Row]) -> dict[tuple[Fault, str], list[Row]]:
    """Return the rows that share each fault and gap message, including default faults never run."""
    rows: dict[tuple[Fault, str], list[Row]] = defaultdict(list)
    for row in dict.fromkeys([*timed_rows, *safety.rows]):
        for fault in safety.faults_of(row):
            cell = safety.evidence(row, fault)
            if _worth_mentioning(cell, safety, timed=row in timed_rows):
                for gap in cell.gaps[:_MOST_GAPS_PER_CELL]:
                    rows[fault, gap.message].append(row)
    return rows


def _worth_mentioning(cell: CellResult, safety: Safety, timed: bool) -> bool:
    target = safety.targets[cell.row.target]
    if cell.fault is Fault.POWER_CUT and target.volatile:
        return False  # The recommendation already says that such a target keeps nothing.
    if cell.verdict.tested and beyond_recommending(cell.row, safety):
        return False  # Closing the gap could not make up for the loss under another fault.
    if timed or cell.searches:
        return True
    # A row that was not timed needs no control run, and on an image it is there only for power cuts.
    return not target.image and cell.fault is not Fault.NONE


def power_cut_searches(safety: Safety) -> list[SearchResult]:
    """Return the searches for power cuts that tried any state."""
    cells = (cell for cell in safety.cells if cell.fault is Fault.POWER_CUT)
    return [search for cell in cells for search in cell.searches if search.tried]


def engines_standing_in_for_a_drive(safety: Safety) -> set[EngineName]:
    """Return the engines that simulated power cuts for a target whose power was never really cut."""
    searches = power_cut_searches(safety)
    really_cut = {
        search.outcomes[0].target
        for search in searches
        if not search.engine.simulated and Reason.CUT_NOT_CONFIRMED not in search.reasons
    }
    simulated = (search for search in searches if search.engine.simulated)
    return {search.engine for search in simulated if search.outcomes[0].target not in really_cut}
