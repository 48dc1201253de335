"""Saves step after step, and prints each acknowledgement before the next save begins."""

import itertools
import os
from pathlib import Path

from durabench.banks.bank import Bank
from durabench.banks.spec import BankSpec
from durabench.strategies.contract import StrategySpec
from durabench.subjects.strategy import save_step
from durabench.system.linux.cache import flush_tree
from durabench.system.processes.children import Channel, forked, time_limit_s

_DONE = "done"


def write_steps(
    strategy: StrategySpec, bank: BankSpec, directory: Path, output: int, steps: int | None
) -> None:
    """Until ``steps`` are saved, or nobody reads ``output``. Raises ``ChildError`` if a save fails."""
    listening = True

    def body(channel: Channel) -> None:
        tensors, saver = Bank(bank), strategy.build(directory, bank.layout)
        save_step(saver, tensors, 0)
        # As in every trial, the harness makes step 0 durable, whatever the strategy does.
        flush_tree(directory)
        say(b"ack 0\n")
        for step in itertools.islice(itertools.count(1), steps):
            channel.send(step)
            if not listening:
                break
            save_step(saver, tensors, step, say)
        channel.send(_DONE)

    def say(line: bytes) -> None:
        nonlocal listening
        try:
            os.write(output, line)
        except OSError:
            listening = False

    with forked(body) as child:
        while child.receive(3 * time_limit_s(bank.size_bytes)) != _DONE:
            pass
