"""A job that starts a save without waiting for the one before, which is still in the background.

After a few ordinary saves, the job starts the *older* save. It then waits for a cue from the engine,
starts the *newer* saves, and only then waits for them all. Besides the usual lines it prints
``thread ID`` for its own thread, ``background N`` when a save returns a future, ``failed N`` when a
save raises, ``copying N`` when it pauses in a snapshot, and ``done N`` at its end.
"""

import copy
import os
import signal
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from torch.overrides import TorchFunctionMode

from durabench.banks.bank import Bank
from durabench.records.verdicts import Verdict
from durabench.strategies.contract import Strategy, wait_for_acknowledgement
from durabench.subjects.judgement import Judgement
from durabench.subjects.named.variant import Say, Variant, is_shortage, steps_after
from durabench.subjects.strategy import StrategySubject
from durabench.system.processes.groups import barrier

#: Two newer saves also catch a saver that has two buffers and never waits for one.
MOST_NEWER_SAVES = 2


class OverlappingSaves(Variant):
    """A strategy whose saves overlap. Until ``cued_by`` says how, it waits for each of them."""

    def __init__(self, ordinary: StrategySubject) -> None:
        #: By this step, a save deletes an old checkpoint.
        self.older_step = max(ordinary.strategy.keeps, 2)
        super().__init__(ordinary, saves=self.older_step + MOST_NEWER_SAVES)
        self._cue: int | None = None
        self._newer_saves = 0
        self._pauses_in_copy = False

    def cued_by(self, cue: int, newer_saves: int, pauses_in_copy: bool) -> "OverlappingSaves":
        """Return a job that starts its newer saves once it has read a byte from ``cue``.

        If it ``pauses_in_copy``, its last save waits for another byte with its snapshot half taken.
        """
        cued = copy.copy(self)
        cued._cue, cued._newer_saves, cued._pauses_in_copy = cue, newer_saves, pauses_in_copy
        return cued

    def run(self, directory: Path, output: int) -> None:
        if self._cue is None:
            self._run_job(partial(self._save_in_turn, directory), output)
        else:
            self._overlap(directory, self._cue, partial(os.write, output))

    def promised(self, output: bytes) -> object:
        return output

    def judge(self, directory: Path, output: bytes) -> Judgement:
        # The older save may be acknowledged last, and that takes nothing from the newer one.
        acked_step = max(steps_after(b"ack", output), default=0)
        steps = range(self.progress(output).begun_step + 1)
        judgement = self._restart(directory, acked_step, steps)
        if judgement.verdict is not Verdict.INTACT:
            return judgement
        if steps_after(b"done", output) and acked_step < self.older_step:
            detail = f"step {self.older_step} failed in the overlap, and no later one was saved"
            return replace(judgement, verdict=Verdict.STUCK, detail=detail)
        if not steps_after(b"background", output):
            return replace(judgement, detail="save blocks until it is done, so none can overlap")
        if failed := steps_after(b"failed", output):
            return replace(judgement, detail=f"step {failed[0]} raised, and nothing was lost")
        return judgement

    def _save_in_turn(self, directory: Path, rank: int, say: Say) -> None:
        say(b"thread %d\n" % threading.get_native_id())
        strategy, bank = self._start(rank, directory)
        for step in range(1, self.steps + 1):
            _save_and_wait(strategy, bank, step, say)

    def _overlap(self, directory: Path, cue: int, say: Say) -> None:
        say(b"thread %d\n" % threading.get_native_id())
        strategy, bank = self._start(0, directory)
        for step in range(1, self.older_step):
            _save_and_wait(strategy, bank, step, say)
        saves = [_UnawaitedSave(strategy, bank, self.older_step, say)]
        with bank.poisoned():
            os.read(cue, 1)
        last_step = self.older_step + self._newer_saves

        def pause() -> None:
            say(b"copying %d\n" % last_step)
            os.read(cue, 1)

        for step in range(self.older_step + 1, last_step + 1):
            pauses = self._pauses_in_copy and step == last_step
            with _AfterFirstCopy(pause) if pauses else nullcontext():
                saves.append(_UnawaitedSave(strategy, bank, step, say))
        with bank.poisoned():
            for save in saves:
                save.wait()
            say(b"done %d\n" % bank.step)
            # A saver may still be deleting old files. The engine ends the job once it is at rest.
            while True:
                signal.pause()


def _save_and_wait(strategy: Strategy, bank: Bank, step: int, say: Say) -> None:
    bank.advance(step)
    say(b"begin %d\n" % step)
    if (returned := strategy.save(bank.state, step)) is not None:
        say(b"background %d\n" % step)
        wait_for_acknowledgement(returned)
    barrier()
    say(b"ack %d\n" % step)


class _AfterFirstCopy(TorchFunctionMode):
    """Calls a function once this thread has first copied one tensor into another."""

    def __init__(self, then: Callable[[], None]) -> None:
        self._pending = [then]

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if self._pending and getattr(func, "__name__", "") in ("copy_", "__setitem__"):
            self._pending.pop()()
        return result


class _UnawaitedSave:
    """Starts a save, and prints how it ended as soon as that is known."""

    def __init__(self, strategy: Strategy, bank: Bank, step: int, say: Say) -> None:
        self._step, self._say = step, say
        self._untold = threading.Lock()
        self._returned: object = None
        bank.advance(step)
        say(b"begin %d\n" % step)
        try:
            self._returned = strategy.save(bank.state, step)
        except Exception as error:
            self._failed(error)
            return
        if self._returned is None:
            self._tell(b"ack")
            return
        say(b"background %d\n" % step)
        # Any other handle is asked only by the job's own thread, as it may not be safe in another.
        if isinstance(self._returned, Future):
            self._returned.add_done_callback(self._when_done)

    def wait(self) -> None:
        try:
            wait_for_acknowledgement(self._returned)
        except Exception as error:
            self._failed(error)
        else:
            self._tell(b"ack")

    def _when_done(self, future: Future[object]) -> None:
        if not future.cancelled() and future.exception() is None:
            self._tell(b"ack")

    def _failed(self, error: Exception) -> None:
        if is_shortage(error):
            raise error
        self._tell(b"failed")

    def _tell(self, word: bytes) -> None:
        if self._untold.acquire(blocking=False):
            self._say(b"%s %d\n" % (word, self._step))
