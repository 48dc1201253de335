"""The memory and disk that a plan of strategies needs, and whether this machine has them."""

from durabench.engines.block.needs import disk_needed_bytes
from durabench.engines.live.engine import IO_ERROR_COPIES
from durabench.records.sizes import MIB, format_size
from durabench.records.verdicts import Fault
from durabench.runs.candidates import StrategyCandidate
from durabench.runs.plan import Plan
from durabench.runs.survey import jobs
from durabench.storage.facts import free_bytes
from durabench.subjects.strategy import room_bytes
from durabench.system.machine import available_memory_bytes

_PROCESS_BYTES = 256 * MIB


def _largest_bytes(plan: Plan) -> int:
    return plan.bank.size_bytes if plan.bank else 0


def disk_bytes(plan: Plan, candidate: StrategyCandidate) -> int:
    """Return the most that the candidate holds at once in its directory, on this host."""
    storage, faults, hosts = candidate.storage, plan.searches.faults, candidate.storage.hosts
    here_bytes = _largest_bytes(plan) * hosts.count(hosts[plan.ranks.rank]) // plan.ranks.total
    rooms = [room_bytes(candidate.strategy, here_bytes), jobs.disk_bytes(candidate.strategy)]
    if Fault.IO_ERROR in faults:
        rooms.append(IO_ERROR_COPIES * room_bytes(candidate.strategy, candidate.bank.size_bytes))
    needs = [storage.disk_bytes(max(rooms))]
    # A directory's power cuts can fall back to the model, but an image's cannot.
    images = [cut for cut in candidate.cut_on if cut.target.image and Fault.POWER_CUT in faults]
    needs += [disk_needed_bytes(i.image_filesystem(), candidate.bank.size_bytes) for i in images]
    return max(needs)


def memory_bytes(plan: Plan) -> int:
    copies = 1 + max(strategy.copies for strategy in plan.strategies)
    in_memory = [disk_bytes(plan, c) for c in plan.strategy_candidates if c.storage.target.volatile]
    rank_bytes = copies * _largest_bytes(plan) // plan.ranks.total + _PROCESS_BYTES
    surveyed = (jobs.memory_bytes(strategy) for strategy in plan.strategies)
    held_bytes = max(
        plan.ranks.local * rank_bytes, max(surveyed) + plan.ranks.local * _PROCESS_BYTES
    )
    serving_bytes = max(storage.memory_bytes() for storage in plan.storages)
    return held_bytes + max(in_memory, default=0) + serving_bytes


def memory_shortage(size_bytes: int, needed_bytes: int, why: str = "") -> str | None:
    """Say that a bank needs more memory than is free, if it does."""
    if needed_bytes <= (free := available_memory_bytes()):
        return None
    return (
        f"The {format_size(size_bytes)} bank needs {format_size(needed_bytes)} of memory{why}, "
        f"and {format_size(free)} is free."
    )


def shortage(plan: Plan) -> str | None:
    """Say what the plan needs and this machine lacks, if anything."""
    hungriest = max(plan.strategies, key=lambda strategy: strategy.copies)
    reasons = [hungriest.name] if hungriest.copies else []
    reasons += [f"its files in {s.target.name}" for s in plan.storages if s.target.volatile][:1]
    why = f" with {' and '.join(reasons)}" if reasons else ""
    if lack := memory_shortage(_largest_bytes(plan), memory_bytes(plan), why):
        return lack
    for candidate in sorted(plan.strategy_candidates, key=lambda c: -disk_bytes(plan, c)):
        needed, free = disk_bytes(plan, candidate), free_bytes(candidate.storage.directory)
        if needed > free:
            return (
                f"The {format_size(_largest_bytes(plan))} bank needs {format_size(needed)} of space "
                f"for {candidate.storage.target.name}, and {format_size(free)} is free."
            )
    return None
