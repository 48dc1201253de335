"""The very first save, into an empty directory, as the subject of an engine.

Other trials start from an existing checkpoint, so they would miss a bug in what a strategy does only
once, such as making a folder and never flushing its name, or writing its settings in place.
"""

from concurrent.futures import Future
from dataclasses import replace
from pathlib import Path
from typing import Any

from durabench.banks.spec import BankSpec
from durabench.strategies.contract import State, Strategy, StrategySpec
from durabench.subjects.judgement import Judgement
from durabench.subjects.resume import NOTHING_ACKED
from durabench.subjects.starting_job import StartingJob
from durabench.system.processes.groups import call_group

_STEP = 1


class FirstSave(StartingJob):
    """A strategy that starts with no checkpoint to resume from, and saves one step."""

    def __init__(
        self,
        strategy: StrategySpec,
        bank: BankSpec,
        timeout_s: float | None = None,
        hosts: tuple[int, ...] = (0,),
    ) -> None:
        super().__init__(strategy, bank, _STEP, timeout_s, hosts)

    def learn_empty_load(self, directory: Path) -> None:
        """Load from the empty ``directory``, to learn how the strategy says that it has no checkpoint.

        Some loaders raise where they should return ``None``. A job that uses one must catch that type of
        exception and start afresh, so this one does too. Raises ``ChildError`` on any other failure.
        """

        def raised(rank: int) -> str:
            strategy = self._build(rank, directory)
            try:
                strategy.load()
            except Exception as error:
                return _type_name(error)
            return ""

        self.prepare(directory)
        if names := frozenset(call_group(len(self._banks), raised, self.timeout_s)) - {""}:
            build = self.strategy.build
            self.strategy = replace(
                self.strategy, build=lambda path, layout: _Catching(build(path, layout), names)
            )

    def prepare(self, directory: Path) -> None:
        for rank in range(len(self._banks)):
            self._directory_of(rank, directory).mkdir(exist_ok=True)

    def judge(self, directory: Path, output: bytes) -> Judgement:
        acked_step = self.progress(output).acked_step or NOTHING_ACKED
        judgement = self._restart(directory, acked_step, [_STEP])
        if acked_step == NOTHING_ACKED:
            judgement = replace(judgement, acked_step=None)
        if not judgement.verdict.unsafe:
            return judgement
        return replace(judgement, detail=f"in the first save of all: {judgement.detail}")


class _Catching:
    """A strategy whose load returns ``None`` in place of raising certain types of exception."""

    def __init__(self, strategy: Strategy, type_names: frozenset[str]) -> None:
        self._strategy, self._type_names = strategy, type_names

    def save(self, state: State, step: int) -> Future[Any] | None:
        return self._strategy.save(state, step)

    def load(self) -> State | None:
        try:
            return self._strategy.load()
        except Exception as error:
            if _type_name(error) in self._type_names:
                return None
            raise


def _type_name(error: Exception) -> str:
    """The type itself may belong to a module that only child processes import."""
    return f"{type(error).__module__}.{type(error).__qualname__}"
