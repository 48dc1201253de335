"""Our own writer as a strategy: one file, replaced durably, and loaded with its CRCs checked."""

from concurrent.futures import Future
from pathlib import Path

from durabench.checkpoint.background import BackgroundSaver
from durabench.checkpoint.reader import load
from durabench.checkpoint.writer import Receipt, save_with_receipt
from durabench.strategies.contract import RankSupport, State, StrategySpec


class _OneFile:
    def __init__(self, directory: Path) -> None:
        self._path = directory / "checkpoint.pt"
        self.phases_s: dict[str, float] = {}
        self.io_mode: str | None = None

    def load(self) -> State | None:
        try:
            state: State = load(self._path)
        except FileNotFoundError:
            return None
        return state

    def _note(self, receipt: Receipt) -> None:
        self.phases_s, self.io_mode = receipt.phases_s, receipt.io_mode


class Durable(_OneFile):
    def save(self, state: State, step: int) -> None:
        self._note(save_with_receipt(state, self._path))


class DurableInBackground(_OneFile):
    def __init__(self, directory: Path) -> None:
        super().__init__(directory)
        self._saver = BackgroundSaver()

    def save(self, state: State, step: int) -> Future[None]:
        # A future of its own, so that the phases are noted before anyone hears of the end.
        acknowledged: Future[None] = Future()

        def finish(saved: Future[Receipt]) -> None:
            try:
                self._note(saved.result())
            except BaseException as error:
                acknowledged.set_exception(error)
            else:
                acknowledged.set_result(None)

        self._saver.save(state, self._path).add_done_callback(finish)
        return acknowledged


def spec(background: bool) -> StrategySpec:
    kind = DurableInBackground if background else Durable
    return StrategySpec(
        name="durable+async" if background else "durable",
        format="torch",
        build=lambda directory, layout: kind(directory),
        copies=int(background),
        needs=frozenset({"rename", "fsync", "dirsync"}),
        libraries=("torch", "zlib-ng"),
        rank_support=RankSupport.SHARDED,
        blocking=spec(background=False) if background else None,
        proven=True,
        loader_verifies=True,
    )
