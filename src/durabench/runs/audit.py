"""Makes the plan of ``audit``, which crashes any program."""

import difflib
import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from durabench.engines.engine import Engine
from durabench.records.errors import BadInputError, UntestableError
from durabench.records.schema import StrategyFacts
from durabench.records.verdicts import DEFAULT_FAULTS, MOUNT_FAULTS, Fault, Verdict
from durabench.runs.candidates import GivenSubject
from durabench.runs.estimate import program_pace
from durabench.runs.mounts import notes_on
from durabench.runs.places import places_to_crash
from durabench.runs.plan import Plan, SearchSettings
from durabench.runs.request import Request
from durabench.runs.targets import asked_or_scratch, can_mount, images_on
from durabench.runs.workloads import parse_faults
from durabench.subjects.judgement import Judgement
from durabench.subjects.program import PLAIN_PATH, Program
from durabench.system.processes.script_lines import following_scripts
from durabench.system.scratch.folders import clear_leftovers, scratch_folder

DEFAULT_TIMEOUT_S = 600.0
#: A word in braces that is this like a placeholder's name is taken for a misspelling of it.
_MISSPELT_SIMILARITY = 0.8


@contextmanager
def planned_audit(request: Request, setup: str, run: str, check: str) -> Iterator[Plan]:
    """Rehearse the three commands with no cut, and yield a plan that holds until the block ends."""
    engine = request.chosen_engine()
    faults = _faults(request, engine)
    _check_commands(setup, run, check)
    given_s = request.chosen_timeout_s()
    budget = request.chosen_budget()
    directory = asked_or_scratch(request.directories)
    places, faults = places_to_crash("audit", request, directory, faults)
    settings = SearchSettings(faults, budget, engine, request.seed or 0)
    for image in images_on(directory, request.filesystems):
        # This refuses bad mount options before any command runs.
        can_mount(image)
    with (
        scratch_folder(_plain_temporary_folder()) as workspace,
        following_scripts(workspace) as line_variables,
    ):
        program = Program(
            setup,
            run,
            check,
            workspace,
            given_s or DEFAULT_TIMEOUT_S,
            limit_was_given=given_s is not None,
            line_variables=line_variables,
        )
        skip_reason = None
        with scratch_folder(directory.directory) as scratch:
            (scratch / "checkpoints").mkdir()
            try:
                program = program.rehearsed(scratch / "checkpoints")
            except UntestableError as error:
                skip_reason = Judgement(Verdict.UNTESTED, detail=str(error))
        # The commands stay out of the result, because they can hold a secret and it may be shared.
        facts = StrategyFacts(name=request.label or "program", format="")
        pace = program_pace(program.rehearsed_run_s, program.rehearsed_check_s)
        candidates = tuple(
            GivenSubject(*place, program, facts, skip_reason=skip_reason, pace=pace)
            for place in places
        )
        notes = tuple(notes_on(request.client))
        yield Plan("audit", candidates, settings, label=request.label, notes=notes)


def _faults(request: Request, engine: Engine | None) -> tuple[Fault, ...]:
    """Return the faults that were asked for. The default is a power cut, if the engine can make one."""
    faults: list[Fault] = []
    for name in request.faults:
        named = parse_faults([name])
        possible = [fault for fault in named if fault in (*DEFAULT_FAULTS, *MOUNT_FAULTS)]
        if not possible:
            why = "always rehearses with no fault"
            if named != [Fault.NONE]:
                why = f"cannot make the fault {named[0]}, which needs a class and durabench crash"
            raise BadInputError(f"audit {why}. Choose --fault kill, io-error, power-cut or all.")
        faults += possible
    if not faults:
        able = [fault for fault in DEFAULT_FAULTS if not engine or fault in engine.faults]
        faults = [Fault.POWER_CUT] if Fault.POWER_CUT in able else able
    return tuple(dict.fromkeys(faults))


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
