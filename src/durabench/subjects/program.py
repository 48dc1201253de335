"""Lets an engine crash any program, unchanged, given as three shell commands.

The setup command makes the starting state, the run command does the work to be crashed, and the check
command exits with 0 if a crash state is good. In each, ``{dir}`` stands for the directory under test.
``{output}`` stands for a file with all that the run had printed, on either stream, before the fault.
"""

import os
import re
import signal
import subprocess
import tempfile
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

from durabench.records.errors import BadInputError, UntestableError
from durabench.records.sizes import MIB
from durabench.records.verdicts import Reason, Verdict
from durabench.subjects.blame import Workplace, check_not_held_up
from durabench.subjects.judgement import Judgement
from durabench.subjects.quotations import quotation_of, tail_of
from durabench.subjects.subject import Progress, StillRunningError
from durabench.system.linux.cache import disk_usage_bytes
from durabench.system.processes.children import (
    Channel,
    ChildError,
    adopt_orphans,
    call_forked,
    describe_exit,
    forked,
    hung,
    readable,
)
from durabench.system.processes.patience import is_held_up
from durabench.system.processes.symptoms import Symptoms, errors_named_in
from durabench.system.processes.terminal import MOST_OUTPUT_BYTES, raw_terminal

#: A path that needs no escaping: not in a shell command, in quotes, or in another language's string.
PLAIN_PATH = re.compile(r"[\w./+-]+", re.ASCII)

_PLACEHOLDER = re.compile(r"\{(dir|output)\}")
#: On a crash state, the check may take this many times as long as it did with no fault.
_CHECK_PATIENCE = 30
_LEAST_CHECK_S = 10.0
#: After an I/O error, the run may go without progress for this many times its length with no fault.
_STALL_PATIENCE = 10
_LEAST_STALL_S = 20.0
#: A command's own time limit must expire before any outer one, since only it can say what hung.
_OUTER_LIMIT_MARGIN_S = 10
#: A shell that was killed has the first status. One whose command was killed exits with the second.
_KILLED_STATUSES = (-signal.SIGKILL, 128 + signal.SIGKILL)
#: Longer than one tick of the clock from which the kernel takes file times.
_FILE_TIME_TICK_S = 0.02


