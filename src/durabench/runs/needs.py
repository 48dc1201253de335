"""The memory, disk and time that a plan needs, and whether this machine has them."""

from durabench.engines.block.engine import disk_needed_bytes
from durabench.records.sizes import MIB, TIB, format_size
from durabench.records.verdicts import Fault
from durabench.runs.places import Place
from durabench.runs.plan import Plan
from durabench.storage.facts import free_bytes
from durabench.storage.images import image_bytes
from durabench.strategies.contract import StrategySpec
from durabench.system.machine import available_memory_bytes

#: What the estimate of time supposes for a save or a load.
ASSUMED_BYTES_PER_S = 0.7e9
_PROCESS_BYTES = 256 * MIB
_SEARCH_S = 8.0


def room_bytes(strategy: StrategySpec, size_bytes: int) -> int:
    """Disk for what it keeps and the one being written, with a margin for headers."""
    checkpoints = strategy.keeps + (not strategy.in_place)
    return int(checkpoints * (size_bytes * 1.01 + MIB))


def disk_bytes(plan: Plan, place: Place) -> int:
    strategies = plan.strategies
    here_bytes = plan.bank.size_bytes * place.hosts.count(place.hosts[plan.rank]) // plan.ranks
    needs = [room_bytes(strategy, here_bytes) for strategy in strategies]
    if Fault.IO_ERROR in plan.faults:
        # Beside the directory: each file as last flushed, and the start of the save.
        needs += [3 * room_bytes(strategy, plan.crash_bank.size_bytes) for strategy in strategies]
    if place.filesystem and place in plan.places:
        needs = [image_bytes(place.filesystem, max(needs))]
    if place.filesystem and Fault.POWER_CUT in plan.faults:
        needs.append(disk_needed_bytes(place.filesystem, plan.crash_bank.size_bytes))
    return max(needs)


def memory_bytes(plan: Plan) -> int:
    copies = 1 + max(strategy.copies for strategy in plan.strategies)
    in_memory = [disk_bytes(plan, place) for place in plan.all_places if place.target.volatile]
    rank_bytes = copies * plan.bank.size_bytes // plan.ranks + _PROCESS_BYTES
    return plan.local_ranks * rank_bytes + max(in_memory, default=0)


def seconds(plan: Plan) -> float:
    pass_s = plan.bank.size_bytes / ASSUMED_BYTES_PER_S
    # A round makes the bank, saves until it rotates, and restores. A kill is much the same.
    passes = sum(strategy.keeps + 2 for strategy in plan.strategies)
    kills = plan.kills if Fault.KILL in plan.faults else 0
    full_size_s = ((plan.rounds + kills) * passes + 2 * plan.rounds) * pass_s
    searches = len(plan.places) * sum(2 if f is Fault.KILL else 1 for f in plan.faults)
    searches += (len(plan.cut_places) - len(plan.places)) * (Fault.POWER_CUT in plan.faults)
    # A state is loaded, saved over and loaded again. Even with no time left, six are tried.
    state_s = 5 * plan.crash_bank.size_bytes / ASSUMED_BYTES_PER_S
    search_s = _SEARCH_S + (plan.budget.states or 20) * state_s
    search_s = max(min(plan.budget.seconds or search_s, search_s), 6 * state_s) + 0.5
    sustained_s = len(plan.sustained) * plan.sustain_s
    return (
        len(plan.places) * (full_size_s + sustained_s) + len(plan.strategies) * searches * search_s
    )


def shortage(plan: Plan) -> str | None:
    """What the plan lacks, as a sentence."""
    bank = f"The {format_size(plan.bank.size_bytes)} bank"
    needed, free = memory_bytes(plan), available_memory_bytes()
    if needed > free:
        hungriest = max(plan.strategies, key=lambda strategy: strategy.copies)
        reasons = [hungriest.name] if hungriest.copies else []
        reasons += [f"its files in {p.target.name}" for p in plan.places if p.target.volatile][:1]
        why = f" with {' and '.join(reasons)}" if reasons else ""
        return (
            f"{bank} needs {format_size(needed)} of memory{why}, and {format_size(free)} is free."
        )
    for place in plan.all_places:
        needed, free = disk_bytes(plan, place), free_bytes(place.directory)
        if needed > free:
            return (
                f"{bank} needs {format_size(needed)} of space for {place.target.name}, "
                f"and {format_size(free)} is free."
            )
    return None


def smaller_sizes(size_bytes: int) -> list[int]:
    """The powers of two below it, largest first, down to 1 MiB."""
    return [size for size in (TIB >> n for n in range(21)) if size < size_bytes]
