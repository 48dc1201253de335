"""From the strategy names that the user typed, to strategies that are known to fit the bank."""

from collections.abc import Sequence

from durabench.banks.spec import BankSpec
from durabench.records.errors import BadInputError
from durabench.runs.survey.jobs import CONTROL_STEPS, control_bank
from durabench.storage.storage import Storage
from durabench.strategies.contract import StrategySpec
from durabench.strategies.libraries import save_file
from durabench.strategies.registry import resolve
from durabench.strategies.sharded import over_ranks
from durabench.strategies.user import check_class
from durabench.subjects.rotation import checkpoints_kept
from durabench.system.processes.children import ChildError, call_forked, time_limit_s

_IMPORT_LIMIT_S = 120.0


def resolve_all(
    names: Sequence[str], formats: Sequence[str], bank: BankSpec, ranks: int = 1
) -> list[StrategySpec]:
    resolved = (resolve(name, format_name) for name in names for format_name in formats)
    specs = list({(spec.name, spec.format): spec for spec in resolved}.values())
    for spec in specs:
        spec.check(bank.layout)
        if spec.format == "safetensors":
            # The recipes write this format themselves, but the installed library must read it back.
            save_file.check(bank.layout)
        if spec.users_own:
            _check_import(spec.name)
    return [over_ranks(spec) for spec in specs] if ranks > 1 else specs


def _check_import(name: str) -> None:
    try:
        call_forked(lambda: check_class(name), _IMPORT_LIMIT_S)
    except ChildError as error:
        raise BadInputError(f"Importing {name} {error}. Check that it imports by itself.") from None


def measured_keeps(
    strategy: StrategySpec, bank: BankSpec, storage: Storage, timeout_s: float | None
) -> int:
    """Return how many checkpoints a strategy keeps. A user's class does not say, so it is tried.

    The plan needs this number: a timed save must include the deletion, and the disk must hold them all.
    """
    if not strategy.users_own:
        return strategy.keeps
    small = control_bank(bank)
    limit_s = timeout_s or time_limit_s(small.size_bytes)
    with storage.fresh(CONTROL_STEPS * small.size_bytes) as scratch:
        kept = checkpoints_kept(
            strategy, small, scratch, CONTROL_STEPS, len(storage.hosts), limit_s
        )
    return max(strategy.keeps, kept or 0)
