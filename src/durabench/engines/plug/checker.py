"""Judges the directory that a real power cut left, and leaves it as it is."""

import shutil
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from durabench.banks.bank import Bank
from durabench.banks.fingerprint import Fingerprint, Loaded
from durabench.banks.spec import BankSpec
from durabench.records.errors import UntestableError
from durabench.records.sizes import format_size
from durabench.records.verdicts import Verdict
from durabench.storage.facts import free_bytes
from durabench.strategies.contract import StrategySpec
from durabench.subjects.judge import Judge, Shard, judgement_of, without_path
from durabench.subjects.subject import Judgement
from durabench.system.linux.cache import disk_usage_bytes
from durabench.system.processes.children import ChildError, call_forked, time_limit_s
from durabench.system.scratch.folders import scratch_folder

#: The log's last lines may have died on their way, so the disk can be this many steps ahead of it.
_UNLOGGED_STEPS = 1000
_STEPS_TRIED_PER_S = 1000


def check_directory(
    strategy: StrategySpec, bank: BankSpec, directory: Path, acked_step: int, begun_step: int
) -> Judgement:
    if not directory.is_dir():
        detail = f"{directory.name} is gone, unless plug write was given another directory"
        return Judgement(Verdict.LOST, acked_step, None, detail)
    steps = range(begun_step + _UNLOGGED_STEPS + 1)
    timeout_s = time_limit_s(bank.size_bytes) + len(steps) / _STEPS_TRIED_PER_S
    fingerprint = call_forked(lambda: Fingerprint(Bank(bank)), timeout_s)

    def load() -> Loaded | None:
        state = strategy.build(directory, bank.layout).load()
        return None if state is None else fingerprint.identify(state, steps)

    try:
        judgement = judgement_of(acked_step, call_forked(load, timeout_s))
    except ChildError as error:
        return Judgement(Verdict.LOST, acked_step, None, without_path(f"load {error}", directory))
    if judgement.verdict is not Verdict.INTACT:
        return judgement
    # The next save goes to a copy, so the evidence stays and a second check agrees with the first.
    with scratch_folder(directory.parent) as scratch:
        copy = _copied(directory, scratch, 2 * bank.size_bytes)
        judgement = Judge(strategy, [Shard(bank, fingerprint, copy)], timeout_s)(acked_step, steps)
        return replace(judgement, detail=without_path(judgement.detail, copy))


def _copied(directory: Path, scratch: Path, spare_bytes: int) -> Path:
    needed_bytes = disk_usage_bytes(directory) + spare_bytes
    if needed_bytes > free_bytes(scratch):
        raise UntestableError(
            "The checkpoint loads, but there is no room to try the next save on a copy.",
            f"Free {format_size(needed_bytes)} there, and check again.",
        )
    # A leftover that cannot be read is left out. If the loader needed it, the judge will say so.
    with suppress(shutil.Error):
        shutil.copytree(directory, scratch / directory.name, symlinks=True)
    return scratch / directory.name
