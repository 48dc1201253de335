"""A job that starts on finished checkpoints, of which one file has since been damaged.

The data cannot be expected back, so the loader is asked only not to hide the damage. It may return any
step that was saved, whole, or raise an error that names the damage.
"""

import copy
import mmap
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path

from durabench.banks.bank import Bank
from durabench.banks.fingerprint import raw_bytes
from durabench.records.verdicts import Verdict
from durabench.strategies.contract import Layout, State, Strategy
from durabench.subjects.judgement import Judgement, without_path
from durabench.subjects.named.damage_errors import names_damage
from durabench.subjects.named.variant import Variant
from durabench.subjects.strategy import StrategySubject
from durabench.system.processes.children import call_forked, describe

_ERROR_BYTES = 2048
#: So many bytes of a tensor are enough to find it in a file.
_SAMPLE_BYTES = 16


class RottenFiles(Variant):
    """A strategy that makes ordinary saves, and whose loader is then judged on damaged files."""

    def __init__(self, ordinary: StrategySubject) -> None:
        super().__init__(ordinary, saves=ordinary.strategy.keeps + 1)

    def judge_undamaged(self, directory: Path) -> Judgement:
        return self._restart(directory, self.steps, range(self.steps + 1), then_save=False)

    def judge(self, directory: Path, output: bytes) -> Judgement:
        # The loader's error stays in its process, so what it said comes through shared memory.
        with mmap.mmap(-1, _ERROR_BYTES) as said:
            watched = copy.copy(self)
            watched.strategy = replace(
                self.strategy, build=partial(_Watched, self.strategy.build, said)
            )
            found = watched._restart(directory, 0, range(self.steps + 1), then_save=False)
            error = said[:].rstrip(b"\0").decode(errors="replace")
        found = replace(found, acked_step=self.steps)
        if found.verdict is Verdict.LOST and error:
            detail = without_path(f"load reported the damage: {error}", directory)
            return Judgement(Verdict.INTACT, self.steps, detail=detail)
        if found.verdict is Verdict.LOST:
            return replace(found, detail=f"{found.detail}, which does not name the damage")
        if found.verdict is Verdict.INTACT and found.loaded_step != self.steps:
            return replace(found, detail=f"load fell back to step {found.loaded_step}, whole")
        return found

    def tensor_samples(self) -> dict[str, list[bytes]]:
        """Return a few bytes from the middle of each tensor, at each step that was saved."""

        def sample() -> dict[str, list[bytes]]:
            samples: dict[str, list[bytes]] = {}
            for bank in map(Bank, self._banks):
                for step in range(self.steps + 1):
                    bank.advance(step)
                    for name, tensor in bank.state.items():
                        data = raw_bytes(tensor)
                        start = max(len(data) - _SAMPLE_BYTES, 0) // 2
                        samples.setdefault(name, []).append(data[start:][:_SAMPLE_BYTES].tobytes())
            return samples

        return call_forked(sample, self.timeout_s)


class _Watched:
    """A strategy that writes down an error of its start or its load, if that names the damage."""

    def __init__(
        self,
        build: Callable[[Path, Layout], Strategy],
        said: mmap.mmap,
        directory: Path,
        layout: Layout,
    ) -> None:
        self._said = said
        with self._watching():
            self._strategy = build(directory, layout)
        self.save = self._strategy.save

    def load(self) -> State | None:
        with self._watching():
            return self._strategy.load()

    @contextmanager
    def _watching(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            # With several ranks, the first error is the cause of the others.
            if names_damage(error) and not self._said[0]:
                text = describe(error).encode(errors="replace")[:_ERROR_BYTES]
                self._said[: len(text)] = text
            raise
