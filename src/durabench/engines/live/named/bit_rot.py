"""Damage to one file of a finished directory: a flipped bit, a zeroed block or a cut tail.

The file keeps its times, as it would on a failing drive. Damage to two files at once, to the names in a
directory or to a symbolic link is left out.
"""

import stat
from dataclasses import replace
from functools import partial
from pathlib import Path

from durabench.engines.engine import Recording
from durabench.engines.live.attempt import Attempt, attempt
from durabench.engines.live.named.damage import Damage, damages_to
from durabench.engines.live.named.planning import only_state, planned
from durabench.engines.live.states import state_of
from durabench.records.errors import UntestableError
from durabench.records.verdicts import Verdict
from durabench.subjects.directory_copy import DirectoryCopy
from durabench.subjects.judge import CrashState
from durabench.subjects.named.bit_rot import RottenFiles
from durabench.system.scratch.folders import remove_tree

_BOUND = (
    "in every file, a flipped bit, a zeroed block and a cut tail, at its head, its tensors, its "
    "metadata and its tail"
)


def every_damage(subject: RottenFiles, scratch: Path) -> Recording:
    run = attempt(subject, scratch, Attempt.run_to_end)
    if run.writer.failure:
        return only_state(run, "before any file was damaged", _BOUND)
    whole = DirectoryCopy.of(run.directory)
    _check_undamaged(subject, whole, run.directory)

    def damaged(name: str, damage: Damage) -> CrashState:
        file = whole.files[name]
        run.point = damage.described(name)
        _lay_out(whole.with_contents({file.inode: damage.applied(file.data)}), run.directory)
        return state_of(run)

    samples = subject.tensor_samples()
    # Hard links are one file. The newest files come first, since a loader reads those.
    files = {f.inode: (name, f) for name, f in whole.files.items() if stat.S_ISREG(f.mode)}
    states = [
        planned(partial(damaged, name, damage), damage.required)
        for name, file in sorted(files.values(), key=lambda pair: -pair[1].time_ns)
        for damage in damages_to(file.data, samples)
    ]
    # A lane has a folder of its own. A path that a file holds, in whatever form, would lead out of it
    # and away from the damage, so these states are all made where the files were written.
    return replace(Recording.of(states, run.timeline.events), bound=_BOUND)


def _lay_out(files: DirectoryCopy, directory: Path) -> None:
    remove_tree(directory)
    directory.mkdir()
    files.restore(directory)


def _check_undamaged(subject: RottenFiles, whole: DirectoryCopy, directory: Path) -> None:
    """An error counts as a pass, so it must be certain that only the damage can cause one."""
    _lay_out(whole, directory)
    judgement = subject.judge_undamaged(directory)
    if judgement.verdict is not Verdict.INTACT:
        raise UntestableError(
            f"An undamaged copy of the files does not load: {judgement.detail}.",
            "Make the loader depend on nothing but the names and contents of the files.",
        )
