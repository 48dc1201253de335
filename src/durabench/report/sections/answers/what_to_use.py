"""The recommended strategies for each target, the evidence for them, and their code."""

from collections import defaultdict

from durabench.records.cells import Row, SearchResult
from durabench.records.prospects import faults_survived
from durabench.records.safety import Safety
from durabench.records.speed.intervals import Ranking
from durabench.records.speed.standings import TIE_MARGIN
from durabench.report.analysis.coverage import Coverage
from durabench.report.analysis.mounts import on_network
from durabench.report.analysis.recommendations import FastestStrategy, Recommendation
from durabench.report.analysis.storage_rankings import storage_rankings
from durabench.report.analysis.timings import Measure
from durabench.report.blocks import Block, Line, Table, TableEntry, TableRow, Tone
from durabench.report.labels import methods_and_sizes, row_name, target_title, with_ranks
from durabench.report.load.results import Results
from durabench.report.sections.answers.still_open import still_open
from durabench.report.sections.answers.within_limits import limit_lines
from durabench.report.sections.snippets import snippet
from durabench.report.sections.storage_rankings import winner_line
from durabench.report.wording import duration, listed

_STALL = "The stall is how long training waits for a save."
_VERBS: dict[Measure, str] = {"stall_s": "stalls", "durable_s": "durable in"}
_LIMITED_VERBS: dict[Measure, str] = {
    "stall_s": "stalls",
    "durable_s": "flushed in",
    "at_server_s": "at the server in",
}
_DOUBTS = {
    Ranking.TIED: f"ties, to within {TIE_MARGIN:.0%}, with",
    Ranking.TOO_CLOSE: "too close to call against",
    Ranking.TOO_FEW_ROUNDS: "too few rounds to rule out",
    Ranking.BUSY_HOST: "the host was too busy to rule out",
}


def what_to_use(recommendations: list[Recommendation], results: Results) -> list[Block]:
    if not recommendations:
        return []
    rows_by_header: dict[str, list[TableRow]] = defaultdict(list)
    for recommendation in recommendations:
        rows_by_header[_soonest(recommendation, results)].append(
            _table_row(recommendation, results)
        )
    blocks: list[Block] = [
        Table(["Target", "Least stall", header], table_rows)
        for header, table_rows in rows_by_header.items()
    ]
    blocks += [
        line for r in recommendations if r.limited for line in limit_lines(r, results.safety)
    ]
    rows = [timings.row for r in recommendations for timings in r.recommended]
    legend = f"{_STALL} {_evidence(rows, results.safety)}" if rows else _STALL
    blocks.append(Line(legend, aside=True))
    blocks += _why_none(recommendations)
    blocks += still_open(recommendations, results)
    blocks += map(winner_line, storage_rankings(results))
    blocks += dict.fromkeys(_how_to_call(row, results) for row in rows)
    return blocks


def _soonest(recommendation: Recommendation, results: Results) -> str:
    """Return the last column's header. On a mount, only a safe strategy may be called durable."""
    fastest = recommendation.soonest_durable
    if fastest and recommendation.limited:
        return "At the server soonest" if fastest.measure == "at_server_s" else "Flushed soonest"
    if not fastest and on_network(results.targets[recommendation.group.target]):
        return "At the server soonest"
    return "Durable soonest"


def _table_row(recommendation: Recommendation, results: Results) -> TableRow:
    group = recommendation.group
    return [
        TableEntry(
            target_title(group.target, results.targets[group.target]), note=group.size_label
        ),
        _fastest_entry(recommendation.least_stall, recommendation.limited),
        _fastest_entry(recommendation.soonest_durable, recommendation.limited),
    ]


def _fastest_entry(fastest: FastestStrategy | None, limited: bool) -> TableEntry:
    if fastest is None:
        return TableEntry("none", Tone.DOUBTFUL)
    verb = (_LIMITED_VERBS if limited else _VERBS)[fastest.measure]
    note = f"{verb} {duration(fastest.timings.median_s(fastest.measure))}"
    if fastest.close_second and fastest.doubt:
        note += f"; {_DOUBTS[fastest.doubt]} {row_name(fastest.close_second.row)}"
    if limited:
        return TableEntry(f"{row_name(fastest.timings.row)}, within limits", Tone.DOUBTFUL, note)
    return TableEntry(row_name(fastest.timings.row), Tone.GOOD, note)


def _evidence(rows: list[Row], safety: Safety) -> str:
    """Say how many crash states the recommended rows passed, and how they were made."""
    searches: set[SearchResult] = set()
    engines = []
    survived = {row: faults_survived(row, safety) for row in rows}
    for fault in dict.fromkeys(fault for faults in survived.values() for fault in faults):
        cells = (safety.evidence(row, fault) for row in rows if fault in survived[row])
        of_fault = [search for cell in cells for search in cell.searches]
        searches.update(of_fault)
        engines.append(f"{fault}: {methods_and_sizes(*of_fault)}")
    coverage = Coverage.of(searches)
    if all(search.bound for search in searches):
        extent = ", which cover every search's bound"
    else:
        extent = f", of {coverage.planned:,}" if coverage.planned > coverage.tried else ""
    return f"Intact in all {coverage.tried:,} crash states tried{extent} ({'; '.join(engines)})."


def _why_none(recommendations: list[Recommendation]) -> list[Line]:
    """Give each reason for having no recommendation once, with the targets that it applies to."""
    targets_by_reason: dict[str, list[str]] = defaultdict(list)
    for recommendation in recommendations:
        if recommendation.why_none:
            group = recommendation.group
            targets_by_reason[recommendation.why_none].append(with_ranks(group.target, group.ranks))
    return [Line(why, f"{listed(targets)}:") for why, targets in targets_by_reason.items()]


def _how_to_call(row: Row, results: Results) -> Block:
    if code := snippet(row, results):
        return code
    return Line("Call it with the settings that were tested.", f"{row_name(row)}:", aside=True)
