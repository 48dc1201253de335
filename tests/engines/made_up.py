"""An engine whose crash states a test spells out, to try the search loop by itself."""

import os
from contextlib import contextmanager, nullcontext
from functools import partial

from durabench.engines.engine import PlannedState, Recording
from durabench.records.verdicts import EngineName, Fault, Verdict
from durabench.subjects.judge import CrashState
from durabench.subjects.judgement import Judgement
from tests.support.searches import SmallSubject, directory, found_by, planned


class Judged(SmallSubject):
    """A subject that gives each state the verdict which a function returns for its number."""

    def __init__(self, verdict_on, log):
        self._verdict_on, self._log = verdict_on, log

    def promised(self, output):
        return None

    def judge(self, directory, output):
        with self._log.open("a") as log:
            log.write(f"{os.getpid()} {int(output)}\n")
        return Judgement(self._verdict_on(int(output)) or Verdict.INTACT, detail="as made up")


class MadeUp:
    """Its states are numbers. ``smaller`` and ``digest`` are functions of a state's number."""

    name = EngineName.MODEL

    def __init__(self, folder, states=24, required=None, smaller=None, digest=None):
        self.lane = lambda number: nullcontext()
        self._folder, self._states = folder, states
        self._required = states if required is None else required
        self._smaller, self._digest = smaller or (lambda n: ()), digest or (lambda n: None)

    def record(self, subject, fault, storage, seed, examine):
        states = map(self._planned, range(self._states))
        yield from examine(iter([Recording(states, self._states, self._required, lane=self.lane)]))

    def plan(self, verdict_on, budget=None):
        subject = Judged(verdict_on, self._folder / "log")
        return planned(self, subject, Fault.KILL, directory(self._folder), budget)

    def search(self, verdict_on=lambda n: None, budget=None):
        return found_by(self.plan(verdict_on, budget), recordings=self._folder / "kept")

    def checks(self):
        """The process and the state's number, for each time that the subject checked a state."""
        lines = (self._folder / "log").read_text().splitlines()
        return [tuple(map(int, line.split())) for line in lines]

    def _planned(self, n):
        def smaller():
            return map(self._planned, self._smaller(n))

        return PlannedState(partial(self._opened, n), n < self._required, smaller)

    @contextmanager
    def _opened(self, n):
        def keep(folder, name):
            (folder / str(n)).touch()
            return {"state": n}

        yield CrashState(self._folder, b"%d" % n, str(n), n, digest=self._digest(n), keep=keep)


def summary(found):
    """Each record's kind, with its state and verdict if it has them."""
    return [(f.kind, getattr(f, "position", None), getattr(f, "verdict", None)) for f in found]
