"""The subject that ``durabench train`` crashes.

A crash state is judged by running the script again on it, to its end. The steps that this run does not
make are those that it resumed from, and they must include the last checkpoint that was finished. Its
last checkpoint must then equal that of a run which was never crashed.
"""

import hashlib
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

import xxhash

from durabench.records.errors import BadInputError
from durabench.records.verdicts import Reason, Verdict
from durabench.subjects.blame import Workplace
from durabench.subjects.judgement import Judgement
from durabench.subjects.quotations import quotation_of, tail_of
from durabench.subjects.subject import Progress
from durabench.subjects.training.launch import LOG, Ending, Launch
from durabench.subjects.training.probe import Findings, saved_step
from durabench.subjects.training.values import difference
from durabench.system.processes.children import ChildError, call_forked, describe_exit
from durabench.system.processes.symptoms import Symptoms, errors_named_in
from durabench.system.scratch.folders import remove_tree

#: After a fault, a run may take this many times as long as it did with none.
_PATIENCE, _LEAST_LIMIT_S = 20, 30.0


@dataclass(frozen=True)
class _Rerun:
    """What came of running the script again on a crash state."""

    findings: Findings
    failure: str = ""
    difference: str = ""


@dataclass(frozen=True)
class TrainingScript:
    """A Python script that trains with a torch optimizer, saves checkpoints, and resumes by itself."""

    path: Path
    arguments: tuple[str, ...]
    #: A scratch folder on a local disk, for logs and temporary files.
    workspace: Path
    #: The longest that a run may take. After a fault, it is the limit only if the user gave it.
    limit_s: float
    limit_was_given: bool = False
    #: Fills the folder before the first run.
    prepare: Callable[[Path], None] = lambda directory: None
    #: Where it may write besides its folder. ``None`` sets no limit.
    writable: tuple[Path, ...] | None = ()
    #: A pattern for the files that it resumes from, if not every checkpoint is among them.
    checkpoints: str = ""
    cold: bool = False
    line_variables: Mapping[str, str] = field(default_factory=dict)

    #: The rehearsal fills in the rest. These are the findings of a run that was never crashed.
    reference: Findings = field(default_factory=Findings)
    deterministic: bool = True
    #: The verdict on a run that was stopped between saves.
    after_a_clean_stop: Verdict = Verdict.INTACT
    rehearsed_run_s: float = 0
    size_bytes: int = 0
    #: Many crash states hold the same files, and a run does not depend on what had been promised.
    _reruns: dict[int, _Rerun] = field(default_factory=dict, init=False, repr=False)

    #: A script uses every core, and may take a GPU or a port.
    one_lane = True

    @property
    def room_bytes(self) -> int:
        return 2 * self.size_bytes

    @property
    def timeout_s(self) -> float:
        return self.limit_s

    @property
    def stall_limit_s(self) -> float:
        if self.limit_was_given or not self.rehearsed_run_s:
            return self.limit_s
        return min(self.limit_s, max(_LEAST_LIMIT_S, _PATIENCE * self.rehearsed_run_s))

    def without_lines(self) -> "TrainingScript":
        return replace(self, line_variables={})

    def run(self, directory: Path, output: int) -> None:
        if self.cold:
            os.environ.update(self.line_variables)
        launch = self._launch(directory, output=output)
        if status := self._start(launch, follows_lines=bool(self.line_variables)):
            raise BadInputError(f"With no fault, the script {self._failure(launch, status)}.")

    def progress(self, output: bytes) -> Progress:
        return Progress(begun_step=1, has_steps=False, printed_bytes=len(output))

    def promised(self, output: bytes) -> int:
        return saved_step(output)

    def judge(self, directory: Path, output: bytes) -> Judgement:
        judgement = self._verdict_on(self._recalled_rerun(directory), saved_step(output))
        if judgement.verdict.unsafe and judgement.verdict is self.after_a_clean_stop:
            return replace(judgement, reason=Reason.RESUMES_WRONGLY)
        return judgement

    def ended(
        self, directory: Path, output: int | None = None, stops_after_a_save: bool = False
    ) -> tuple[Ending | None, ChildError | None]:
        """Run the script in a child, with no engine. Return its ending, and what went wrong."""
        launch = self._launch(directory, output, stops_after_a_save)
        error = None
        try:
            status = call_forked(partial(self._start, launch), self.stall_limit_s)
            if status:
                error = self._failure(launch, status)
        except ChildError as died:
            error = died
        return launch.ending(), error

    def difference_from(self, findings: Findings, directory: Path) -> str:
        """Say how a run that has ended in this folder differs from the reference, if it does."""
        in_files = difference(self.reference.last_checkpoint, directory, self.checkpoints)
        return in_files or self.reference.weights_difference(findings)

    def _launch(self, directory: Path, output: int | None, stops: bool = False) -> Launch:
        own_folder = self.workspace / "run"
        remove_tree(own_folder)
        own_folder.mkdir()
        return Launch(
            self.path,
            self.arguments,
            directory,
            own_folder,
            self.workspace / "kernels",
            self.writable,
            output,
            self.checkpoints,
            stops,
        )

    def _start(self, launch: Launch, follows_lines: bool = False) -> int:
        return launch.run_cold() if self.cold else launch.run_warm(follows_lines)

    def _failure(self, launch: Launch, status: int) -> ChildError:
        quotation = ""
        if (path := launch.own_folder / LOG).exists():
            with path.open("rb") as log:
                quotation = quotation_of(tail_of(log), {launch.directory: "{dir}"})
        symptoms = Symptoms(errors_named_in(quotation))
        return ChildError(f"{describe_exit(status)}{quotation}", symptoms)

    def _recalled_rerun(self, directory: Path) -> _Rerun:
        try:
            key = _digest_of_tree(directory)
        except OSError:
            return self._rerun(directory)  # A power cut can leave a file that cannot be read.
        if key not in self._reruns:
            self._reruns[key] = self._rerun(directory)
        return self._reruns[key]

    def _rerun(self, directory: Path) -> _Rerun:
        ending, error = self.ended(directory)
        findings = ending.findings if ending else Findings()
        if error:
            place = Workplace(directory, self.size_bytes, self.room_bytes)
            place.check("the script", error, lambda: bool(self.ended(directory)[1]))
            return _Rerun(findings, failure=str(error))
        differs = self.difference_from(findings, directory) if self.deterministic else ""
        return _Rerun(findings, difference=differs)

    def _verdict_on(self, rerun: _Rerun, saved: int) -> Judgement:
        acked = saved or None
        if rerun.failure:
            verdict = Verdict.LOST if saved and not rerun.findings.steps else Verdict.STUCK
            return Judgement(verdict, acked, detail=f"run again, the script {rerun.failure}")
        resumed = self.reference.resumed_step(rerun.findings)
        start = f"from step {resumed}" if resumed else "from nothing"
        if resumed < saved:
            verdict = Verdict.ROLLED_BACK if resumed else Verdict.LOST
            detail = f"run again, the script silently started {start}, and lost {saved - resumed} "
            return Judgement(verdict, acked, resumed or None, f"{detail}of its saved steps")
        if rerun.difference:
            detail = f"run again {start}, it ended unlike a run with no crash: "
            return Judgement(Verdict.CORRUPT, acked, resumed or None, detail + rerun.difference)
        reason = None if self.deterministic else Reason.NOT_DETERMINISTIC
        return Judgement(Verdict.INTACT, acked, resumed or None, reason=reason)


def _digest_of_tree(directory: Path) -> int:
    """Digest all that a script can resume by: names, bytes, links, and the order of the times."""
    digest = xxhash.xxh3_128()
    statuses = {path: path.lstat() for path in sorted(directory.rglob("*"))}
    times = sorted({status.st_mtime_ns for status in statuses.values()})
    ranks = {time_ns: rank for rank, time_ns in enumerate(times)}
    for path, status in statuses.items():
        content: object = None
        if path.is_symlink():
            content = os.readlink(path)
        elif path.is_file():
            with path.open("rb") as file:
                content = hashlib.file_digest(file, xxhash.xxh3_128).digest()
        entry = (path.relative_to(directory), status.st_mode, ranks[status.st_mtime_ns], content)
        digest.update(repr(entry).encode())
    return digest.intdigest()
