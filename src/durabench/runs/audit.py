"""Puts any program through power cuts, and writes the result file."""

import difflib
import re
import tempfile
from collections.abc import Generator, Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

from durabench.records.errors import BadInputError, UntestableError
from durabench.records.result_writer import check_result_path, now, recordings_of, result_file
from durabench.records.schema import Cell, Note, Outcome, Record, Run
from durabench.records.sizes import parse_duration
from durabench.records.verdicts import EngineName, Fault, Verdict, exit_status
from durabench.runs import engines
from durabench.runs.places import Place, find_places
from durabench.runs.session import Watcher
from durabench.storage.filesystems import parse_filesystem
from durabench.subjects.program import PLAIN_PATH, Program
from durabench.subjects.subject import Budget, Judgement, Search
from durabench.system.linux.cache import disk_usage_bytes
from durabench.system.machine import describe_machine
from durabench.system.scratch.folders import clear_leftovers, scratch_folder

_BLOCK_BUDGET_S = 60.0
_BLIND_CHECK = Note(
    message="--check does not mention {dir}, so it may never look at the crash states.",
    remedy="Have it read the program's files under {dir}: nothing elsewhere is cut.",
)


@dataclass(frozen=True)
class Audit:
    """The flags of ``audit``, as typed."""

    run: str
    check: str
    setup: str = ""
    directory: str = "."
    engine: str | None = None
    filesystems: Sequence[str] = ()
    seed: int = 0
    budget: str | None = None
    max_states: int | None = None
    timeout: str = "10m"
    label: str = ""


def audit(request: Audit, path: Path, watcher: Watcher) -> int:
    """The exit status. Bad input is refused before the result file is made."""
    engine = engines.parse_engine(request.engine, bool(request.filesystems))
    limit_s = parse_duration(request.timeout)
    _check(request, engine, limit_s)
    check_result_path(path)
    places = _places(request)
    header = Run(
        command="audit",
        started_at=now(),
        label=request.label,
        seed=request.seed,
        machine=describe_machine(),
    )
    with scratch_folder(_plain_temporary_folder()) as workspace:
        program = Program(request.setup, request.run, request.check, workspace, limit_s)
        rehearsal = _rehearse(program, places[0])
        verdicts = set()
        with result_file(path, header) as writer:
            if "{dir}" not in request.check:
                writer.append(_BLIND_CHECK)
            watcher.stage("Power cuts", len(places))
            for number, place in enumerate(places, start=1):
                watcher.task(place.target.name)
                writer.append(place.target)
                cuts = _Cuts(request, place, engine, rehearsal)
                with closing(cuts.records(f"s{number}", recordings_of(path), watcher)) as records:
                    for record in records:
                        writer.append(record)
                        if isinstance(record, Outcome):
                            verdicts.add(record.verdict)
    return exit_status(verdicts)


def _check(request: Audit, engine: EngineName | None, limit_s: float) -> None:
    if engine is EngineName.LIVE:
        raise BadInputError(
            "audit cuts the power, which live cannot. Choose --engine block or model."
        )
    for flag, command in (("--run", request.run), ("--check", request.check)):
        if not command.strip():
            raise BadInputError(f"{flag} is empty. Give a shell command that uses {{dir}}.")
        _check_placeholders(flag, command)
    for flag, command in (("--setup", request.setup), ("--run", request.run)):
        if "{output}" in command:
            raise BadInputError(
                f"{{output}} is what --run printed, for --check. Drop it from {flag}."
            )
    if not limit_s:
        raise BadInputError("Every wait has a bound, so --timeout cannot be 0. Try --timeout 10m.")
    _budget(request, EngineName.BLOCK)


def _check_placeholders(flag: str, command: str) -> None:
    """A check that greps a misspelt ``{output}`` finds no promise, and so passes every state."""
    missing = [name for name in ("dir", "output") if f"{{{name}}}" not in command]
    for word in re.findall(r"(?<!\$)\{( ?\w+ ?)\}", command):
        for meant in difflib.get_close_matches(word.strip().lower(), missing, 1, 0.8):
            raise BadInputError(
                f"{flag} has {{{word}}}, which is not filled in. Did you mean {{{meant}}}?"
            )


def _budget(request: Audit, engine: EngineName) -> Budget:
    if request.budget is not None:
        return Budget.chosen(request.max_states, request.budget)
    # With no budget, the model picks a number of states that suits the run.
    timed = engine is EngineName.BLOCK and not request.max_states
    return Budget(request.max_states, _BLOCK_BUDGET_S if timed else None)


def _places(request: Audit) -> list[Place]:
    filesystems = dict.fromkeys(map(parse_filesystem, request.filesystems))
    clear_leftovers(Path(request.directory))
    (place,) = find_places([request.directory])
    images = [place.image(filesystem) for filesystem in filesystems]
    for image in images:
        engines.can_mount(image)
    return images or [place]


def _plain_temporary_folder() -> Path:
    folder = Path(tempfile.gettempdir()).resolve()
    folder = folder if PLAIN_PATH.fullmatch(str(folder)) else Path("/tmp")
    clear_leftovers(folder)
    return folder


@dataclass(frozen=True)
class _Rehearsal:
    program: Program
    #: What the run left in its directory.
    size_bytes: int = 0
    obstacle: UntestableError | None = None


def _rehearse(program: Program, place: Place) -> _Rehearsal:
    with scratch_folder(place.directory) as scratch:
        directory = scratch / "checkpoints"
        directory.mkdir()
        try:
            return _Rehearsal(program.rehearsed(directory), disk_usage_bytes(scratch))
        except UntestableError as error:
            return _Rehearsal(program, obstacle=error)


@dataclass(frozen=True)
class _Cuts:
    request: Audit
    place: Place
    engine: EngineName | None
    rehearsal: _Rehearsal

    def records(
        self, name: str, recordings: Path, watcher: Watcher
    ) -> Generator[Record, None, None]:
        target, size_bytes = self.place.target, self.rehearsal.size_bytes
        notes: list[Note] = []
        (way,) = engines.ways(Fault.POWER_CUT, self.engine, self.place, size_bytes, notes.append)
        yield from notes
        # The command itself stays out of the result, which may be shared: it can hold a secret.
        cell = Cell(
            target=target.name,
            filesystem=target.filesystem,
            strategy=self.request.label or "program",
            format="",
            size_bytes=size_bytes,
        )
        with scratch_folder(self.place.directory) as scratch:
            search = Search(
                self.rehearsal.program,
                cell,
                scratch,
                seed=self.request.seed,
                budget=_budget(self.request, way.engine),
                recordings=recordings,
                name=name,
                progress=watcher.states,
            )
            try:
                if self.rehearsal.obstacle:
                    raise self.rehearsal.obstacle
                yield from way.findings(search)
            except UntestableError as error:
                untested = Judgement(Verdict.UNTESTED, detail=str(error))
                yield search.outcome(Fault.POWER_CUT, way.engine, untested)
