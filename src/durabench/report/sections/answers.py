"""The first screen: five answers, in the order in which a user needs them."""

from collections import defaultdict

from durabench.records.cells import CellResult, Level, Row
from durabench.records.verdicts import ALL_FAULTS, EngineName, Fault, Reason, Verdict
from durabench.report.analysis.advice import Advice, Choice, Pick
from durabench.report.analysis.goodput import DEFAULT_JOB, TrainingJob, best_interval_s, goodput
from durabench.report.analysis.timings import Measure, Setting, StrategyTimings
from durabench.report.blocks import Block, Bullets, Line, Section, Table, TableEntry, tone_of
from durabench.report.labels import basis, row_name
from durabench.report.sections.snippets import snippet
from durabench.report.wording import (
    clipped,
    counted,
    duration,
    listed,
    round_duration,
    size,
    target_title,
)

#: What ``torch.save(state, path)`` does, as a strategy and a format.
PLAIN = ("overwrite", "torch")
#: What did happen, and what may.
_LOSSES = {
    Verdict.CORRUPT: ("loads wrong values", "may load wrong values"),
    Verdict.LOST: ("loses the checkpoint", "may lose the checkpoint"),
    Verdict.FAILED: ("fails the check", "may fail the check"),
    Verdict.STUCK: ("cannot save again", "may not save again"),
    Verdict.ROLLED_BACK: ("loses the last save", "may lose the last save"),
    Verdict.INTACT: ("no loss seen", "no loss seen"),
}
_FAULT_PLURALS = {
    Fault.NONE: "The control run",
    Fault.KILL: "Kills",
    Fault.IO_ERROR: "I/O errors",
    Fault.POWER_CUT: "Power cuts",
}
_MOST_GAPS, _MOST_GAPS_PER_CELL = 6, 2


def answers(advice: Advice, job: TrainingJob = DEFAULT_JOB) -> list[Section]:
    """Those that the results can give: without timings there is nothing to recommend or project."""
    sections = [
        Section("What to use", _recommendations(advice)),
        Section("What plain torch.save loses", _plain_losses(advice)),
        Section("What a save costs", _costs(advice)),
        Section("How often to save (projected)", _projection(advice, job)),
        Section("What was not tested", [Bullets([Line(gap) for gap in _gaps(advice)])]),
    ]
    return [section for section in sections if section.blocks]


def _recommendations(advice: Advice) -> list[Block]:
    if not advice.choices:
        return []
    blocks: list[Block] = [
        Table(
            ["Target", "Least stall", "Durable soonest"],
            [_recommendation(advice, choice) for choice in advice.choices],
        )
    ]
    picked = [speed.row for choice in advice.choices for speed in choice.picked]
    if picked:
        blocks.append(Line(_grounds(advice, picked), aside=True))
    obstacles: dict[str, list[str]] = defaultdict(list)
    for choice in advice.choices:
        obstacles[choice.obstacle].append(_where(choice.race.setting))
    blocks += [Line(why, f"{listed(names)}:") for why, names in obstacles.items() if why]
    codes: list[Block] = []
    for row in picked:
        as_tested = Line(
            "Call it with the settings that were tested.", f"{row_name(row)}:", aside=True
        )
        codes.append(snippet(row, advice.results) or as_tested)
    return [*blocks, *dict.fromkeys(codes)]


def _where(place: Row | Setting) -> str:
    return place.target + f", {place.ranks} ranks" * (place.ranks > 1)


def _grounds(advice: Advice, rows: list[Row]) -> str:
    searches = {
        fault: list(
            dict.fromkeys(s for row in rows for s in advice.safety.evidence(row, fault).searches)
        )
        for fault in ALL_FAULTS
    }
    bases = "; ".join(f"{fault}: {basis(*found)}" for fault, found in searches.items())
    tried = sum(search.tried for found in searches.values() for search in found)
    total = sum(search.total for found in searches.values() for search in found)
    return f"Intact in all {tried:,} crash states tried{f', of {total:,}' * (total > tried)} ({bases})."


def _recommendation(advice: Advice, choice: Choice) -> list[str | TableEntry]:
    setting = choice.race.setting
    return [
        TableEntry(target_title(setting.target, advice.targets[setting.target]), note=setting.load),
        _picked(choice.least_stall, "stall_s", "stalls"),
        _picked(choice.soonest_durable, "durable_s", "durable in"),
    ]


