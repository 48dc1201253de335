"""The names by which every kind of report shows strategies, targets, searches and cells."""

from collections import defaultdict

from durabench.records.cells import CellResult, Level, Row, SearchResult
from durabench.records.schema import SourceLine, Target
from durabench.records.sizes import format_size
from durabench.records.targets import why_not_durable
from durabench.records.verdicts import EngineName, Fault, Verdict
from durabench.report.analysis.cause_kinds import Cause
from durabench.report.analysis.mounts import on_network
from durabench.report.wording import listed
from durabench.snippets.recipes import RECIPES

FAULT_NAMES = {
    Fault.NONE: "No fault",
    Fault.KILL: "Kill",
    Fault.IO_ERROR: "I/O error",
    Fault.POWER_CUT: "Power cut",
    Fault.CLIENT_LOSS: "Client loss",
    Fault.LINK_LOSS: "Link loss",
    Fault.OVERLAP: "Overlap",
    Fault.STALE: "Stale steps",
    Fault.CLOCK: "Clock",
    Fault.BIT_ROT: "Bit rot",
}
_METHODS = {
    EngineName.LIVE: "real",
    EngineName.BLOCK: "disk image",
    EngineName.MODEL: "simulated",
    EngineName.MOUNT: "real mount",
    EngineName.PLUG: "pulled plug",
}
_MOST_SIZES_LISTED = _MOST_CALLERS_NAMED = 2


def strategy_name(row: Row) -> str:
    """Name a row's strategy. A recipe's format is added unless it is torch, which is the default."""
    if row.strategy in RECIPES and row.format != "torch":
        return f"{row.strategy} ({row.format})"
    return row.strategy


def with_ranks(name: str, ranks: int) -> str:
    """Add the number of ranks to a name, if there are several."""
    return f"{name}, {ranks} ranks" if ranks > 1 else name


def row_name(row: Row) -> str:
    """Name a row's strategy and ranks, without its target."""
    return with_ranks(strategy_name(row), row.ranks)


def target_title(name: str, target: Target) -> str:
    """Add to a target's name whatever the name does not already say about its filesystem."""
    facts = []
    if target.filesystem not in name:
        facts.append(target.filesystem)
    if target.image and "image" not in name:
        facts.append("loop image")
    if target.volatile and target.filesystem != "tmpfs":
        facts.append("in memory")
    return f"{name} ({', '.join(facts)})" if facts else name


def flush_word(*targets: Target) -> str:
    """A flush must not be called durable on storage that may lose the data all the same."""
    if any(map(why_not_durable, targets)):
        return "written"
    return "flushed" if any(map(on_network, targets)) else "durable"


def cell_title(cell: CellResult) -> str:
    fault = "no fault" if cell.fault is Fault.NONE else cell.fault
    return f"{row_name(cell.row)} on {cell.row.target}, {fault}"


def parties(cause: Cause) -> str:
    """Write "the mount", or "the mount and the saver"."""
    return listed(f"the {party}" for party in cause.at_fault)


def line_name(source: SourceLine) -> str:
    return f"{source.file}:{source.line}"


def line_and_text(source: SourceLine) -> str:
    return f"{line_name(source)} `{source.text}`" if source.text else line_name(source)


def line_with_callers(source: SourceLine) -> str:
    """Name a line and those that led to it, since one inside a small helper says little."""
    lines = (source, *source.callers[:_MOST_CALLERS_NAMED])
    return ", from ".join(map(line_and_text, lines))


def _with_filesystem(label: str, search: SearchResult) -> str:
    """Add the search's filesystem, where that was not the target's own."""
    filesystem = search.outcomes[0].filesystem
    return label if filesystem == search.target.filesystem else f"{label} on {filesystem}"


def engines_and_sizes(*searches: SearchResult) -> str:
    """Say what verdicts rest on: each engine, with the sizes of bank that it tried."""
    return _with_sizes([(str(search.engine), search) for search in searches])


def methods_and_sizes(*searches: SearchResult) -> str:
    """Say the same in plain words, for a reader who has not yet met the engines' names."""
    return _with_sizes([(_METHODS[search.engine], search) for search in searches])


def _with_sizes(labelled: list[tuple[str, SearchResult]]) -> str:
    sizes_by_label: dict[str, set[int]] = defaultdict(set)
    ordinary = {label for label, search in labelled if not search.scenario}
    for label, search in labelled:
        # A scenario chooses its own size, which says little about the rest of the search.
        if not search.scenario or label not in ordinary:
            sizes_by_label[_with_filesystem(label, search)].add(search.size_bytes)
    # An audited program has no bank, so its size is recorded as zero.
    return ", ".join(
        f"{label} at {_size_range(sorted(sizes))}" if any(sizes) else label
        for label, sizes in sizes_by_label.items()
    )


def _size_range(sizes_bytes: list[int]) -> str:
    names = list(map(format_size, sizes_bytes))
    return listed(names) if len(names) <= _MOST_SIZES_LISTED else f"{names[0]} to {names[-1]}"


def verdict_words(cell: CellResult) -> str:
    """Return the cell's verdict, in words that claim no more than its evidence shows."""
    if cell.verdict is Verdict.INTACT and cell.level is not Level.SAFE:
        on_memory_target = any(search.target.volatile for search in cell.searches)
        in_memory = on_memory_target and cell.fault is Fault.POWER_CUT
        return "intact if on a disk" if in_memory else "intact, but unknown"
    if not (cell.modelled and cell.verdict.unsafe):
        return cell.verdict
    return "may fail" if cell.verdict is Verdict.FAILED else f"may be {cell.verdict}"
