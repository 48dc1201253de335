"""Makes the plan of ``train``, which crashes a user's training script."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from durabench.records.errors import BadInputError, UntestableError
from durabench.records.schema import Note, StrategyFacts
from durabench.records.verdicts import Fault, Verdict
from durabench.runs.estimate import program_pace
from durabench.runs.plan import Plan
from durabench.runs.programs import DEFAULT_TIMEOUT_S, program_setting
from durabench.runs.request import Request
from durabench.subjects.judgement import Judgement
from durabench.subjects.program import Program
from durabench.subjects.training.rehearsal import rehearse
from durabench.subjects.training.script import TrainingScript
from durabench.system.linux.landlock import can_confine

_DEFAULT_FAULTS = (Fault.KILL, Fault.POWER_CUT)
#: Devices, shared memory and the caches of downloads and compiled kernels. All of ``~/.cache`` would
#: be too much, since some scripts keep their checkpoints there.
_ALWAYS_WRITABLE = ("/dev", "/proc", "~/.cache/huggingface", "~/.cache/torch", "~/.triton", "~/.nv")
_CACHE_VARIABLES = ("HF_HOME", "HF_HUB_CACHE", "HF_DATASETS_CACHE", "TORCH_HOME")


@dataclass(frozen=True)
class ScriptRequest:
    """What ``train`` takes besides the flags that it shares with ``audit``."""

    script: Path
    arguments: Sequence[str] = ()
    setup: str = ""
    checkpoints: str = ""
    writable: Sequence[Path] = ()
    cold: bool = False


@contextmanager
def planned_training(request: Request, asked: ScriptRequest) -> Iterator[Plan]:
    """Rehearse the script with no fault, and yield a plan that holds until the block ends."""
    _check_script(asked.script)
    if asked.checkpoints.startswith(("/", "{dir}")) or asked.checkpoints in (".", "./"):
        raise BadInputError(
            "--checkpoints takes names inside the script's folder, such as 'run/step-*'."
        )
    writable = _writable(asked.writable)
    given_s = request.chosen_timeout_s()
    limit_s = given_s or DEFAULT_TIMEOUT_S
    with program_setting("train", request, _DEFAULT_FAULTS) as setting:
        script = TrainingScript(
            asked.script.resolve(),
            tuple(asked.arguments),
            setting.workspace,
            limit_s,
            limit_was_given=given_s is not None,
            prepare=Program(asked.setup, "", "", setting.workspace, limit_s).prepare,
            writable=writable,
            checkpoints=asked.checkpoints,
            cold=asked.cold,
            line_variables=setting.line_variables,
        )
        skip_reason, notes = None, tuple[Note, ...]()
        with setting.rehearsal_folder() as directory:
            try:
                script, notes = rehearse(script, directory)
            except UntestableError as error:
                skip_reason = Judgement(Verdict.UNTESTED, detail=str(error))
        # The arguments stay out of the result, because they can hold a secret.
        facts = StrategyFacts(name=request.label or asked.script.name, format="")
        pace = program_pace(script.rehearsed_run_s, script.rehearsed_run_s)
        yield setting.plan(script, facts, pace, skip_reason, notes)


def _check_script(script: Path) -> None:
    try:
        compile(script.read_bytes(), script, "exec", dont_inherit=True)
    except OSError as error:
        raise BadInputError(
            f"Cannot read {script}: {error.strerror}. Give the path of a Python script, as in "
            "durabench train train.py -- --steps 30."
        ) from None
    except (SyntaxError, ValueError) as error:
        raise BadInputError(
            f"{script} is not a Python script ({error}). For any other program, use durabench audit."
        ) from None


def _writable(given: Sequence[Path]) -> tuple[Path, ...] | None:
    """Return where the script may write besides its folder, or ``None`` if that is everywhere."""
    paths = [path.expanduser().resolve() for path in given]
    if missing := [path for path in paths if not path.exists()]:
        raise BadInputError(f"--writable {missing[0]} does not exist. Create it first.")
    if Path("/") in paths:
        return None
    if not can_confine():
        raise UntestableError(
            "This kernel cannot keep the script from writing over your own files. That takes Landlock, "
            "on Linux 5.19 or later.",
            "If you know that it writes only in its working directory or {dir}, give --writable /.",
        )
    caches = [*_ALWAYS_WRITABLE, *filter(None, map(os.environ.get, _CACHE_VARIABLES))]
    return (*paths, *(Path(os.path.expanduser(cache)).absolute() for cache in caches))
