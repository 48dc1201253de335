"""Small banks that are made before a fork, so that each restarted job need not make its own.

A child that only reads an inherited bank touches no new memory, which is most of what a bank costs.
Whatever it does write stays in the child.
"""

from collections.abc import Iterable
from functools import lru_cache

from durabench.banks.bank import Bank
from durabench.banks.spec import BankSpec
from durabench.records.sizes import MIB

#: The banks of all ranks are made ready only if together they are at most this large.
_LARGEST_BYTES = 5 * MIB
_MOST_STEPS = 10


def ready_banks(specs: tuple[BankSpec, ...], steps: Iterable[int]) -> dict[int, list[Bank]]:
    """Return each rank's bank at each step, or nothing if they are large. Use them only in a child."""
    # A real checkpoint is read by torch, which may start threads in this process.
    if sum(spec.size_bytes for spec in specs) > _LARGEST_BYTES or any(s.source for s in specs):
        return {}
    return {step: _banks_at(specs, step) for step in steps}


def bank_at(spec: BankSpec, step: int) -> Bank:
    bank = Bank(spec)
    bank.advance(step)
    return bank


@lru_cache(maxsize=_MOST_STEPS)
def _banks_at(specs: tuple[BankSpec, ...], step: int) -> list[Bank]:
    return [bank_at(spec, step) for spec in specs]
