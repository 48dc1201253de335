"""Runs a library's own training loop one step at a time, for libraries that save inside that loop."""

import threading
from collections.abc import Callable
from queue import SimpleQueue


class SteppedLoop:
    """Runs the loop on a thread that takes turns with the caller, so only one of them works at once.

    A real job has one unbroken loop. Starting a new loop for each step would resume each time, and
    delete old checkpoints differently. No wait here has a timeout, because the harness kills a
    process that takes too long.
    """

    def __init__(self) -> None:
        self._go = threading.Semaphore(0)
        self._stops: SimpleQueue[BaseException | None] = SimpleQueue()
        self._failure: BaseException | None = None

    @property
    def has_failed(self) -> bool:
        return self._failure is not None

    def start(self, train: Callable[[], object]) -> None:
        """Start the loop, and return once it has done any resuming and is about to take its first step."""
        threading.Thread(target=self._run, args=(train,), name="training", daemon=True).start()
        self._wait()

    def step(self) -> None:
        """Let the loop take one step. Return when it reaches the next, and so has finished saving."""
        self._go.release()
        self._wait()

    def pause(self) -> None:
        """Wait for the next ``step``. The loop must call this before each of its steps."""
        self._stops.put(None)
        self._go.acquire()

    def _run(self, train: Callable[[], object]) -> None:
        try:
            train()
        except BaseException as error:
            self._stops.put(error)
        else:
            self._stops.put(RuntimeError("the training loop ended early"))

    def _wait(self) -> None:
        self._failure = self._failure or self._stops.get()
        if self._failure:
            raise self._failure
