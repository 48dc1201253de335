"""Records one run of a subject, and checks that its trace explains all that the run left."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import BinaryIO

from durabench.engines.model import disk
from durabench.engines.model.persistence import History
from durabench.engines.model.recorder import record
from durabench.engines.model.states import ModelledState, TreeEntry, tree
from durabench.engines.model.trace import DIRECTORY_NAME, CallTrace, Flush, Operation, Print
from durabench.engines.model.trace_builder import unmodelled
from durabench.records.errors import UntestableError
from durabench.subjects.subject import Subject
from durabench.system.linux.fuse_limits import on_fuse
from durabench.system.processes.children import ChildError
from durabench.system.scratch.folders import remove_tree, scratch_folder

_PROBE_TIMEOUT_S = 30.0


@dataclass(frozen=True)
class RecordedRun:
    """A run whose trace is known to give the real directory."""

    #: Its output has ``{dir}`` for the directory's path, which no result or recording may hold.
    history: History
    #: The same trace with the output as it was printed, for the judge.
    verbatim: CallTrace
    #: Every byte that the run wrote.
    data: BinaryIO
    root: Path

    def build(self, items: list[TreeEntry]) -> Path:
        """Put a state's files where the run's own directory was, and return that directory."""
        remove_tree(self.root)
        disk.build(items, self.data, self.root)
        return self.root / DIRECTORY_NAME


def check_available() -> None:
    """Raise ``UntestableError``, with the remedy, unless a run can really be recorded here."""
    with scratch_folder(Path(tempfile.gettempdir())) as folder:
        root = folder / "root"
        root.mkdir()
        try:
            record(lambda _: (root / "probe").touch(), root, folder / "data", _PROBE_TIMEOUT_S)
        except ChildError as error:
            raise UntestableError(
                f"System calls cannot be recorded here (a test process {error}).",
                "Run outside any sandbox that forbids ptrace or seccomp.",
            ) from None


@contextmanager
def recorded(subject: Subject, scratch: Path) -> Iterator[RecordedRun]:
    """Run the subject once in ``scratch``. A trace that cannot be trusted is an ``UntestableError``."""
    # The file of written bytes needs seeks and a truncation, which a FUSE mount may refuse.
    local = (
        scratch_folder(Path(tempfile.gettempdir())) if on_fuse(scratch) else nullcontext(scratch)
    )
    with local as folder, _recorded(subject, scratch / "root", folder / "written") as run:
        yield run


@contextmanager
def _recorded(subject: Subject, root: Path, data_path: Path) -> Iterator[RecordedRun]:
    directory = root / DIRECTORY_NAME
    directory.mkdir(parents=True)
    subject.prepare(directory)
    trace = record(
        lambda output: subject.run(directory, output), root, data_path, subject.timeout_s
    )
    with data_path.open("rb") as data:
        steps = tuple(_without_path(operation, root) for operation in trace.steps)
        run = RecordedRun(History(replace(trace, steps=steps)), trace, data, root)
        _verify(run)
        yield run


def _without_path(operation: Operation, root: Path) -> Operation:
    if not isinstance(operation.change, Print):
        return operation
    text = operation.change.text.replace(os.fsencode(root / DIRECTORY_NAME), b"{dir}")
    return replace(operation, change=Print(text.replace(os.fsencode(root), b"{dir}/..")))


def _verify(run: RecordedRun) -> None:
    trace = run.history.trace
    try:
        finished = tree(run.history, ModelledState(len(trace.steps)))
        difference = disk.difference(finished, run.data, run.root)
    except OSError as error:
        unmodelled(f"what it left cannot be read ({error.strerror})")
    except ValueError as error:
        unmodelled(str(error))
    if difference:
        unmodelled(
            f"its system calls do not explain what it left ({difference}), so it may write "
            "through a 32-bit program or a process that it did not start"
        )
    if all(isinstance(done.change, Print | Flush) for done in trace.steps[trace.start :]):
        raise UntestableError(
            "The run wrote nothing under the directory, so there was nothing to crash.",
            "Have it save into the directory that it is given.",
        )
