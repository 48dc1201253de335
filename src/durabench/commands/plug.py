"""The two halves of a real power cut: ``write`` before it, and ``check`` once the power is back."""

import itertools
import os
import secrets
import stat
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from durabench.banks.shapes import bank_spec
from durabench.checkpoint.files import flush_directory
from durabench.engines.plug.engine import PlugEngine
from durabench.engines.plug.log import Ending, Heading, read_log
from durabench.engines.plug.outage import is_rehearsal, origin_of, stop_mark, storage_is_down
from durabench.records.errors import BadInputError, UntestableError
from durabench.records.names import quoted
from durabench.records.results import ResultFile
from durabench.records.sizes import format_size, parse_size
from durabench.records.verdicts import Fault
from durabench.runs.candidates import GivenSubject
from durabench.runs.execute import execute
from durabench.runs.needs import memory_shortage
from durabench.runs.plan import Plan, SearchSettings
from durabench.runs.planning import CRASH_SHAPE
from durabench.runs.strategies import resolve_all
from durabench.runs.targets import typed_target
from durabench.storage.directory import Directory
from durabench.storage.facts import describe_target, free_bytes, warnings
from durabench.strategies.registry import resolve
from durabench.subjects.judgement import without_path
from durabench.subjects.unplugged import Unplugged
from durabench.system.processes.children import ChildError
from durabench.system.scratch.folders import remove_tree, scratch_folder, unwritable

#: A check holds the bank and what it loaded, besides any copies that the strategy makes.
_BANKS_IN_MEMORY = 2


def write(
    directory: Path,
    strategy_name: str,
    format_name: str,
    size: str,
    seed: int,
    steps: int | None,
    output: int,
    tell: Callable[[str], None],
) -> None:
    """Print the log to ``output``, and leave a folder in ``directory`` for ``check``."""
    subject = _subject(strategy_name, format_name, CRASH_SHAPE, parse_size(size), seed)
    folder = _make_folder(directory, subject.room_bytes)
    target = describe_target(directory, str(directory))
    if os.fstat(output).st_dev == folder.stat().st_dev:
        tell("The log is going to the disk under test, and may be lost with it. Keep it elsewhere.")
    for note in warnings(target):
        tell(note.message)
    tell(f"Saving in {folder}. Cut the power, reboot, and run durabench plug check.")
    heading = Heading(
        folder=folder.name,
        strategy=subject.strategy.name,
        format=format_name,
        shape=CRASH_SHAPE,
        size_bytes=subject.size_bytes,
        seed=seed,
        origin=origin_of(folder, target),
    )
    os.write(output, heading.line())
    ending, opened = Ending.STOPPED, os.open(folder.parent, os.O_RDONLY)
    try:
        if subject.write_until_cut(folder, output, steps):
            ending = Ending.FINISHED
    except ChildError as error:
        ending = Ending.STORAGE_DOWN if storage_is_down(opened) else Ending.FAILED
        if ending is Ending.FAILED:
            raise _failed_save(error, folder, subject.acknowledged) from None
        tell("The storage has gone down. Once it is back, run durabench plug check.")
    finally:
        os.close(opened)
        with suppress(OSError):
            if ending is Ending.STOPPED:
                stop_mark(folder).touch()
        with suppress(OSError):
            os.write(output, ending.line())


def _failed_save(error: ChildError, folder: Path, acknowledged: bool) -> BadInputError:
    """Return the error to raise. The folder stays as evidence, unless nothing was ever promised."""
    kept = f"What it had saved is still in {folder}. "
    if not acknowledged:
        remove_tree(folder)
        kept = ""
    return BadInputError(
        f"With the power still on, saving {without_path(str(error), folder)}. {kept}"
        "Try the strategy with durabench crash first."
    )


def _subject(name: str, format_name: str, shape: str, size_bytes: int, seed: int) -> Unplugged:
    bank = bank_spec(shape, size_bytes, seed)
    (strategy,) = resolve_all([name], [format_name], bank)
    needed_bytes = (_BANKS_IN_MEMORY + strategy.copies) * bank.size_bytes
    if lack := memory_shortage(bank.size_bytes, needed_bytes):
        raise BadInputError(f"{lack} Try a smaller --size.")
    return Unplugged(strategy, bank, steps=1)


def _make_folder(directory: Path, needed_bytes: int) -> Path:
    folder = directory.resolve() / f"durabench-plug-{secrets.token_hex(4)}"
    try:
        if needed_bytes > free_bytes(directory):
            raise BadInputError(
                f"Saving needs {format_size(needed_bytes)} in {directory}, and "
                f"{format_size(free_bytes(directory))} is free. Try a smaller --size."
            )
        folder.mkdir()
        flush_directory(directory)
    except OSError as error:
        raise BadInputError(unwritable(directory, error)) from None
    # The user may have only just made the directory. Its loss in the cut would be blamed on the drive.
    with suppress(OSError):
        for child, parent in itertools.pairwise(folder.parents):
            if os.path.ismount(child):
                break
            flush_directory(parent)
    return folder


def check(
    target_text: str, log_path: Path, strategy_name: str | None, out: Path | None, label: str = ""
) -> tuple[ResultFile, Path]:
    """Return the result, which has one outcome, and the folder that was judged.

    A report merges it with a run's result only if the target has the same name and label in both.
    """
    directory, names = typed_target(target_text)
    vanished = _has_vanished(directory)
    log = read_log(log_path)
    if (heading := log.heading) is None or log.acked_step is None:
        raise UntestableError(
            f"{log_path} holds no acknowledgement, so nothing was promised and nothing was tested.",
            "Give --log the output of plug write, and cut the power after its first ack.",
        )
    if strategy_name is None and resolve(heading.strategy, heading.format).users_own:
        raise BadInputError(
            f"The log names the class {quoted(heading.strategy)}, and code is never imported on a "
            "file's word. Name it again with --strategy."
        )
    name = strategy_name or heading.strategy
    subject = _subject(name, heading.format, heading.shape, heading.size_bytes, heading.seed)
    folder = directory.resolve() / heading.folder
    nearest = next(filter(os.path.isdir, folder.parents))
    storage = Directory(nearest, describe_target(nearest, "").model_copy(update=names))
    # Without the directory, nothing shows that this is the storage whose power was cut. The checkpoint
    # is lost all the same, but no cut is blamed for it.
    fault = Fault.NONE if vanished or is_rehearsal(log, folder) else Fault.POWER_CUT
    settings = SearchSettings((fault,), engine=PlugEngine(log, folder), seed=heading.seed)
    candidate = GivenSubject(storage, (storage,), subject, subject.strategy.facts())
    with scratch_folder(Path(tempfile.gettempdir())) as scratch:
        path = out or scratch / "plug.jsonl"
        execute(Plan("plug", (candidate,), settings, bank=subject.bank, label=label), path)
        return ResultFile.read(path), folder


def _has_vanished(directory: Path) -> bool:
    """Return whether the directory is gone. One that is there but cannot be used raises an error."""
    try:
        is_directory = stat.S_ISDIR(directory.stat().st_mode)
    except FileNotFoundError:
        return True
    except NotADirectoryError:
        is_directory = False
    except OSError as error:
        raise UntestableError(
            f"{directory} cannot be reached ({error.strerror}).",
            "Mount its storage again or mend its permissions, and repeat the check.",
        ) from None
    if not is_directory:
        raise BadInputError(
            f"{directory} is not a directory. Name the one that plug write was given."
        )
    return False
