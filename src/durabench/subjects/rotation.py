"""Measures how many checkpoints a strategy keeps, by watching its directory grow."""

from pathlib import Path

from durabench.banks.bank import Bank
from durabench.banks.spec import BankSpec
from durabench.strategies.contract import StrategySpec
from durabench.subjects.strategy import save_step
from durabench.system.linux.cache import disk_usage_bytes
from durabench.system.processes.children import Channel, ChildError
from durabench.system.processes.groups import barrier, forked_group


def checkpoints_kept(
    strategy: StrategySpec,
    bank: BankSpec,
    directory: Path,
    saves: int,
    ranks: int,
    timeout_s: float,
) -> int | None:
    """Return the most checkpoints that the directory held after any of so many saves.

    It returns ``None`` if the strategy fails, or if it is still growing and so may never delete.
    """

    def measure(channel: Channel, rank: int) -> None:
        shard = bank.shard(rank, ranks)
        saver, tensors = strategy.build(directory, shard.layout), Bank(shard)
        for step in range(saves):
            save_step(saver, tensors, step)
            channel.send(disk_usage_bytes(directory))
            barrier()

    try:
        with forked_group(ranks, measure, timeout_s) as group:
            held_bytes = [group.receive(timeout_s)[0] for _ in range(saves)]
    except ChildError:
        return None
    held = [round(size_bytes / max(held_bytes[0], 1)) for size_bytes in held_bytes]
    if held[-1] > max(held[:-1]):
        return None
    return min(max(*held, 1), saves)
