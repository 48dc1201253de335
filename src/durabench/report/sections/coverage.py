"""Says how much each verdict rests on: the bound of its search, the states tried, and the scenarios."""

from collections import defaultdict
from collections.abc import Iterator

from durabench.records.safety import Safety
from durabench.records.verdicts import EngineName, Fault
from durabench.report.analysis.coverage import Coverage, SearchGroup, search_groups
from durabench.report.blocks import Block, Bullets, Line, Section, sections_of
from durabench.report.labels import engines_and_sizes
from durabench.report.wording import MISSING, clipped, counted, listed

_MEANINGS = {
    "Bound": "Bound: the states that a pass needs, and how many of them were tried.",
    "More": "More: further states tried.",
    "Same": "Same: states skipped, as each is the same as one in the search.",
}
_MOST_SCENARIOS, _MOST_BOUNDS, _MOST_PHRASE_CHARACTERS = 12, 2, 300


def count_headers(coverage: Coverage) -> list[str]:
    """Return the headers of as many of ``count_entries`` as a table with this coverage needs."""
    if not coverage.bound:
        return ["States"]
    return ["Bound", "More", "Same"] if coverage.same else ["Bound", "More"]


def count_entries(group: SearchGroup) -> list[str]:
    coverage = group.coverage
    if not coverage.bound:
        tried = f"{coverage.tried:,} of {coverage.planned:,}" if coverage.planned else MISSING
        return [tried, MISSING, MISSING]
    others = (
        f"{count:,}" if count else MISSING for count in (coverage.beyond_bound, coverage.same)
    )
    return [f"{coverage.tried_in_bound:,} of {coverage.bound:,}", *others]


def counts_legend(headers: list[str]) -> str:
    return " ".join(_MEANINGS[header] for header in headers if header in _MEANINGS)


def coverage_words(group: SearchGroup) -> str:
    """Say what a verdict rests on, and how much of it was tried."""
    engine = engines_and_sizes(*group.searches)
    return f"{engine}, {_tried(group.coverage)}" if group.coverage.tried else engine


def group_lines(group: SearchGroup) -> Iterator[str]:
    """Yield all that is known of a verdict's coverage, for a reader who sees no other cell."""
    yield f"{group.verdict}: {coverage_words(group)}"
    if group.bounds:
        yield f"Bound: {_phrases(group.bounds, _MOST_BOUNDS)}."
    if group.scenarios:
        yield f"Also searched: {_phrases(group.scenarios, _MOST_SCENARIOS)}."


def searched_section(safety: Safety, with_counts: bool = False) -> list[Section]:
    """State each bound and name each scenario, once for all the strategies.

    ``with_counts`` adds the states tried, for a report whose grid has no room for them.
    """
    groups: dict[tuple[Fault, EngineName], list[SearchGroup]] = defaultdict(list)
    faults_by_scenario: dict[str, list[str]] = defaultdict(list)
    for cell in safety.cells:
        for group in search_groups(cell):
            groups[cell.fault, group.searches[0].engine].append(group)
            for scenario in group.scenarios:
                faults_by_scenario[scenario].append(_fault_words(cell.fault))
    lines = []
    for (fault, engine), alike in groups.items():
        bounds = [bound for group in alike for bound in group.bounds]
        if not bounds or fault is Fault.NONE:
            continue
        text = f"{_phrases(bounds, _MOST_BOUNDS)}."
        if with_counts:
            coverage = Coverage.of(search for group in alike for search in group.searches)
            text += f" It {_tried(coverage)}."
        lines.append(Line(text, f"Bound for {fault}, {engine}:"))
    scenarios_by_faults: dict[str, list[str]] = defaultdict(list)
    for scenario, faults in faults_by_scenario.items():
        scenarios_by_faults[listed(faults)].append(scenario)
    lines += [
        Line(f"{_phrases(scenarios, _MOST_SCENARIOS)}.", f"Also with {faults}:")
        for faults, scenarios in scenarios_by_faults.items()
    ]
    blocks: list[Block] = [Bullets(lines)] if lines else []
    return sections_of({"What was searched": blocks})


def _fault_words(fault: Fault) -> str:
    return "no fault" if fault is Fault.NONE else fault


def _tried(coverage: Coverage) -> str:
    if not coverage.bound:
        return f"tried {_share(coverage.tried, coverage.planned)}"
    words = f"tried {_share(coverage.tried_in_bound, coverage.bound)} of its bound"
    if coverage.beyond_bound:
        words += f" and {coverage.beyond_bound:,} more"
    return f"{words}, and skipped {coverage.same:,} as the same" if coverage.same else words


def _share(part: int, whole: int) -> str:
    states = counted(whole, "state")
    if part < whole:
        return f"{part:,} of {states}"
    return f"all {states}" if whole > 1 else states


def _phrases(phrases: list[str], most: int) -> str:
    """Join phrases that may have commas of their own."""
    distinct = [clipped(p.rstrip("."), _MOST_PHRASE_CHARACTERS) for p in dict.fromkeys(phrases)]
    if len(distinct) > most + 1:
        distinct[most:] = [f"and {len(distinct) - most} more"]
    return "; ".join(distinct)
