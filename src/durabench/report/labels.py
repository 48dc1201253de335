"""The words and colours by which every kind of report shows rows, searches and cells."""

from collections import defaultdict

from durabench.records.cells import CellResult, Level, Row, SearchResult
from durabench.records.sizes import format_size
from durabench.records.verdicts import Fault, Verdict
from durabench.report.wording import counted, listed, strategy_name


def row_name(row: Row) -> str:
    """Name the way of saving, without its target."""
    ranks = f", {row.ranks} ranks" if row.ranks > 1 else ""
    return strategy_name(row.strategy, row.format) + ranks


def cell_title(cell: CellResult) -> str:
    fault = "no fault" if cell.fault is Fault.NONE else cell.fault
    return f"{row_name(cell.row)} on {cell.row.target}, {fault}"


def engine_label(search: SearchResult) -> str:
    """Name the engine, and its filesystem where that was not the target's own."""
    filesystem = search.outcomes[0].filesystem
    own = filesystem == search.target.filesystem
    return str(search.engine) if own else f"{search.engine} on {filesystem}"


def basis(*searches: SearchResult) -> str:
    """Say what verdicts rest on: each engine, with the sizes of bank that it tried."""
    sizes: dict[str, set[int]] = defaultdict(set)
    for search in searches:
        sizes[engine_label(search)].add(search.outcomes[0].size_bytes)
    # An audited program has no bank.
    return ", ".join(
        f"{engine} at {_span(sorted(found))}" if any(found) else engine
        for engine, found in sizes.items()
    )


def _span(sizes_bytes: list[int]) -> str:
    names = list(map(format_size, sizes_bytes))
    return listed(names) if len(names) < 3 else f"{names[0]} to {names[-1]}"


def coverage(search: SearchResult) -> str:
    """Say what a search rests on, and how much of it was tried."""
    if not search.tried:
        return basis(search)
    states = counted(search.total, "state")
    if search.tried < search.total:
        states = f"{search.tried:,} of {states}"
    elif search.total > 1:
        states = f"all {states}"
    return f"{basis(search)}, tried {states}"


def verdict_words(cell: CellResult) -> str:
    """Return the cell's verdict, in words that claim no more than its evidence shows."""
    if cell.verdict is Verdict.INTACT and cell.level is not Level.SAFE:
        on_memory_target = any(search.target.volatile for search in cell.searches)
        in_memory = on_memory_target and cell.fault is Fault.POWER_CUT
        return "intact if on a disk" if in_memory else "intact, but unknown"
    if not (cell.modelled and cell.verdict.unsafe):
        return cell.verdict
    return "may fail" if cell.verdict is Verdict.FAILED else f"may be {cell.verdict}"
