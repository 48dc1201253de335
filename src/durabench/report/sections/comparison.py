"""The sections of ``durabench compare``: times, verdicts, and what else differed between the runs."""

from collections import defaultdict

from durabench.records.cells import CellResult
from durabench.records.speed.fair_times import taken_in_turns
from durabench.records.speed.intervals import CONFIDENCE, FEWEST_ROUNDS, Ranking
from durabench.report.analysis.checks import RegressionCheck
from durabench.report.analysis.comparison import Comparison, TargetPair
from durabench.report.analysis.coverage import search_groups
from durabench.report.analysis.load_summary import LoadSummary
from durabench.report.analysis.time_changes import TimeChange
from durabench.report.analysis.verdict_changes import Direction
from durabench.report.analysis.warnings import all_warnings
from durabench.report.blocks import (
    Block,
    Bullets,
    Line,
    Section,
    Table,
    TableEntry,
    TableRow,
    Tone,
    sections_of,
)
from durabench.report.labels import engines_and_sizes, row_name, verdict_words
from durabench.report.load.results import Results
from durabench.report.sections.mounts import mount_facts
from durabench.report.sections.setup import run_facts, target_facts
from durabench.report.sections.warnings import incomplete_run_lines, warnings_section
from durabench.report.wording import MISSING, counted, duration, listed

_TONES = {
    Ranking.FASTER: Tone.GOOD,
    Ranking.SLOWER: Tone.BAD,
    Ranking.TOO_CLOSE: Tone.PLAIN,
    Ranking.TOO_FEW_ROUNDS: Tone.DOUBTFUL,
    Ranking.BUSY_HOST: Tone.DOUBTFUL,
}


def comparison_sections(comparison: Comparison) -> list[Section]:
    old, new = comparison.old, comparison.new
    files = [Line(_paths(old), "Old:"), Line(_paths(new), "New:")]
    sections = sections_of(
        {
            "Compared": [*files, *incomplete_run_lines(old), *incomplete_run_lines(new)],
            "Times": _times(comparison),
            "Verdicts": _verdicts(comparison),
            "What differed between the runs": _differences(comparison),
        }
    )
    return sections + warnings_section(list(dict.fromkeys(all_warnings(old) + all_warnings(new))))


def check_section(check: RegressionCheck) -> Section:
    lines = [Line(text, "Failed:", Tone.BAD) for text in check.regressions]
    lines += [Line(text, "Not checked:", Tone.DOUBTFUL) for text in check.unchecked]
    if lines:
        return Section("Check", [Bullets(lines)])
    return Section("Check", [Line("Nothing was shown to be worse.", "Passed.", Tone.GOOD)])


def _paths(results: Results) -> str:
    return listed(str(file.path) for file in results.sources)


def _pair_title(pair: TargetPair) -> str:
    same = pair.old_target == pair.new_target
    return pair.old_target if same else f"{pair.old_target} (old) and {pair.new_target} (new)"


def _times(comparison: Comparison) -> list[Block]:
    blocks: list[Block] = []
    for pair in comparison.pairs:
        for size_label in dict.fromkeys(change.size_label for change in pair.times):
            changes = [change for change in pair.times if change.size_label == size_label]
            blocks.append(_time_table(changes, f"{_pair_title(pair)}, {size_label}"))
    if blocks:
        legend = _legend([change for pair in comparison.pairs for change in pair.times])
        blocks.append(Line(legend, aside=True))
    for side, names in (
        ("old", comparison.timed_only_in_old),
        ("new", comparison.timed_only_in_new),
    ):
        if names:
            blocks.append(Line(f"Timed in the {side} run alone: {listed(names)}."))
    return blocks


def _legend(changes: list[TimeChange]) -> str:
    legend = f"Medians, and their ratio with a {CONFIDENCE:.0%} confidence interval."
    rankings = {change.ranking for change in changes}
    if Ranking.TOO_FEW_ROUNDS in rankings:
        legend += f" An interval needs {FEWEST_ROUNDS} rounds a side: raise --rounds."
    if Ranking.BUSY_HOST in rankings:
        legend += " Where the slower side ran on a busy host, other work may be the whole reason."
    if any(change.old.left_out or change.new.left_out for change in changes):
        legend += " Where enough rounds were quiet, the busy ones are left out."
    return legend


