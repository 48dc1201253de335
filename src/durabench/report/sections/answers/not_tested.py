"""A short list of what the results leave open. The commands that settle each cell come further down."""

import re
from collections.abc import Iterator

from durabench.records.cells import SearchResult
from durabench.records.verdicts import EngineName, Fault
from durabench.report.analysis.coverage import Coverage
from durabench.report.analysis.timings import timed_strategies, timing_groups
from durabench.report.analysis.untested import (
    engines_standing_in_for_a_drive,
    power_cut_searches,
    rows_by_gap,
)
from durabench.report.blocks import Block, Bullets, Line
from durabench.report.labels import row_name
from durabench.report.load.results import Results
from durabench.report.sections.mounts import limits_of_mounts
from durabench.report.wording import clipped, counted, listed, size

_FAULT_PLURALS = {
    Fault.NONE: "The control run",
    Fault.KILL: "Kills",
    Fault.IO_ERROR: "I/O errors",
    Fault.POWER_CUT: "Power cuts",
    Fault.CLIENT_LOSS: "The loss of the client",
    Fault.LINK_LOSS: "The loss of the link",
    Fault.OVERLAP: "Overlapping saves",
    Fault.STALE: "Stale steps",
    Fault.CLOCK: "Steps of the clock",
    Fault.BIT_ROT: "Bit rot",
}
_HOW_CUTS_WERE_MADE = {EngineName.BLOCK: "made on a disk image", EngineName.MODEL: "simulated"}
#: The engines give the reasons for gaps in their own terms. Any that are shown get explained.
_TERMS = {
    "bank": "The bank is the test checkpoint.",
    "live": "The live engine makes real faults.",
    "block engine": "The block engine cuts the power under a disk image.",
    "mount engine": "The mount engine takes away a mount's client, link or server.",
    "model": "The model simulates what any filesystem may do.",
}
#: These three keep the list short enough for the first screen.
_MOST_GAP_LINES, _MOST_NAMES, _MOST_MESSAGE_CHARACTERS = 6, 2, 300
#: A bank whose scale is this close to 1 counts as having its model's real size.
_SCALE_TOLERANCE = 0.005


def what_was_not_tested(results: Results) -> list[Block]:
    gaps = _gaps(results)
    texts = [*gaps, *limits_of_mounts(results.targets)]
    texts += [*_limits_of_searches(results), *_limits_of_workload(results)]
    texts = texts or ["Everything that durabench can test was tested."]
    bullets = Bullets([Line(text) for text in texts])
    terms = [text for term, text in _TERMS.items() if re.search(rf"\b{term}\b", " ".join(gaps))]
    return [bullets, Line(" ".join(terms), aside=True)] if terms else [bullets]


def _gaps(results: Results) -> list[str]:
    """Return a line for each fault and gap, naming the strategies and targets that it applies to."""
    timed_rows = [timings.row for timings in timed_strategies(results)]
    lines = []
    for (fault, message), rows in rows_by_gap(results.safety, timed_rows).items():
        strategies = listed(map(row_name, rows), _MOST_NAMES)
        targets = listed((row.target for row in rows), _MOST_NAMES)
        why = clipped(message, _MOST_MESSAGE_CHARACTERS)
        lines.append(f"{_FAULT_PLURALS[fault]} for {strategies} on {targets}. {why}")
    if len(lines) <= _MOST_GAP_LINES:
        return lines
    shown = lines[: _MOST_GAP_LINES - 1]
    return [*shown, f"{len(lines) - len(shown)} more gaps: see the recovery grid."]


def _limits_of_searches(results: Results) -> Iterator[str]:
    safety = results.safety
    if engines := engines_standing_in_for_a_drive(safety):
        how = " or ".join(words for e, words in _HOW_CUTS_WERE_MADE.items() if e in engines)
        yield f"Whether a drive honours flushes: power cuts were {how}. See `durabench plug`."
    if stopped := [row_name(cell.row) for cell in safety.cells if cell.may_be_worse]:
        yield (
            f"The worst that can happen to {listed(stopped, _MOST_NAMES)}: searches stopped at "
            "their first failure. See `durabench crash`."
        )
    searches = [search for cell in safety.cells for search in cell.searches]
    yield from _untried_states(searches)
    timed_bytes = max((group.size_bytes for group in timing_groups(results)), default=0)
    cut_bytes = max((search.size_bytes for search in power_cut_searches(safety)), default=None)
    if cut_bytes is not None and cut_bytes < timed_bytes:
        yield f"Power cuts at full size: the largest was at {size(cut_bytes)}. See --crash-size."


def _untried_states(searches: list[SearchResult]) -> Iterator[str]:
    sampled = Coverage.of(search for search in searches if not search.bound)
    if untried := sampled.planned - sampled.tried:
        yield f"{untried:,} of {counted(sampled.planned, 'crash state')}: the searches were sampled."
    finished = Coverage.of(s for s in searches if s.bound and s.tried_in_bound == s.bound)
    if untried := finished.planned - finished.tried:
        yield f"{counted(untried, 'crash state')} beyond the searches' bounds. See --budget."


def _limits_of_workload(results: Results) -> Iterator[str]:
    banks = (file.run.bank for file in results.sources if file.run.bank)
    yield from dict.fromkeys(
        f"{bank.shape} at its real size: the test checkpoint is {size(bank.size_bytes)}, "
        f"a scale of {bank.scale:.3g}."
        for bank in banks
        if bank.scale is not None and abs(bank.scale - 1) > _SCALE_TOLERANCE
    )
    if not timing_groups(results):
        yield "Speed: these results hold no timings. See `durabench run`."
    elif all(t.sustained_at_s is None for file in results.sources for t in file.timings):
        yield "Sustained writing: a short run may see only a drive's cache. See --sustain."
