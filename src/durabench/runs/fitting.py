"""Refuses a plan that this machine has no room for, or shrinks its bank until it fits."""

from dataclasses import replace

from durabench.banks.shapes import bank_spec
from durabench.banks.spec import BankSpec
from durabench.records.errors import BadInputError
from durabench.records.schema import Note
from durabench.records.sizes import MIB, format_size, size_argument
from durabench.runs import needs
from durabench.runs.plan import Plan
from durabench.system.processes.teams import Team

#: The shape that stands for a real checkpoint, in finding a size that would fit.
_STAND_IN_SHAPE = "transformer"


def fitted(plan: Plan, team: Team, may_shrink: bool) -> Plan:
    def shortage(candidate: Plan) -> str | None:
        return next(filter(None, team.gather(needs.shortage(candidate))), None)

    if (lack := shortage(plan)) is None:
        return plan
    assert plan.bank
    for size_bytes in _smaller_sizes(plan.bank.size_bytes):
        smaller = _resized(plan, size_bytes)
        if shortage(smaller):
            continue
        # A real checkpoint has a size of its own, so it is never shrunk.
        if plan.bank.source:
            raise BadInputError(
                f"{lack} Try --size {size_argument(size_bytes)} in place of the checkpoint."
            )
        if not may_shrink:
            raise BadInputError(f"{lack} Try --size {size_argument(size_bytes)}.")
        note = Note(
            message=f"The bank was made smaller, to {format_size(size_bytes)}. {lack}",
            remedy="For the full size, free that much or leave out the strategy or target that needs it.",
        )
        return replace(smaller, notes=(*smaller.notes, note))
    raise BadInputError(f"{lack} Free some, or choose a smaller bank or another directory.")


def _smaller_sizes(size_bytes: int) -> list[int]:
    """Return the powers of two below a size, the largest first, down to 1 MiB."""
    powers = (1 << exponent for exponent in reversed(range(size_bytes.bit_length())))
    return [power for power in powers if MIB <= power < size_bytes]


def _resized(plan: Plan, size_bytes: int) -> Plan:
    def capped(bank: BankSpec) -> BankSpec:
        if bank.size_bytes <= size_bytes:
            return bank
        shape = _STAND_IN_SHAPE if bank.source else bank.shape
        return replace(bank_spec(shape, size_bytes, bank.seed), device=bank.device)

    assert plan.bank
    bank = capped(plan.bank)
    return replace(
        plan,
        bank=bank,
        timing=plan.timing and replace(plan.timing, bank=bank),
        candidates=tuple(replace(c, bank=capped(c.bank)) for c in plan.strategy_candidates),
    )
