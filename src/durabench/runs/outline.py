"""A plan of strategies in a few lines, for the user to read before it starts."""

import math

from durabench.banks.spec import BankSpec
from durabench.records.sizes import format_size
from durabench.records.speed.standings import MOST_ROUNDS
from durabench.runs import forecast, needs
from durabench.runs.carried import most_carried_bytes
from durabench.runs.plan import Plan, TimingSettings
from durabench.runs.progress_log import rough_time


def outline(plan: Plan) -> list[tuple[str, str]]:
    """Return a title and a text for each line. An audit has no strategies, and so no outline."""
    if not (plan.bank and plan.strategies):
        return []
    several_formats = len({strategy.format for strategy in plan.strategies} - {"own"}) > 1
    names = (f"{s.name} ({s.format})" if several_formats else s.name for s in plan.strategies)
    targets = [storage.target for storage in plan.storages]
    ranks, timing = plan.ranks, plan.timing
    lines = [
        ("Workload", plan.workload),
        ("Bank", _bank(plan.bank)),
        ("Targets", ", ".join(f"{t.name} ({t.filesystem})" for t in targets if t.asked)),
        ("Scratch", ", ".join(t.name for t in targets if not t.asked)),
        ("Strategies", ", ".join(names)),
        ("Ranks", f"{ranks.total}, {ranks.local} on this host" if ranks.total > 1 else ""),
        ("Rounds", _rounds(timing, plan.searches.seed) if timing else ""),
        ("Faults", _faults(plan)),
        ("Needs", _needs(plan)),
        *(("Note", f"{note.message} {note.remedy}") for note in plan.notes),
    ]
    return [(title, text) for title, text in lines if text]


def _bank(bank: BankSpec) -> str:
    scale = f", {100 * bank.scale:.3g}% of the real size" if bank.scale and bank.scale != 1 else ""
    return (
        f"{format_size(bank.size_bytes)}{scale}: {bank.facts().kind}, {len(bank.tensors)} tensors"
    )


def _rounds(timing: TimingSettings, seed: int) -> str:
    more = (
        f", and up to {MOST_ROUNDS} for those that might be recommended" if timing.adaptive else ""
    )
    return f"{timing.rounds}{more}, interleaved with seed {seed}"


def _faults(plan: Plan) -> str:
    faults, budget = plan.searches.faults, plan.searches.budget
    if not faults:
        return "none: the control run alone"
    text = f"{', '.join(faults)} at {format_size(plan.strategy_candidates[0].bank.size_bytes)}"
    if budget.is_default:
        return f"{text}: the required states, and others for up to {budget.optional_s:g} s a search"
    units = {"states": budget.states, "s": budget.seconds}
    limits = [f"{limit:g} {unit}" for unit, limit in units.items() if limit < math.inf]
    return f"{text}, up to {' or '.join(limits)} a search" if limits else text


def _needs(plan: Plan) -> str:
    disk_bytes = max(needs.disk_bytes(plan, candidate) for candidate in plan.strategy_candidates)
    carried_bytes = most_carried_bytes(plan)
    more = f" (and {format_size(carried_bytes)} more if it is free)" if carried_bytes else ""
    return (
        f"{format_size(needs.memory_bytes(plan))} of memory, {format_size(disk_bytes)} of disk{more}, "
        f"and about {rough_time(forecast.plan_s(plan))} "
        f"{_speed(plan)}"
    )


def _speed(plan: Plan) -> str:
    if speeds := plan.raw_bytes_per_s.values():
        return f"if the storage keeps to the {min(speeds) / 1e9:.2g} GB/s of a trial write"
    return f"if the storage writes {forecast.ASSUMED_RAW_BYTES_PER_S / 1e9:g} GB/s"
