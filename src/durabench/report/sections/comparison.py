"""A comparison in words and tables."""

from statistics import median

from durabench.records.cells import CellResult
from durabench.report.analysis.checks import Check
from durabench.report.analysis.comparison import Comparison, Pair, TimeChange
from durabench.report.analysis.intervals import CONFIDENCE
from durabench.report.blocks import Block, Bullets, Line, Section, Table, TableEntry, Tone
from durabench.report.labels import basis, row_name, verdict_words
from durabench.report.load.results import Results
from durabench.report.sections.timings import run_facts, target_facts
from durabench.report.sections.warnings import cautions, unfinished, warnings_section
from durabench.report.wording import MISSING, counted, duration, listed

_TONES: dict[str, Tone] = {"faster": "safe", "slower": "unsafe", "too close to call": ""}


def comparison_sections(comparison: Comparison) -> list[Section]:
    old, new = comparison.old, comparison.new
    files = [
        Line(listed(str(s.path) for s in side.sources), f"{word}:")
        for word, side in (("Old", old), ("New", new))
    ]
    sections = [
        Section("Compared", [*files, *unfinished(old), *unfinished(new)]),
        Section("Times", _times(comparison)),
        Section("Verdicts", _verdicts(comparison)),
        Section("What differed between the runs", _differences(comparison)),
        *warnings_section(list(dict.fromkeys(cautions(old) + cautions(new)))),
    ]
    return [section for section in sections if section.blocks]


def check_section(check: Check) -> Section:
    lines = [Line(text, "Failed:", "unsafe") for text in check.failures]
    lines += [Line(text, "Not checked:", "unknown") for text in check.doubts]
    return Section(
        "Check",
        [Bullets(lines) if lines else Line("Nothing was shown to be worse.", "Passed.", "safe")],
    )


def _title(pair: Pair) -> str:
    same = pair.old_target == pair.new_target
    return pair.old_target if same else f"{pair.old_target} (old) and {pair.new_target} (new)"


def _times(comparison: Comparison) -> list[Block]:
    blocks: list[Block] = []
    for pair in comparison.pairs:
        for load in dict.fromkeys(change.load for change in pair.times):
            changes = [change for change in pair.times if change.load == load]
            befores = ["", *(change.name for change in changes)]
            rows = [_row(change, before) for change, before in zip(changes, befores, strict=False)]
            headers = ["Strategy", "Time", "Old", "New", "New / old", "New is"]
            blocks.append(Table(headers, rows, f"{_title(pair)}, {load}", range(2, 5)))
    if blocks:
        method = f"Medians, and their ratio with a {CONFIDENCE:.0%} confidence interval."
        calls = {change.ratio.call for pair in comparison.pairs for change in pair.times}
        few = " An interval needs 4 rounds a side: raise --rounds." * ("too few rounds" in calls)
        blocks.append(Line(method + few, aside=True))
    sides = (("old", comparison.only_old), ("new", comparison.only_new))
    return blocks + [
        Line(f"Timed in the {word} run alone: {listed(names)}.") for word, names in sides if names
    ]


def _row(change: TimeChange, name_before: str) -> list[str | TableEntry]:
    call = change.unlike or change.ratio.call
    return [
        change.name * (change.name != name_before),
        change.measure,
        duration(median(change.old_s)),
        duration(median(change.new_s)),
        str(change.ratio),
        TableEntry(call, _TONES.get(call, "unknown")),
    ]


def _verdicts(comparison: Comparison) -> list[Block]:
    blocks: list[Block] = [Line(text, "Worse:", "unsafe") for text in comparison.no_longer_durable]
    for pair in comparison.pairs:
        moved = [change for change in pair.verdicts if change.direction != "same"]
        rows: list[list[str | TableEntry]] = [
            [row_name(c.old.row), c.old.fault, _verdict(c.old), _verdict(c.new), c.direction]
            for c in moved
        ]
        if rows:
            blocks.append(Table(["Strategy", "Fault", "Old", "New", "Change"], rows, _title(pair)))
        if same := len(pair.verdicts) - len(moved):
            blocks.append(Line(f"{_title(pair)}: no change in {counted(same, 'cell')}."))
    return blocks


def _verdict(finding: CellResult) -> TableEntry:
    lesser = (s for s in finding.searches if s.verdict is not finding.verdict)
    note = "; ".join([basis(*finding.deciding), *(f"{s.verdict}: {basis(s)}" for s in lesser)])
    return TableEntry(verdict_words(finding), finding.level.value, note)


def _differences(comparison: Comparison) -> list[Block]:
    old, new = comparison.old, comparison.new
    rows = _differing(_facts(old), _facts(new))
    for pair in comparison.pairs:
        place = f" ({pair.old_target})" * (len(comparison.pairs) > 1)
        sides = _facts(old, pair.old_target), _facts(new, pair.new_target)
        rows += [[f"{name}{place}", *values] for name, *values in _differing(*sides)]
    return [Table(["Fact", "Old", "New"], rows) if rows else Line("Nothing that is recorded.")]


def _facts(results: Results, target: str | None = None) -> dict[str, str]:
    """Of the runs, or of one target: there, also the I/O mode that each strategy really got."""
    facts: dict[str, list[str]] = {}
    for source in results.sources:
        if target is None:
            found = list(run_facts(source).items())
        else:
            found = list(target_facts(source, target).items()) if target in source.targets else []
            timings = (t for t in source.timings if t.target == target and t.io_mode == "direct")
            found += [("Direct I/O by", timing.strategy) for timing in timings]
        for name, value in found:
            facts.setdefault(name, []).append(value)
    return {name: listed(sorted(values)) for name, values in facts.items()}


def _differing(old: dict[str, str], new: dict[str, str]) -> list[list[str | TableEntry]]:
    names = (name for name in old | new if old.get(name) != new.get(name))
    return [[name, old.get(name, MISSING), new.get(name, MISSING)] for name in names]
