"""The runs of a training script that are never crashed, and what they show.

The first is cold, as the user's own runs are, and gives the reference. The second is warm, and must
end alike. So a script counts as deterministic only across two interpreters, whose hashes of strings
differ. A last run is stopped between saves and started again, to see whether the script resumes at all.
"""

import os
import re
import time
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from durabench.records.errors import BadInputError, UntestableError
from durabench.records.schema import Note
from durabench.subjects.training.frameworks import import_frameworks
from durabench.subjects.training.launch import Ending
from durabench.subjects.training.probe import Findings
from durabench.subjects.training.script import TrainingScript
from durabench.system.linux.cache import disk_usage_bytes
from durabench.system.processes.children import ChildError
from durabench.system.scratch.folders import remove_tree

_REFUSED = re.compile(r"Permission denied|PermissionError|cannot be opened")
_NOT_FOUND = re.compile(r"No such file|FileNotFoundError")
_SAVE_INSIDE = "Have it save under a relative path, or pass it {dir} after --."
_SEED = (
    "Seed torch, numpy and random, keep time and the order of sets out of the training, and on a GPU "
    "call torch.use_deterministic_algorithms(True)."
)
_RUNS_COLD = Note(
    message="The script behaves differently in a process that has already imported its frameworks, "
    "so each run starts a new Python, which is slow.",
    remedy="Set its environment variables outside it, and seed it after its imports.",
)


class Rehearsal(NamedTuple):
    """The script with all that its judge needs, and what the user should be told."""

    script: TrainingScript
    notes: tuple[Note, ...]


def rehearse(script: TrainingScript, directory: Path) -> Rehearsal:
    """Raises ``BadInputError`` if the script fails, and ``UntestableError`` if it cannot be judged."""
    first = _from_the_start(replace(script, cold=True), directory)
    _check_saves(first.findings, script.checkpoints)
    script = replace(script, reference=first.findings, size_bytes=disk_usage_bytes(directory))
    if not script.cold:
        import_frameworks(first.modules)
    notes: list[Note] = []
    try:
        script, differs = _compared(script, directory)
    except (BadInputError, UntestableError):
        if script.cold:
            raise
        differs = "it fails"
    if differs and not script.cold:
        cold, differs_cold = _compared(replace(script, cold=True), directory)
        if not differs_cold or not script.rehearsed_run_s:
            script, differs = cold, differs_cold
            notes.append(_RUNS_COLD)
    if differs:
        script = replace(script, deterministic=False)
        message = f"The script is not deterministic. Between two runs with no crash, {differs}."
        notes.append(Note(message=message, remedy=_SEED))
    return Rehearsal(_stopped_once(script, directory), tuple(notes))


def _compared(script: TrainingScript, directory: Path) -> tuple[TrainingScript, str]:
    """Run the script once more. Return it with its time, and how its end differs from the reference."""
    began_s = time.monotonic()
    findings = _from_the_start(script, directory).findings
    script = replace(script, rehearsed_run_s=time.monotonic() - began_s)
    if findings.steps != script.reference.steps:
        raise UntestableError(
            f"The script is not deterministic: it made {script.reference.steps} steps in one run and "
            f"{findings.steps} in the next, so lost steps cannot be counted.",
            f"Give it a fixed number of steps, and keep all of its state in its folder. {_SEED}",
        )
    return script, script.difference_from(findings, directory)


def _stopped_once(script: TrainingScript, directory: Path) -> TrainingScript:
    _start_afresh(script, directory)
    with open(script.workspace / "acknowledged", "w+b") as output:
        script.ended(directory, output.fileno(), stops_after_a_save=True)
        output.seek(0)
        verdict = script.judge(directory, output.read()).verdict
    return replace(script, after_a_clean_stop=verdict)


def _start_afresh(script: TrainingScript, directory: Path) -> None:
    remove_tree(directory)
    directory.mkdir()
    script.prepare(directory)


def _from_the_start(script: TrainingScript, directory: Path) -> Ending:
    _start_afresh(script, directory)
    with open(os.devnull, "wb") as output:
        ending, error = replace(script, rehearsed_run_s=0).ended(directory, output.fileno())
    if error:
        raise _explained(error, script)
    if not ending:
        raise UntestableError(
            "The script ended through os._exit or exec, so its steps could not be counted.",
            "Let it return, or call sys.exit.",
        )
    return ending


def _explained(error: ChildError, script: TrainingScript) -> Exception:
    failure = f"With no fault, the script {error}."
    if script.writable is not None and _REFUSED.search(str(error)):
        return UntestableError(
            f"{failure} It may have tried to write outside its scratch folder, which is barred so that "
            "your own files are safe.",
            f"{_SAVE_INSIDE} For a log or a cache elsewhere, give --writable.",
        )
    if error.symptoms.hung:
        return BadInputError(f"{failure} Give it fewer steps, or give a longer --timeout.")
    if _NOT_FOUND.search(str(error)):
        return BadInputError(
            f"{failure} It runs in an empty folder: give it absolute paths to its data, or link the "
            "data into {dir} with --setup."
        )
    return BadInputError(f"{failure} Make it run to its end by itself first.")


def _check_saves(findings: Findings, pattern: str) -> None:
    if not findings.steps:
        raise UntestableError(
            "The script made no step of a torch.optim optimizer in its own process.",
            "Run it as one process, with its checkpoints under {dir}. For any other program, use "
            "durabench audit.",
        )
    if not findings.last_checkpoint:
        which = f"that fits {pattern!r} " if pattern else ""
        raise UntestableError(
            f"The script left no checkpoint {which}in its scratch folder: no file there holds the "
            "weights and the optimizer's state of any step.",
            "If it saves the weights alone, add the optimizer's state_dict(), which an exact resume "
            f"needs. {_SAVE_INSIDE} It must use torch.save, safetensors or torch.distributed.checkpoint. "
            "If its folder has a hidden or temporary name, give that name with --checkpoints.",
        )
    if not findings.saved_on_the_way:
        raise UntestableError(
            f"The script finished no checkpoint before the last of its {findings.steps} steps, so it "
            "never has training to resume.",
            "Have it save three times or so, a few steps apart.",
        )
    if findings.last_saved == findings.saved_on_the_way[0]:
        raise UntestableError(
            f"The script finished only one checkpoint, at step {findings.last_saved}, so a run that "
            "resumes from it saves nothing that could be compared.",
            "Have it save three times or so, a few steps apart.",
        )
