"""The part of a plan that ``audit`` and ``train`` share: where a whole program is crashed, and how."""

import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from durabench.engines.costs import Pace
from durabench.engines.engine import Engine
from durabench.records.errors import BadInputError
from durabench.records.schema import Note, StrategyFacts
from durabench.records.verdicts import DEFAULT_FAULTS, MOUNT_FAULTS, Fault
from durabench.runs.candidates import GivenSubject
from durabench.runs.mounts import notes_on
from durabench.runs.places import Place, places_to_crash
from durabench.runs.plan import Plan, SearchSettings
from durabench.runs.request import Request
from durabench.runs.targets import asked_or_scratch, can_mount, images_on
from durabench.runs.workloads import parse_faults
from durabench.subjects.judgement import Judgement
from durabench.subjects.program import PLAIN_PATH
from durabench.subjects.subject import WholeProgram
from durabench.system.processes.script_lines import following_scripts
from durabench.system.scratch.folders import clear_leftovers, scratch_folder

DEFAULT_TIMEOUT_S = 600.0


@dataclass(frozen=True)
class ProgramSetting:
    """All of a plan but the program, and the folders in which that is rehearsed."""

    command: str
    request: Request
    directory: Path
    places: list[Place]
    searches: SearchSettings
    #: A scratch folder whose path can go into a shell command as it is.
    workspace: Path
    #: The environment variables with which a Python script tells its lines.
    line_variables: Mapping[str, str]

    @contextmanager
    def rehearsal_folder(self) -> Iterator[Path]:
        """Yield an empty folder on the storage, which is the only entry in its parent."""
        with scratch_folder(self.directory) as scratch:
            (scratch / "checkpoints").mkdir()
            yield scratch / "checkpoints"

    def plan(
        self,
        program: WholeProgram,
        facts: StrategyFacts,
        pace: Pace,
        skip_reason: Judgement | None,
        notes: Sequence[Note] = (),
    ) -> Plan:
        candidates = tuple(
            GivenSubject(*place, program, facts, skip_reason=skip_reason, pace=pace)
            for place in self.places
        )
        notes = (*notes_on(self.request.client), *notes)
        return Plan(self.command, candidates, self.searches, label=self.request.label, notes=notes)


@contextmanager
def program_setting(
    command: str, request: Request, default_faults: Sequence[Fault]
) -> Iterator[ProgramSetting]:
    """Check the request before any of the user's code runs, and yield its setting."""
    engine = request.chosen_engine()
    faults = _faults(command, request, engine, default_faults)
    budget = request.chosen_budget()
    directory = asked_or_scratch(request.directories)
    places, faults = places_to_crash(command, request, directory, faults)
    searches = SearchSettings(faults, budget, engine, request.seed or 0)
    for image in images_on(directory, request.filesystems):
        # This refuses bad mount options.
        can_mount(image)
    with (
        scratch_folder(_plain_temporary_folder()) as workspace,
        following_scripts(workspace) as line_variables,
    ):
        yield ProgramSetting(
            command, request, directory.directory, places, searches, workspace, line_variables
        )


def _faults(
    command: str, request: Request, engine: Engine | None, default: Sequence[Fault]
) -> tuple[Fault, ...]:
    """Return the faults that were asked for, or else those of the default that the engine can make."""
    faults: list[Fault] = []
    for name in request.faults:
        named = parse_faults([name])
        possible = [fault for fault in named if fault in (*DEFAULT_FAULTS, *MOUNT_FAULTS)]
        if not possible:
            why = "always rehearses with no fault"
            if named != [Fault.NONE]:
                why = f"cannot make the fault {named[0]}, which needs a class and durabench crash"
            raise BadInputError(
                f"{command} {why}. Choose --fault kill, io-error, power-cut or all."
            )
        faults += possible
    if not faults:
        able = [fault for fault in DEFAULT_FAULTS if not engine or fault in engine.faults]
        faults = [fault for fault in default if fault in able] or able
    return tuple(dict.fromkeys(faults))


def _plain_temporary_folder() -> Path:
    folder = Path(tempfile.gettempdir()).resolve()
    folder = folder if PLAIN_PATH.fullmatch(str(folder)) else Path("/tmp")
    clear_leftovers(folder)
    return folder
