"""Decides whether a saver can lose data, by running it on a model disk and trying every crash state.

A job resumes and saves, one step of them twice. It may be killed or lose power before any change to the
disk. Any one change may also fail, after which the job goes on and may still lose power. The same is then
done to a job that restarts after a kill or a power cut. A saver is harmful if a restart ever gets less than
the last acknowledged step, or cannot save again.
"""

import builtins
from enum import StrEnum

from scripts.mutation.model_disk import ROOT, ModelDisk, Tree

#: The steps that a job saves, counted from the one that it resumed from.
_STEPS, _STEPS_AFTER_A_CRASH = (1, 2, 2, 3), (1,)
_NOTHING = -1
#: A directory, and the last step that was acknowledged before it was left so.
_State = tuple[Tree, int]


class Harm(StrEnum):
    """The simplest fault that makes a saver fail. Each value is that fault's name in durabench."""

    UNDISTURBED = "none"
    KILL = "kill"
    POWER_CUT = "power-cut"
    IO_ERROR = "io-error"


class _SaverFailedError(Exception):
    """The saver lost an acknowledged step, or could not go on."""


def harm_of(source: str) -> Harm | None:
    """Return how the class ``Saver`` in this source can fail, or ``None`` if it cannot."""
    jobs = _Jobs(source)
    for harm in Harm:
        try:
            jobs.check(harm)
        except _SaverFailedError:
            return harm
    return None


class _Jobs:
    """Runs jobs that use one saver."""

    def __init__(self, source: str) -> None:
        self._code = compile(source, "saver", "exec")
        self._restarted: set[_State] = set()

    def check(self, harm: Harm) -> None:
        # A job starts from nothing, or from a step 0 that has since reached the disk.
        starts = [((), _NOTHING), (self._saved((), 0), 0)]
        crashed = {state for start in starts for state in self._crash_states(start, _STEPS, harm)}
        if harm is Harm.IO_ERROR:
            crashed = {s for start in starts for s in self._crash_states(start, _STEPS, Harm.KILL)}
        for start in crashed:
            self._crash_states(start, _STEPS_AFTER_A_CRASH, harm)

    def _saver(self, disk: ModelDisk) -> object:
        names = {
            "__builtins__": vars(builtins) | {"__import__": lambda *_: disk},
            "__name__": "saver",
        }
        exec(self._code, names)
        return names["Saver"](ROOT)

    def _loaded(self, tree: Tree) -> int:
        try:
            step = self._saver(ModelDisk(tree)).load()
        except (OSError, ValueError) as error:
            raise _SaverFailedError from error
        return _NOTHING if step is None else step

    def _saved(self, tree: Tree, step: int) -> Tree:
        disk = ModelDisk(tree)
        try:
            self._saver(disk).save(step, step)
        except OSError as error:
            raise _SaverFailedError from error
        return disk.after_a_kill()

    def _check_restarts(self, states: set[_State]) -> None:
        for tree, acked_step in states - self._restarted:
            step = self._loaded(tree)
            if step < acked_step or self._loaded(self._saved(tree, step + 1)) != step + 1:
                raise _SaverFailedError
        self._restarted |= states

    def _crash_states(self, start: _State, steps: tuple[int, ...], harm: Harm) -> set[_State]:
        """Return the states that a job may leave, having restarted from each of them."""
        states, changes = self._run(start, steps, harm)
        for failing in range(1, changes + 1) if harm is Harm.IO_ERROR else ():
            states |= self._run(start, steps, harm, failing)[0]
        return states

    def _run(
        self, start: _State, steps: tuple[int, ...], harm: Harm, failing: int = 0
    ) -> tuple[set[_State], int]:
        """Run one job whose change number ``failing`` fails. Return its states, and its count of changes."""
        (tree, acked_step), states, changes = start, set(), 0

        def note_states() -> None:
            may_lose_power = harm is Harm.POWER_CUT or 0 < failing <= changes
            trees = {disk.after_a_kill(), *(disk.after_a_power_cut() if may_lose_power else ())}
            self._check_restarts(now := {(left, acked_step) for left in trees})
            states.update(now)

        def before_change() -> bool:
            nonlocal changes
            changes += 1
            if harm is not Harm.UNDISTURBED:
                note_states()
            return changes == failing

        disk, resumed_step = ModelDisk(tree, before_change), self._loaded(tree)
        saver = self._saver(disk)
        for step in (resumed_step + later for later in steps):
            changes_before = changes
            try:
                saver.save(step, step)
                acked_step = step
            except OSError as error:
                if not changes_before < failing <= changes:
                    raise _SaverFailedError from error
            note_states()
        return states, changes
