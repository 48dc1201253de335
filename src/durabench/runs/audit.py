"""Makes the plan of ``audit``, which cuts the power under any program."""

import difflib
import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from durabench.records.errors import BadInputError, UntestableError
from durabench.records.schema import StrategyFacts
from durabench.records.verdicts import Fault, Verdict
from durabench.runs.candidates import GivenSubject
from durabench.runs.estimate import program_pace
from durabench.runs.plan import Plan, SearchSettings
from durabench.runs.request import Request
from durabench.runs.targets import asked_or_scratch, can_mount, images_on
from durabench.subjects.judgement import Judgement
from durabench.subjects.program import PLAIN_PATH, Program
from durabench.system.scratch.folders import clear_leftovers, scratch_folder

DEFAULT_TIMEOUT_S = 600.0
#: A word in braces that is this like a placeholder's name is taken for a misspelling of it.
_MISSPELT_SIMILARITY = 0.8


@contextmanager
def planned_audit(request: Request, setup: str, run: str, check: str) -> Iterator[Plan]:
    """Rehearse the three commands with no cut, and yield a plan that holds until the block ends."""
    engine = request.chosen_engine()
    if engine and Fault.POWER_CUT not in engine.faults:
        raise BadInputError(
            f"audit cuts the power, which {engine.name} cannot. Choose --engine block or model."
        )
    _check_commands(setup, run, check)
    limit_s = request.chosen_timeout_s() or DEFAULT_TIMEOUT_S
    settings = SearchSettings(
        (Fault.POWER_CUT,), request.chosen_budget(), engine, request.seed or 0
    )
    directory = asked_or_scratch(request.directories)
    images = tuple(images_on(directory, request.filesystems))
    for image in images:
        # This refuses bad mount options before any command runs.
        can_mount(image)
    with scratch_folder(_plain_temporary_folder()) as workspace:
        program, skip_reason = Program(setup, run, check, workspace, limit_s), None
        with scratch_folder(directory.directory) as scratch:
            (scratch / "checkpoints").mkdir()
            try:
                program = program.rehearsed(scratch / "checkpoints")
            except UntestableError as error:
                skip_reason = Judgement(Verdict.UNTESTED, detail=str(error))
        # The commands stay out of the result, because they can hold a secret and it may be shared.
        facts = StrategyFacts(name=request.label or "program", format="")
        pace = program_pace(program.rehearsed_run_s, program.rehearsed_check_s)
        candidate = GivenSubject(
            directory, images or (directory,), program, facts, skip_reason=skip_reason, pace=pace
        )
        yield Plan("audit", (candidate,), settings, label=request.label)


def _check_commands(setup: str, run: str, check: str) -> None:
    for flag, command in (("--run", run), ("--check", check)):
        if not command.strip():
            raise BadInputError(f"{flag} is empty. Give a shell command that uses {{dir}}.")
        _check_placeholders(flag, command)
    for flag, command in (("--setup", setup), ("--run", run)):
        if "{output}" in command:
            raise BadInputError(
                f"{{output}} is what --run printed, for --check. Drop it from {flag}."
            )


def _check_placeholders(flag: str, command: str) -> None:
    """Refuse a misspelt placeholder. A check that greps one finds no promise, and passes every state."""
    missing = [name for name in ("dir", "output") if f"{{{name}}}" not in command]
    for word in re.findall(r"(?<!\$)\{( ?\w+ ?)\}", command):
        for meant in difflib.get_close_matches(
            word.strip().lower(), missing, 1, _MISSPELT_SIMILARITY
        ):
            raise BadInputError(
                f"{flag} has {{{word}}}, which is not filled in. Did you mean {{{meant}}}?"
            )


def _plain_temporary_folder() -> Path:
    """Return a temporary folder whose path can go into a shell command as it is."""
    folder = Path(tempfile.gettempdir()).resolve()
    folder = folder if PLAIN_PATH.fullmatch(str(folder)) else Path("/tmp")
    clear_leftovers(folder)
    return folder
