"""The tables under the first screen: every timing, and the machines that they came from."""

from durabench.records.results import ResultFile
from durabench.report.analysis.advice import Advice
from durabench.report.analysis.timings import StrategyTimings, TimingGroup
from durabench.report.blocks import Block, Line, Section, Table, TableEntry
from durabench.report.labels import row_name
from durabench.report.load.results import Results
from durabench.report.wording import (
    MISSING,
    counted,
    duration,
    listed,
    rate,
    size,
    target_title,
)

_METHOD = (
    "Medians, from the call to save. Stall: until it returns. Durable: until the data is on stable "
    "storage, with durabench flushing what the strategy did not. Restore: a cold load, or warm where "
    "marked *. Of raw: the share of the faster raw write's speed. Safe: intact under all three faults."
)


def timing_section(advice: Advice, wide: bool = True) -> list[Section]:
    blocks: list[Block] = []
    for race in advice.races:
        blocks += _race_blocks(advice, race, wide)
    return [Section("Timings", [*blocks, Line(_METHOD, aside=True)])] if blocks else []


def race_title(advice: Advice, race: TimingGroup) -> str:
    name = race.setting.target
    return f"{target_title(name, advice.targets[name])}, {race.setting.load}"


def _race_blocks(advice: Advice, race: TimingGroup, wide: bool) -> list[Block]:
    # What a flush gives on such a target must not be called durable.
    done = "Written" if advice.why_not_durable(race.setting.target) else "Durable"
    headers = ["Strategy", "Safety", "Stall", done, "Restore", "Of raw"]
    headers += ["Speed", "Range", "Extra memory", "Peak disk"] * wide
    rows = [_row(advice, race, speed)[: len(headers)] for speed in race.speeds]
    counts = sorted({len(speed.rounds) for speed in race.speeds} or {0})
    rounds = f"{counts[0]} to " * (len(counts) > 1) + counted(counts[-1], "round")
    title = race_title(advice, race)
    raw = listed(f"{rate(race.raw_bytes_per_s(mode))} {mode}" for mode in sorted(race.baselines))
    table = Table(headers, rows, f"{title}, {rounds}", figures=range(2, len(headers)))
    line = Line(f"Raw write and flush{f' on {title}' * (not rows)}: {raw}.", aside=True)
    return [*[table] * bool(rows), *[line] * bool(raw)]


def _row(advice: Advice, race: TimingGroup, speed: StrategyTimings) -> list[str | TableEntry]:
    safety, share = advice.safety.level_of(speed.row), race.share_of_raw(speed)
    times_s = speed.samples("durable_s")
    return [
        row_name(speed.row._replace(ranks=1)),
        TableEntry(
            "volatile" if advice.why_not_durable(speed.row.target) else safety.value,
            safety.value,
        ),
        duration(speed.median_s("stall_s")),
        duration(speed.median_s("durable_s")),
        duration(speed.restore_s) + "*" * speed.restore_warm,
        MISSING if share is None else f"{share:.0%}",
        rate(speed.bytes_per_s),
        f"{duration(min(times_s))} to {duration(max(times_s))}",
        size(speed.extra_memory_bytes),
        size(speed.peak_disk_bytes),
    ]


def headline(results: Results) -> str:
    """What was run, in one line."""
    banks = (
        f"{size(bank.size_bytes)} {bank.shape}"
        + (f" (scale {bank.scale:.3g})" if bank.scale is not None else "")
        for source in results.sources
        if (bank := source.run.bank)
    )
    states = sum(o.verdict.tested for source in results.sources for o in source.outcomes)
    saves = sum(len(source.timings) for source in results.sources)
    days = (source.run.started_at[:10] for source in results.sources)
    parts = [
        listed(banks),
        counted(saves, "timed save") * bool(saves),
        counted(states, "crash state"),
    ]
    return ", ".join(filter(None, [*parts, listed(days)]))


def run_facts(source: ResultFile) -> dict[str, str]:
    """All that may explain a difference between two runs, but for their targets."""
    run, machine = source.run, source.run.machine
    facts = {
        "Command": run.command,
        "Workload": run.workload,
        "Bank": "",
        "Rounds": str(run.rounds or ""),
        "Seed": str(run.seed),
        "System": machine.system,
        "Kernel": machine.kernel,
        "Processor": machine.cpu,
        "Cores": str(machine.cores or ""),
        "Memory": size(machine.memory_bytes) if machine.memory_bytes else "",
        **machine.dirty_pages,
        **machine.libraries,
    }
    if bank := run.bank:
        scale = f", {bank.scale:.3g} of the real model" if bank.scale is not None else ""
        facts["Bank"] = (
            f"{bank.shape}, {size(bank.size_bytes)}, {counted(bank.tensors, 'tensor')}{scale}"
        )
    return {name: value for name, value in facts.items() if value}


def target_facts(source: ResultFile, name: str) -> dict[str, str]:
    target = source.targets[name]
    facts = {
        "Target": target.name,
        "Filesystem": target.filesystem,
        "Mount options": target.mount_options,
        "Device": "loop image" if target.image else "memory" if target.volatile else target.device,
        "Write cache": target.write_cache,
    }
    return {name: value for name, value in facts.items() if value}


def setup_section(results: Results) -> list[Section]:
    tables: list[Block] = []
    for source in results.sources:
        rows: list[list[str | TableEntry]] = [
            ["Started", source.run.started_at],
            ["Status", source.status],
        ]
        rows += [
            [
                name,
                "; ".join(
                    f"{k.lower()} {v}" for k, v in target_facts(source, name).items() if v != name
                ),
            ]
            for name in source.targets
        ]
        machine = source.run.machine
        groups = {"Dirty pages": machine.dirty_pages, "Versions": machine.libraries}
        grouped = {name for group in groups.values() for name in group}
        rows += [[name, value] for name, value in run_facts(source).items() if name not in grouped]
        rows += [
            [title, ", ".join(f"{name} {value}" for name, value in group.items())]
            for title, group in groups.items()
            if group
        ]
        tables.append(Table(["Fact", "Value"], rows, caption=source.path.name))
    return [Section("Set-up", tables)]