@dataclass(frozen=True)
class Program:
    """A subject made of the three shell commands that ``durabench audit`` takes."""

    setup_command: str
    run_command: str
    check_command: str
    #: A scratch folder whose path matches ``PLAIN_PATH``.
    workspace: Path
    #: The longest that any one command may take.
    limit_s: float
    #: A tighter limit for the check, which ``rehearsed`` sets.
    check_limit_s: float | None = None
    #: How long the rehearsal took to set up and run, and how long it took to check.
    rehearsed_run_s: float = field(default=0, kw_only=True)
    rehearsed_check_s: float = field(default=0, kw_only=True)
    #: What a run leaves in its directory, which ``rehearsed`` measures.
    size_bytes: int = 0
    #: The user chose ``limit_s``, so a run may take all of it to get over an I/O error.
    limit_was_given: bool = field(default=False, kw_only=True)
    #: Further variables for the run command, with which a Python script tells its lines.
    line_variables: Mapping[str, str] = field(default_factory=dict, kw_only=True, compare=False)

    #: Commands often use a fixed path, a port or a GPU, and a twin could then hide a failure.
    one_lane = True

    @property
    def room_bytes(self) -> int:
        """A run may hold an old and a new copy of what it leaves."""
        return 2 * self.size_bytes

    @property
    def timeout_s(self) -> float:
        return self.limit_s + _OUTER_LIMIT_MARGIN_S

    @property
    def stall_limit_s(self) -> float:
        """How long a run may go without progress after an I/O error."""
        usual_s = max(_LEAST_STALL_S, _STALL_PATIENCE * self.rehearsed_run_s)
        return self.limit_s if self.limit_was_given else min(self.limit_s, usual_s)

    def without_lines(self) -> "Program":
        return replace(self, line_variables={})

    def prepare(self, directory: Path) -> None:
        if not self.setup_command:
            return
        if problem := self._run_captured(self.setup_command, directory, self.limit_s):
            raise BadInputError(f"--setup {problem}. {_remedy('--setup')}")

    def run(self, directory: Path, output: int) -> None:
        os.environ.update(self.line_variables)
        if problem := self._run_and_wait_for_all(directory, output, even_if_it_fails=True):
            error = StillRunningError if problem.symptoms.hung else BadInputError
            raise error(f"With no cut, --run {problem}. {_remedy('--run')}")

    def promised(self, output: bytes) -> bytes | None:
        """Return the output if the check reads it. Otherwise it cannot affect a verdict."""
        return output if "{output}" in self.check_command else None

    def progress(self, output: bytes) -> Progress:
        """The whole run counts as one save. Only the check knows when that was acknowledged."""
        return Progress(begun_step=1, has_steps=False, printed_bytes=len(output))

    def judge(self, directory: Path, output: bytes) -> Judgement:
        self._output_file.write_bytes(output)
        limit_s = self.check_limit_s or self.limit_s
        check = partial(self._run_captured, self.check_command, directory, limit_s)
        if problem := check():
            place = Workplace(directory, self.size_bytes, self.room_bytes)
            place.check("--check", problem, lambda: bool(check()), writing=False)
            return Judgement(Verdict.FAILED, detail=f"--check {problem}")
        blind = "{dir}" not in self.check_command
        return Judgement(Verdict.INTACT, reason=Reason.BLIND_CHECK if blind else None)

    def rehearsed(self, directory: Path) -> "Program":
        """Run all three commands with no fault, and return the program with its check's time limit.

        Raises if a command fails or the run writes nothing. ``directory`` must be empty, and the
        only entry in its parent.
        """
        began_s = time.monotonic()
        self.prepare(directory)
        before = _names_and_times(directory)
        # A file that the run rewrote in the same clock tick as the setup would look unchanged.
        time.sleep(_FILE_TIME_TICK_S)
        output = self._run_unwatched(directory)
        if _names_and_times(directory) == before:
            raise UntestableError(
                "--run wrote nothing under {dir}, so there was nothing to cut.",
                "Pass {dir} to the program, as the directory in which it saves.",
            )
        ran_s = time.monotonic()
        if detail := self.judge(directory, output).detail:
            raise BadInputError(f"With no cut, {detail}. It must pass after a run that went well.")
        check_s = time.monotonic() - ran_s
        return replace(
            self,
            check_limit_s=min(self.limit_s, max(_LEAST_CHECK_S, _CHECK_PATIENCE * check_s)),
            size_bytes=disk_usage_bytes(directory.parent),
            rehearsed_run_s=ran_s - began_s,
            rehearsed_check_s=check_s,
        )

    @property
    def _output_file(self) -> Path:
        """The file for ``{output}``. Each process that judges has one of its own."""
        return self.workspace / f"output-{os.getpid()}"

    def _run_unwatched(self, directory: Path) -> bytes:
        """Run the run command with no engine watching, and return what it printed."""

        def body(channel: Channel) -> None:
            channel.send(self._run_and_wait_for_all(directory, terminal.writing_end))

        with raw_terminal() as terminal:
            try:
                with forked(body) as child:
                    # The child applies the time limit itself, and always ends with a message.
                    sources = [terminal.reading_end, child.channel.fileno()]
                    while terminal.reading_end in readable(sources, self.timeout_s):
                        terminal.drain()
                        if terminal.overflowed:
                            raise BadInputError(
                                f"--run printed over {MOST_OUTPUT_BYTES // MIB} MiB. "
                                "Make it print less."
                            )
                    problem = child.receive(self.timeout_s)
            except ChildError as error:
                problem = error
            terminal.drain()
        output = bytes(terminal.output)
        if problem:
            quotation = self._quote_output(output, directory)
            raise BadInputError(f"With no cut, --run {problem}{quotation}. {_remedy('--run')}")
        return output

    def _run_captured(self, command: str, directory: Path, limit_s: float) -> ChildError | None:
        """Run a command. If it fails, return what went wrong and what it last printed."""
        line = self._filled_in(command, directory)
        with tempfile.TemporaryFile(dir=self.workspace) as printed:
            try:
                problem = call_forked(
                    lambda: _shell(line, printed.fileno(), limit_s),
                    limit_s + _OUTER_LIMIT_MARGIN_S,
                )
            except ChildError as error:
                raise UntestableError(
                    f"The process that starts the commands {error}.", "Check that /bin/sh works."
                ) from None
            if not problem:
                return None
            quotation = self._quote_output(tail_of(printed), directory)
        symptoms = replace(problem.symptoms, error_numbers=errors_named_in(quotation))
        return ChildError(f"{problem}{quotation}", symptoms)

    def _run_and_wait_for_all(
        self, directory: Path, output: int, even_if_it_fails: bool = False
    ) -> ChildError | None:
        """Run the run command, and wait for every process that it starts.

        A launcher may exit while the process that writes the checkpoint is still at work.
        """
        adopt_orphans()
        return _shell(
            self._filled_in(self.run_command, directory),
            output,
            self.limit_s,
            waits_for_orphans=lambda status: even_if_it_fails or not status,
        )

    def _filled_in(self, command: str, directory: Path) -> str:
        paths = {"dir": self._plain_path(directory), "output": self._output_file}
        return _PLACEHOLDER.sub(lambda match: str(paths[match[1]]), command)

    def _plain_path(self, directory: Path) -> Path:
        """Return a path to the directory that needs no quoting, through a symlink if necessary.

        No one way of quoting is right in every place where a command may use ``{dir}``.
        """
        if PLAIN_PATH.fullmatch(str(directory)):
            return directory
        link = self.workspace / "at"
        # Another process may be following the link, so it is replaced in one step.
        staged = self.workspace / f"at-{os.getpid()}"
        staged.symlink_to(directory.parent)
        staged.replace(link)
        return link / directory.name

    def _quote_output(self, printed: bytes, directory: Path) -> str:
        names = {directory: "{dir}", self.workspace / "at" / directory.name: "{dir}"}
        return quotation_of(printed, names | {self._output_file: "{output}"})