def _picked(pick: Pick | None, measure: Measure, verb: str) -> TableEntry:
    if pick is None:
        return TableEntry("none", "unknown")
    link = "to rule out" if pick.doubt == "too few rounds" else "against"
    doubt = f"; {pick.doubt} {link} {row_name(pick.rival.row)}" if pick.rival else ""
    return TableEntry(
        row_name(pick.speed.row), "safe", f"{verb} {duration(pick.speed.median_s(measure))}{doubt}"
    )


def _plain_losses(advice: Advice) -> list[Block]:
    rows = [row for row in advice.safety.rows if (row.strategy, row.format) == PLAIN]
    if not rows:
        untested = Line("It was not crash-tested. Add --strategy overwrite to see.")
        return [untested] if advice.choices else []
    table: list[list[str | TableEntry]] = [
        [
            _where(row),
            *(_loss(advice, advice.safety.evidence(row, fault)) for fault in ALL_FAULTS),
        ]
        for row in rows
    ]
    return [Table(["Target", "Kill", "Full disk or I/O error", "Power cut"], table)]


def _loss(advice: Advice, finding: CellResult) -> TableEntry:
    if finding.fault is Fault.POWER_CUT and advice.targets[finding.row.target].volatile:
        return TableEntry("loses everything", "unsafe", "the target is in memory")
    if not finding.verdict.tested:
        return TableEntry("not tested", "unknown")
    if finding.level is Level.UNKNOWN:
        tried = sum(search.tried for search in finding.searches)
        return TableEntry(
            f"no loss in only {counted(tried, 'state')}", "unknown", basis(*finding.deciding)
        )
    words = _LOSSES[finding.verdict][finding.modelled]
    return TableEntry(words, tone_of(finding.verdict), basis(*finding.deciding))


def _featured(choice: Choice) -> list[StrategyTimings]:
    """The recommended, and what the user most likely does now. Failing both, the fastest."""
    plain = [s for s in choice.race.speeds if (s.row.strategy, s.row.format) == PLAIN]
    return list(dict.fromkeys(choice.picked + plain)) or choice.race.speeds[:1]


def _featured_name(advice: Advice, speed: StrategyTimings) -> TableEntry:
    row = speed.row
    name = row_name(row)
    if (row.strategy, row.format) == PLAIN:
        name = row_name(row._replace(strategy="plain torch.save"))
    return TableEntry(name, note=f"on {row.target}" if len(advice.targets) > 1 else "")


def _costs(advice: Advice) -> list[Block]:
    speeds = [speed for choice in advice.choices for speed in _featured(choice)]
    rows: list[list[str | TableEntry]] = [
        [
            _featured_name(advice, speed),
            duration(speed.median_s("stall_s")),
            _lag(advice, speed),
            size(speed.extra_memory_bytes),
            size(speed.peak_disk_bytes),
        ]
        for speed in speeds
    ]
    headers = ["Strategy", "Stall", "Then safe after", "Extra memory", "Peak disk"]
    return [Table(headers, rows, figures=range(1, 5))] if rows else []


def _lag(advice: Advice, speed: StrategyTimings) -> TableEntry:
    if advice.why_not_durable(speed.row.target):
        return TableEntry("never", "unsafe")
    if advice.safety.level_of(speed.row) is not Level.SAFE:
        return TableEntry(duration(speed.lag_s), note="if flushed")
    # What is left of a blocking save is the harness's own check, which finds nothing to flush.
    blocking = all(t.ack_s - t.stall_s < 1e-3 for t in speed.rounds)
    return TableEntry("at once" if blocking else duration(speed.lag_s))