def _time_table(changes: list[TimeChange], caption: str) -> Table:
    rows: list[TableRow] = []
    name_above = ""
    for change in changes:
        name = "" if change.name == name_above else change.name
        name_above = change.name
        medians = duration(change.old.median_s), duration(change.new.median_s)
        rows.append([name, change.measure_label, *medians, str(change.ratio), _ranking(change)])
    headers = ["Strategy", "Time", "Old", "New", "New / old", "New is"]
    numbers = range(headers.index("Old"), headers.index("New is"))
    return Table(headers, rows, caption, number_columns=numbers)


def _ranking(change: TimeChange) -> TableEntry:
    if change.why_incomparable:
        return TableEntry(change.why_incomparable, Tone.DOUBTFUL)
    ranking = change.ranking
    return TableEntry(ranking, _TONES[ranking])


def _verdicts(comparison: Comparison) -> list[Block]:
    blocks: list[Block] = [Line(text, "Worse:", Tone.BAD) for text in comparison.no_longer_durable]
    for pair in comparison.pairs:
        rows: list[TableRow] = [
            [row_name(c.old.row), c.old.fault, _verdict(c.old), _verdict(c.new), c.direction]
            for c in pair.verdicts
            if c.direction is not Direction.SAME
        ]
        title = _pair_title(pair)
        if rows:
            blocks.append(Table(["Strategy", "Fault", "Old", "New", "Change"], rows, title))
        if unchanged := len(pair.verdicts) - len(rows):
            blocks.append(Line(f"{title}: no change in {counted(unchanged, 'cell')}."))
    return blocks


def _verdict(cell: CellResult) -> TableEntry:
    notes = [engines_and_sizes(*cell.deciding)]
    for group in search_groups(cell):
        if group.verdict is not cell.verdict:
            notes.append(f"{group.verdict}: {engines_and_sizes(*group.searches)}")
    return TableEntry(verdict_words(cell), Tone(cell.level), "; ".join(notes))


def _differences(comparison: Comparison) -> list[Block]:
    old, new = comparison.old, comparison.new
    rows = _differing(_facts_of_runs(old), _facts_of_runs(new))
    for pair in comparison.pairs:
        # One old target may be set against several new ones, and then only those tell the rows apart.
        name = pair.new_target if len(old.targets) == 1 else pair.old_target
        suffix = f" ({name})" if len(comparison.pairs) > 1 else ""
        old_facts = _facts_of_target(old, pair.old_target)
        rows += _differing(old_facts, _facts_of_target(new, pair.new_target), suffix)
    table = Table(["Fact", "Old", "New"], rows)
    blocks: list[Block] = [table if rows else Line("Nothing that is recorded.")]
    files = [*old.sources, *new.sources]
    unknown = [file for file in files if file.timings and not LoadSummary.of(file).rounds]
    if unknown and not taken_in_turns(files):
        names = listed(file.path.name for file in unknown)
        text = f"The host's load is not recorded in {names}, so a busy host cannot be ruled out."
        blocks.append(Line(text, aside=True))
    return blocks


def _facts_of_runs(results: Results) -> dict[str, str]:
    return _by_name([fact for file in results.sources for fact in run_facts(file).items()])


def _facts_of_target(results: Results, name: str) -> dict[str, str]:
    """Return what is recorded of the target, and which strategies really got direct I/O on it."""
    facts: list[tuple[str, str]] = []
    for file in results.sources:
        if name in file.targets:
            facts += target_facts(file.targets[name]).items()
            if mount := file.targets[name].mount:
                facts += mount_facts(mount).items()
            direct = (t for t in file.timings if t.target == name and t.io_mode == "direct")
            facts += [("Direct I/O by", timing.strategy) for timing in direct]
    return _by_name(facts)


def _by_name(facts: list[tuple[str, str]]) -> dict[str, str]:
    """List the values that each fact has, which may be several if files were merged."""
    values: dict[str, list[str]] = defaultdict(list)
    for name, value in facts:
        values[name].append(value)
    return {name: listed(sorted(found)) for name, found in values.items()}


def _differing(old: dict[str, str], new: dict[str, str], suffix: str = "") -> list[TableRow]:
    names = (name for name in old | new if old.get(name) != new.get(name))
    return [[name + suffix, old.get(name, MISSING), new.get(name, MISSING)] for name in names]