def _shell(
    line: str,
    output: int,
    limit_s: float,
    waits_for_orphans: Callable[[int], bool] = lambda status: False,
) -> ChildError | None:
    """Run a command in a shell. If it fails, return what went wrong.

    Call it only in a forked child: it takes over SIGALRM, and leaves a hung command running for the
    parent to kill. ``waits_for_orphans`` is given the shell's exit status.
    """
    shell = subprocess.Popen(
        line, shell=True, stdin=subprocess.DEVNULL, stdout=output, stderr=output
    )
    # A timer ends the wait, because Popen's own timeout polls and so notices an exit late.
    signal.signal(signal.SIGALRM, _raise_timeout)
    signal.setitimer(signal.ITIMER_REAL, limit_s)
    try:
        status = shell.wait()
        with suppress(ChildProcessError):
            while waits_for_orphans(status):
                os.wait()
        signal.setitimer(signal.ITIMER_REAL, 0)
    except TimeoutError:
        check_not_held_up("a command", hung(limit_s, is_held_up(shell.pid)))
        what = "was" if shell.returncode is None else "left a process that was"
        message = f"{what} still running after {limit_s:.3g} s (see --timeout)"
        return ChildError(message, Symptoms(hung=True))
    if not status:
        return None
    return ChildError(describe_exit(status), Symptoms(killed=status in _KILLED_STATUSES))


def _raise_timeout(*_: object) -> None:
    raise TimeoutError


def _remedy(flag: str) -> str:
    return f"Make {flag} work by itself first, with {{dir}} for its directory."


def _names_and_times(directory: Path) -> dict[Path, tuple[int, int, int]]:
    """Describe the tree so that any write shows, even one that replaces the directory itself."""
    statuses = {path: path.lstat() for path in directory.parent.rglob("*")}
    return {path: (s.st_ino, s.st_size, s.st_ctime_ns) for path, s in statuses.items()}
