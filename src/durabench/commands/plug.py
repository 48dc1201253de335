"""The two halves of a real power cut: before it, and after the reboot."""

import os
import secrets
from collections.abc import Callable
from pathlib import Path

from durabench.banks.shapes import bank_spec
from durabench.banks.spec import BankSpec
from durabench.checkpoint.files import flush_file
from durabench.engines.plug.checker import check_directory
from durabench.engines.plug.log import Heading, read_log
from durabench.engines.plug.writer import write_steps
from durabench.records.errors import BadInputError, UntestableError
from durabench.records.names import quoted
from durabench.records.result_writer import check_result_path, now, result_file
from durabench.records.schema import Outcome, Run
from durabench.records.sizes import format_size, parse_size
from durabench.records.verdicts import EngineName, Fault
from durabench.storage.facts import describe_target, free_bytes, warnings
from durabench.strategies.contract import StrategySpec
from durabench.strategies.registry import resolve
from durabench.strategies.user import check_class
from durabench.subjects.judge import without_path
from durabench.system.machine import available_memory_bytes, describe_machine
from durabench.system.processes.children import ChildError, call_forked
from durabench.system.scratch.folders import remove_tree, unwritable

_SHAPE = "mixed"
_IMPORT_LIMIT_S = 120.0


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
    """Prints the log to ``output``, and leaves its folder in ``directory`` for ``check``."""
    bank = bank_spec(_SHAPE, parse_size(size), seed)
    strategy = _strategy(strategy_name, format_name, bank)
    heading = Heading(
        folder=f"durabench-plug-{secrets.token_hex(4)}",
        strategy=strategy.name,
        format=format_name,
        shape=_SHAPE,
        size_bytes=bank.size_bytes,
        seed=seed,
    )
    folder = _make_folder(directory, heading.folder, (strategy.keeps + 1) * bank.size_bytes)
    if _is_file_on(output, folder):
        tell("The log is going to the disk under test, and may be lost with it. Keep it elsewhere.")
    for note in warnings(describe_target(directory, str(directory))):
        tell(note.message)
    tell(f"Saving in {folder}. Cut the power, reboot, and run durabench plug check.")
    os.write(output, heading.line())
    try:
        write_steps(strategy, bank, folder, output, steps)
    except ChildError as error:
        remove_tree(folder)
        raise BadInputError(
            f"With the power still on, saving {without_path(str(error), folder)}. "
            "Try the strategy with durabench crash first."
        ) from None


def _strategy(name: str, format_name: str, bank: BankSpec) -> StrategySpec:
    strategy = resolve(name, format_name)
    strategy.check(bank.layout)
    if strategy.users_own:
        try:
            call_forked(lambda: check_class(strategy.name), _IMPORT_LIMIT_S)
        except ChildError as error:
            raise BadInputError(
                f"Importing {name} {error}. Check that it imports by itself."
            ) from None
    needed_bytes = (2 + strategy.copies) * bank.size_bytes
    if needed_bytes > available_memory_bytes():
        raise BadInputError(
            f"The bank needs {format_size(needed_bytes)} of memory, and "
            f"{format_size(available_memory_bytes())} is free. Try a smaller --size."
        )
    return strategy


def _make_folder(directory: Path, name: str, needed_bytes: int) -> Path:
    try:
        if needed_bytes > free_bytes(directory):
            raise BadInputError(
                f"Saving needs {format_size(needed_bytes)} in {directory}, and "
                f"{format_size(free_bytes(directory))} is free. Try a smaller --size."
            )
        (directory / name).mkdir()
        parent = os.open(directory, os.O_RDONLY)
        try:
            flush_file(parent)
        finally:
            os.close(parent)
    except OSError as error:
        raise BadInputError(unwritable(directory, error)) from None
    return directory.resolve() / name


def _is_file_on(output: int, folder: Path) -> bool:
    return os.fstat(output).st_dev == folder.stat().st_dev


def check(
    directory: Path, log_path: Path, strategy_name: str | None, out: Path | None
) -> tuple[Outcome, Path]:
    """The verdict, and the folder that was judged."""
    if not directory.is_dir():
        raise BadInputError(
            f"{directory} is not a directory. Name the one that plug write was given."
        )
    if out:
        check_result_path(out)
    log = read_log(log_path)
    if log.heading is None or log.acked_step is None:
        raise UntestableError(
            f"{log_path} holds no acknowledgement, so nothing was promised and nothing was tested.",
            "Give --log the output of plug write, and cut the power after its first ack.",
        )
    heading = log.heading
    if ":" in heading.strategy and strategy_name is None:
        raise BadInputError(
            f"The log names the class {quoted(heading.strategy)}, and code is never imported on a "
            "file's word. Name it again with --strategy."
        )
    bank = bank_spec(heading.shape, heading.size_bytes, heading.seed)
    strategy = _strategy(strategy_name or heading.strategy, heading.format, bank)
    folder = directory.resolve() / heading.folder
    judgement = check_directory(strategy, bank, folder, log.acked_step, log.begun_step)
    target = describe_target(directory, str(directory))
    outcome = Outcome(
        target=target.name,
        filesystem=target.filesystem,
        strategy=strategy.name,
        format=strategy.format,
        size_bytes=bank.size_bytes,
        fault=Fault.POWER_CUT,
        engine=EngineName.PLUG,
        point=f"after step {log.acked_step} was acknowledged",
        **vars(judgement),
    )
    if out:
        machine = describe_machine(strategy.libraries)
        run = Run(
            command="plug", started_at=now(), seed=bank.seed, bank=bank.facts(), machine=machine
        )
        with result_file(out, run) as writer:
            writer.append(target)
            writer.append(outcome)
    return outcome, folder
