"""Any program, unchanged, as the subject of an engine: three shell commands.

Its output is all that the run prints, on either stream.
"""

import os
import re
import signal
import subprocess
import time
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from durabench.records.errors import BadInputError, UntestableError
from durabench.records.sizes import MIB
from durabench.records.verdicts import Verdict
from durabench.subjects.subject import Judgement
from durabench.system.processes.children import (
    Channel,
    ChildError,
    adopt_orphans,
    call_forked,
    forked,
    readable,
)
from durabench.system.syscalls.interceptor import raw_terminal

#: A path that means the same to a shell whether it is bare, quoted, or inside another language.
PLAIN_PATH = re.compile(r"[\w./+-]+", re.ASCII)

_PLACEHOLDER = re.compile(r"\{(dir|output)\}")
_MOST_OUTPUT_BYTES = 64 * MIB
_TAIL_BYTES = 300
#: On a crash state, a check may take this many times as long as it did with no cut.
_CHECK_PATIENCE, _LEAST_CHECK_S = 30, 10.0


@dataclass(frozen=True)
class Program:
    setup_command: str
    run_command: str
    check_command: str
    #: A folder of our own, with a plain path.
    workspace: Path
    #: The longest that any one command may take.
    limit_s: float
    check_limit_s: float | None = None

    @property
    def timeout_s(self) -> float:
        # Later than our own limit, which can say which command hung.
        return self.limit_s + 10

    def prepare(self, directory: Path) -> None:
        if not self.setup_command:
            return
        if trouble := self._captured(self.setup_command, directory, self.limit_s):
            raise BadInputError(f"--setup {trouble}. {_mend('--setup')}")

    def run(self, directory: Path, output: int) -> None:
        if trouble := self._whole_run(directory, output):
            raise BadInputError(f"With no cut, --run {trouble}. {_mend('--run')}")

    def promised(self, output: bytes) -> bytes | None:
        """Return the output if the check reads it. Otherwise it cannot affect a verdict."""
        return output if "{output}" in self.check_command else None

    claim = promised

    def judge(self, directory: Path, output: bytes) -> Judgement:
        (self.workspace / "output").write_bytes(output)
        limit_s = self.check_limit_s or self.limit_s
        if trouble := self._captured(self.check_command, directory, limit_s):
            return Judgement(Verdict.FAILED, detail=f"--check {trouble}")
        return Judgement(Verdict.INTACT)

    def rehearsed(self, directory: Path) -> "Program":
        """Goes through all three commands with no cut, in an empty ``directory`` with no siblings."""
        self.prepare(directory)
        before = _names_and_times(directory)
        # File times move in ticks, and a quick rewrite could fall within the setup's own.
        time.sleep(0.02)
        output = self._run_alone(directory)
        if _names_and_times(directory) == before:
            raise UntestableError(
                "--run wrote nothing under {dir}, so there was nothing to cut.",
                "Pass {dir} to the program, as the directory in which it saves.",
            )
        started_s = time.monotonic()
        if detail := self.judge(directory, output).detail:
            raise BadInputError(f"With no cut, {detail}. It must pass after a run that went well.")
        patience_s = max(_LEAST_CHECK_S, _CHECK_PATIENCE * (time.monotonic() - started_s))
        return replace(self, check_limit_s=min(self.limit_s, patience_s))

    def _run_alone(self, directory: Path) -> bytes:
        reading, writing = raw_terminal()
        output = bytearray()

        def body(channel: Channel) -> None:
            channel.send(self._whole_run(directory, writing))

        try:
            with forked(body) as child:
                # The child keeps its own time limit, and then speaks.
                while reading in readable([reading, child.channel.fileno()], self.timeout_s):
                    output += os.read(reading, 1 << 16)
                    if len(output) > _MOST_OUTPUT_BYTES:
                        raise BadInputError("--run printed over 64 MiB. Make it print less.")
                trouble = child.receive(self.timeout_s)
            while readable([reading], 0):
                output += os.read(reading, 1 << 16)
        except ChildError as error:
            trouble = str(error)
        finally:
            os.close(reading)
            os.close(writing)
        if trouble:
            said = self._said(bytes(output), directory)
            raise BadInputError(f"With no cut, --run {trouble}{said}. {_mend('--run')}")
        return bytes(output)

    def _captured(self, command: str, directory: Path, limit_s: float) -> str:
        """What went wrong and what it last printed, or nothing."""
        with (self.workspace / "printed").open("w+b") as printed:
            try:
                trouble = call_forked(
                    lambda: self._shell(command, directory, printed.fileno(), limit_s), limit_s + 10
                )
            except ChildError as error:
                raise UntestableError(
                    f"The process that starts the commands {error}.", "Check that /bin/sh works."
                ) from None
            printed.seek(max(0, printed.seek(0, os.SEEK_END) - 16 * _TAIL_BYTES))
            return trouble and trouble + self._said(printed.read(), directory)

    def _whole_run(self, directory: Path, output: int) -> str:
        """A launcher may return while its writer goes on, and that writer's work is the run's too."""
        adopt_orphans()
        return self._shell(self.run_command, directory, output, self.limit_s, orphans=True)

    def _shell(
        self, command: str, directory: Path, output: int, limit_s: float, orphans: bool = False
    ) -> str:
        paths = {"dir": self._plain(directory), "output": self.workspace / "output"}
        line = _PLACEHOLDER.sub(lambda match: str(paths[match[1]]), command)
        shell = subprocess.Popen(
            line, shell=True, stdin=subprocess.DEVNULL, stdout=output, stderr=output
        )
        # A timer ends the wait, since Popen's own timeout polls. Our caller kills what is left.
        signal.signal(signal.SIGALRM, _time_is_up)
        signal.setitimer(signal.ITIMER_REAL, limit_s)
        try:
            status = shell.wait()
            with suppress(ChildProcessError):
                while orphans and not status:
                    os.wait()
            signal.setitimer(signal.ITIMER_REAL, 0)
        except TimeoutError:
            what = "was" if shell.returncode is None else "left a process that was"
            return f"{what} still running after {limit_s:.3g} s (see --timeout)"
        if status < 0:
            return f"died of signal {-status} ({signal.strsignal(-status)})"
        return f"exited with status {status}" if status else ""

    def _plain(self, directory: Path) -> Path:
        """No quoting suits every place where ``{dir}`` may stand, so an odd path gets a plain link."""
        if PLAIN_PATH.fullmatch(str(directory)):
            return directory
        link = self.workspace / "at"
        link.unlink(missing_ok=True)
        link.symlink_to(directory.parent)
        return link / directory.name

    def _said(self, printed: bytes, directory: Path) -> str:
        """The last lines, without the paths of this machine."""
        text = printed[-16 * _TAIL_BYTES :].decode(errors="replace")
        names = {directory: "{dir}", self.workspace / "at" / directory.name: "{dir}"}
        for path, name in (names | {self.workspace / "output": "{output}"}).items():
            text = text.replace(str(path), name)
        text = " ".join(text.split())
        text = "".join(character if character.isprintable() else "?" for character in text)
        return text and f": {'...' * (len(text) > _TAIL_BYTES)}{text[-_TAIL_BYTES:].rstrip('.')}"


def _time_is_up(*_: object) -> None:
    raise TimeoutError


def _mend(flag: str) -> str:
    return f"Make {flag} work by itself first, with {{dir}} for its directory."


def _names_and_times(directory: Path) -> dict[Path, tuple[int, int, int]]:
    statuses = {path: path.lstat() for path in directory.parent.rglob("*")}
    return {path: (s.st_ino, s.st_size, s.st_ctime_ns) for path, s in statuses.items()}
