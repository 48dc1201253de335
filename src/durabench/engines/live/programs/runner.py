"""Runs a program again and again, each time after its setup command.

A program may build its directory beside the old one, and rename it into place. So the calls are paused
in a *root* that holds nothing but the directory, and each run gets a new root.
"""

import os
from dataclasses import replace
from functools import partial
from pathlib import Path

from durabench.engines.live.attempt import Attempt, Strike, attempt
from durabench.engines.live.runner import MOST_SNAPSHOT_BYTES, Runner
from durabench.subjects.directory_copy import listing
from durabench.subjects.subject import WholeProgram
from durabench.system.syscalls.calls import FileCall
from durabench.system.syscalls.selection import Selection

_DIRECTORY_NAME = "data"


def directory_in(root: Path) -> Path:
    return root / _DIRECTORY_NAME


class _Rooted:
    """A program that is given the root, and works in the directory inside it."""

    def __init__(self, program: WholeProgram) -> None:
        self._program = program
        self.timeout_s = program.timeout_s
        self.size_bytes, self.room_bytes = program.size_bytes, program.room_bytes
        self.progress, self.promised = program.progress, program.promised
        self.judge = program.judge

    def prepare(self, directory: Path) -> None:
        directory_in(directory).mkdir()
        self._program.prepare(directory_in(directory))

    def run(self, directory: Path, output: int) -> None:
        self._program.run(directory_in(directory), output)


class ProgramRunner(Runner):
    """During a run, ``Attempt.directory`` is the root. Afterwards it is the directory to be judged."""

    def __init__(self, program: WholeProgram, scratch: Path) -> None:
        super().__init__(program, scratch)
        self._program = program
        #: The directory of the last run. Every run has the same.
        self.directory = scratch

    def rehearse(self, strike: Strike, selection: Selection) -> Attempt:
        """Make the run with no fault, which must succeed."""
        run = self.run(strike, selection, explained=True)
        if failure := run.writer.failure:
            raise failure
        # A snapshot keeps neither the owners of files nor their holes.
        statuses = [status for _, status in listing(self.directory.parent)]
        ours = all((s.st_uid, s.st_gid) == (os.geteuid(), os.getegid()) for s in statuses)
        self.takes_snapshots &= ours and sum(s.st_size for s in statuses) <= MOST_SNAPSHOT_BYTES
        return run

    def run(self, strike: Strike, selection: Selection, explained: bool = False) -> Attempt:
        def named_from_directory(run: Attempt) -> None:
            run.renamed = partial(_renamed, run.directory.resolve())
            strike(run)

        # Following a script's lines slows it, and only an explained run has a use for them.
        program = _Rooted(self._program if explained else self._program.without_lines())
        run = attempt(
            program, self.scratch, named_from_directory, selection=selection, explained=explained
        )
        self.directory = run.directory = directory_in(run.directory)
        return run


def _renamed(root: Path, call: FileCall) -> FileCall:
    """Return the call with its paths relative to the directory, as the user knows them."""
    paths = (
        os.path.relpath(place, directory_in(root)) if place.is_relative_to(root) else path
        for path, place in zip(call.paths, call.places, strict=True)
    )
    return replace(call, paths=tuple(paths))