def _projection(advice: Advice, job: TrainingJob) -> list[Block]:
    speeds = [speed for choice in advice.choices for speed in choice.picked if speed.size_bytes]
    if not speeds:
        unknown = Line("Goodput is projected only for a recommended strategy, and there is none.")
        return [unknown] if advice.choices else []
    rows: list[list[str | TableEntry]] = []
    for speed in speeds:
        size_bytes = job.checkpoint_bytes or speed.size_bytes
        scale = size_bytes / speed.size_bytes
        stall_s, lag_s = speed.median_s("stall_s") * scale, speed.lag_s * scale
        interval_s = best_interval_s(stall_s, lag_s, job)
        share = goodput(interval_s, stall_s, lag_s, job)
        name = _featured_name(advice, speed)
        rows.append(
            [name, size(size_bytes), duration(stall_s), duration(interval_s), f"{share:.1%}"]
        )
    scaled = ", and times that grow in step with size" if job.checkpoint_bytes else ""
    return [
        Table(
            ["Strategy", "Checkpoint", "Stall", "Save every", "Goodput"], rows, figures=range(1, 5)
        ),
        Line(
            f"A projection, for a failure every {round_duration(job.mtbf_s)} and a restart of "
            f"{round_duration(job.restart_s)}{scaled}. For your job, give `durabench report` "
            "--checkpoint-size, --mtbf and --restart.",
            aside=True,
        ),
    ]


def _gaps(advice: Advice) -> list[str]:
    gaps = _untested_cells(advice)
    if len(gaps) > _MOST_GAPS:
        gaps[_MOST_GAPS - 1 :] = [f"{len(gaps) - _MOST_GAPS + 1} more gaps: see the recovery grid."]
    searches = [search for finding in advice.safety.cells for search in finding.searches]
    cuts = [s for s in searches if s.outcomes[0].fault is Fault.POWER_CUT and s.tried]
    # A real cut vouches for its own target alone.
    real = (s for s in cuts if not (s.engine.simulated or Reason.CUT_NOT_CONFIRMED in s.reasons))
    proved = {search.outcomes[0].target for search in real}
    engines = {s.engine for s in cuts if s.outcomes[0].target not in proved and s.engine.simulated}
    if engines:
        how = {EngineName.BLOCK: "made on a loop image", EngineName.MODEL: "modelled"}
        made = " or ".join(word for engine, word in how.items() if engine in engines)
        gaps.append(
            f"Whether a drive honours flushes: power cuts were {made}. See `durabench plug`."
        )
    tried, total = sum(s.tried for s in searches), sum(s.total for s in searches)
    if tried < total:
        gaps.append(
            f"{total - tried:,} of {counted(total, 'crash state')}: the searches were sampled."
        )
    timed_bytes = max((race.setting.size_bytes for race in advice.races), default=0)
    cut_bytes = max((search.outcomes[0].size_bytes for search in cuts), default=0)
    if cuts and cut_bytes < timed_bytes:
        gaps.append(
            f"Power cuts at full size: the largest was at {size(cut_bytes)}. See --crash-size."
        )
    gaps += dict.fromkeys(
        f"{bank.shape} at its real size: the bank is {size(bank.size_bytes)}, a scale of {bank.scale:.3g}."
        for source in advice.results.sources
        if (bank := source.run.bank) and bank.scale is not None and abs(bank.scale - 1) > 0.005
    )
    if not advice.races:
        gaps.append("Speed: these results hold no timings. See `durabench run`.")
    elif all(t.sustained_at_s is None for s in advice.results.sources for t in s.timings):
        gaps.append("Sustained writing: a short run may see only a drive's cache. See --sustain.")
    return gaps or ["Everything that durabench can test was tested."]


def _untested_cells(advice: Advice) -> list[str]:
    """Cells that share a fault and a reason share a line. The commands that settle them come later."""
    safety = advice.safety
    timed = dict.fromkeys(speed.row for race in advice.races for speed in race.speeds)
    groups: dict[tuple[Fault, str], list[Row]] = defaultdict(list)
    for row in dict.fromkeys([*timed, *safety.rows]):
        target = advice.targets[row.target]
        for fault in (Fault.NONE, *ALL_FAULTS):
            cell = safety.evidence(row, fault)
            # An image that was not timed is there for its power cuts alone.
            due = row in timed or cell.searches or not (target.image or fault is Fault.NONE)
            # The recommendation has already said that such a target keeps nothing.
            moot = fault is Fault.POWER_CUT and target.volatile
            # Further passes cannot make up for a loss.
            settled = cell.verdict.tested and safety.level_of(row) is Level.UNSAFE
            for gap in cell.gaps[:_MOST_GAPS_PER_CELL] if due and not (moot or settled) else []:
                groups[fault, gap.message].append(row)
    return [
        f"{_FAULT_PLURALS[fault]} for {listed(map(row_name, rows), 2)} "
        f"on {listed((row.target for row in rows), 2)}. {clipped(message, 300)}"
        for (fault, message), rows in groups.items()
    ]
