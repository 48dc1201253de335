"""The first half of the crash test, which saves the banks.

It saves as a plain training script does, with ``torch.save`` straight onto the final name, because
that way of saving is what the test is about.
"""

import os
import time
from contextlib import suppress
from pathlib import Path

import torch

from durabench.checkpoint.files import flush_file
from durabench.commands.checkfreq.banks import (
    TENSOR_BYTES,
    TENSORS_HELD_BY_DRAW,
    CrashTest,
    Say,
    draw,
    require_memory,
)
from durabench.records.errors import BadInputError
from durabench.records.sizes import format_size
from durabench.storage.facts import check_directory, free_bytes
from durabench.system.processes.children import describe
from durabench.system.scratch.folders import unwritable

_SLEEP_S = 30


def save(test: CrashTest, persist: bool, sleep: bool, say: Say) -> None:
    """Save the banks. ``persist`` fsyncs each file, and ``sleep`` leaves time to pull the plug."""
    tensors_held = test.tensors * len(test.saved_banks)
    if test.one:
        # Each tensor of the second bank is still drawn, and then dropped.
        tensors_held += TENSORS_HELD_BY_DRAW
    require_memory(test, tensors_held)
    _prepare_directory(test)
    banks: tuple[dict[int, torch.Tensor], ...] = ({}, {})
    for index, bank, tensor in draw(test.tensors):
        if bank in test.saved_banks:
            banks[bank][index] = tensor
    for bank in test.saved_banks:
        say(f"Starting save to {test.path(bank)}..")
        started_s = time.perf_counter()
        _write(banks[bank], test.path(bank), persist)
        say(f"Returned from save in {time.perf_counter() - started_s:.2f} s")
    if sleep:
        time.sleep(_SLEEP_S)


def _write(bank: dict[int, torch.Tensor], path: str, persist: bool) -> None:
    try:
        with open(path, "wb") as file:
            torch.save(bank, file)
            if persist:
                file.flush()
                flush_file(file.fileno())
    except (OSError, RuntimeError) as error:
        # torch raises a RuntimeError while it handles the OSError, which has the real cause.
        cause = error if isinstance(error, OSError) else error.__context__ or error
        raise BadInputError(
            f"Saving to {path} failed ({describe(cause)}). Mend that, or choose another --dir."
        ) from None


def _prepare_directory(test: CrashTest) -> None:
    """Create the directory and check that the banks fit. If not, remove what was created."""
    directory = Path(test.directory)
    missing = [folder for folder in (directory, *directory.parents) if not os.path.lexists(folder)]
    try:
        try:
            if missing:
                directory.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise BadInputError(unwritable(missing[-1].parent, error)) from None
        check_directory(directory)
        _require_space(test)
    except BadInputError:
        for folder in missing:
            with suppress(OSError):
                folder.rmdir()
        raise


def _require_space(test: CrashTest) -> None:
    paths = {test.path(bank) for bank in test.saved_banks}
    needed_bytes = len(paths) * test.tensors * TENSOR_BYTES
    replaced_bytes = sum(os.path.getsize(path) for path in paths if os.path.isfile(path))
    free = free_bytes(Path(test.directory)) + replaced_bytes
    if needed_bytes > free:
        raise BadInputError(
            f"--num_tensors {test.tensors} needs {format_size(needed_bytes)} in {test.directory}, "
            f"and {format_size(free)} is free. Ask for fewer tensors, or choose another --dir."
        )
