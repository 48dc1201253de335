"""Makes the plan of ``audit``, which crashes any program."""

import difflib
import re
from collections.abc import Iterator
from contextlib import contextmanager

from durabench.records.errors import BadInputError, UntestableError
from durabench.records.schema import StrategyFacts
from durabench.records.verdicts import Fault, Verdict
from durabench.runs.estimate import program_pace
from durabench.runs.plan import Plan
from durabench.runs.programs import DEFAULT_TIMEOUT_S, program_setting
from durabench.runs.request import Request
from durabench.subjects.judgement import Judgement
from durabench.subjects.program import Program

#: A word in braces that is this like a placeholder's name is taken for a misspelling of it.
_MISSPELT_SIMILARITY = 0.8


@contextmanager
def planned_audit(request: Request, setup: str, run: str, check: str) -> Iterator[Plan]:
    """Rehearse the three commands with no cut, and yield a plan that holds until the block ends."""
    _check_commands(setup, run, check)
    given_s = request.chosen_timeout_s()
    with program_setting("audit", request, [Fault.POWER_CUT]) as setting:
        program = Program(
            setup,
            run,
            check,
            setting.workspace,
            given_s or DEFAULT_TIMEOUT_S,
            limit_was_given=given_s is not None,
            line_variables=setting.line_variables,
        )
        skip_reason = None
        with setting.rehearsal_folder() as directory:
            try:
                program = program.rehearsed(directory)
            except UntestableError as error:
                skip_reason = Judgement(Verdict.UNTESTED, detail=str(error))
        # The commands stay out of the result, because they can hold a secret and it may be shared.
        facts = StrategyFacts(name=request.label or "program", format="")
        pace = program_pace(program.rehearsed_run_s, program.rehearsed_check_s)
        yield setting.plan(program, facts, pace, skip_reason)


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
