"""What the user asked for, as typed, and how each flag is read."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from durabench.engines.budget import Budget
from durabench.engines.engine import Engine
from durabench.engines.table import ENGINES
from durabench.records.errors import BadInputError
from durabench.records.names import choose
from durabench.records.sizes import parse_duration
from durabench.records.verdicts import EngineName, Fault
from durabench.runs.workloads import parse_faults
from durabench.storage.mounts.table import parse_service
from durabench.storage.mounts.user_client import UserClient

#: How long a search goes on with optional states, unless a workload says otherwise.
DEFAULT_BUDGET_S = 3.0


@dataclass(frozen=True)
class Request:
    """The flags of ``run``, ``crash`` and ``audit``. What is left out comes from the workload."""

    directories: Sequence[str] = ()
    workload: str = "default"
    size: str | None = None
    from_checkpoint: Path | None = None
    device: str | None = None
    strategies: Sequence[str] = ()
    formats: Sequence[str] = ()
    filesystems: Sequence[str] = ()
    faults: Sequence[str] = ()
    engine: str | None = None
    rounds: int | None = None
    seed: int | None = None
    crash_size: str | None = None
    budget: str | None = None
    max_states: int | None = None
    sustain: str | None = None
    timeout: str | None = None
    label: str = ""
    ranks: int | None = None
    #: The run ends at the first crash state that is not intact.
    fail_fast: bool = False
    mount: str | None = None
    unmount: str | None = None
    other_client: str | None = None
    #: The client that ``mount`` started, for as long as it is mounted.
    client: UserClient | None = None

    @property
    def has_images(self) -> bool:
        return not all(map(parse_service, self.filesystems))

    def chosen_engine(self) -> Engine | None:
        if self.engine is None:
            return None
        name = EngineName(choose("engine", self.engine, ENGINES))
        if self.has_images and name is not EngineName.BLOCK:
            raise BadInputError(f"--fs needs the block engine. Drop --fs, or --engine {name}.")
        return ENGINES[name]

    def chosen_faults(self, default: Sequence[Fault]) -> tuple[Fault, ...]:
        """Return the faults besides the control run, which is always made."""
        faults = parse_faults(self.faults) if self.faults else default
        return tuple(fault for fault in dict.fromkeys(faults) if fault is not Fault.NONE)

    def chosen_budget(self, default_s: float = DEFAULT_BUDGET_S) -> Budget:
        """A time of zero sets no limit on time, and nor does a limit on states alone."""
        if self.budget is None and self.max_states is None and default_s:
            return replace(Budget.by_default(default_s), fail_fast=self.fail_fast)
        seconds = 0 if self.budget is None else parse_duration(self.budget)
        budget = Budget.given(self.max_states or math.inf, seconds or math.inf)
        return replace(budget, fail_fast=self.fail_fast)

    def chosen_timeout_s(self) -> float | None:
        if self.timeout is None:
            return None
        if timeout_s := parse_duration(self.timeout):
            return timeout_s
        raise BadInputError("Every wait has a bound, so --timeout cannot be 0. Try --timeout 10m.")
