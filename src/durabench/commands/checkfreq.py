"""CheckFreq's crash test: save two known banks, let a person pull the plug, and check what is left.

It saves as a plain training script does, with ``torch.save`` straight onto the final name, because
that is what the test puts on trial.
"""

import os
import time
import zipfile
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import torch
import xxhash

from durabench.checkpoint.files import flush_file
from durabench.records.errors import BadInputError
from durabench.records.sizes import format_size
from durabench.storage.facts import check_directory, free_bytes
from durabench.system.machine import available_memory_bytes
from durabench.system.processes.children import describe
from durabench.system.scratch.folders import unwritable

_SEED = 2
_SHAPE = torch.Size((256, 3, 224, 224))
_TENSOR_BYTES = _SHAPE.numel() * 4
_SLEEP_S = 30
_FIRST_FILE, _SECOND_FILE = "model.chk", "model_new.chk"
_REFERENCE = Path("chk-compare")
_BANK_NAMES = ("the first bank", "the second bank")

Say = Callable[[str], object]
#: A digest of each tensor's bits, by key; ``None`` for a value that no bank could hold.
Digests = dict[object, bytes | None]


@dataclass(frozen=True)
class CrashTest:
    #: As it was typed, since the paths are printed that way.
    directory: str
    tensors: int
    one: bool = False
    overwrite: bool = False

    def __post_init__(self) -> None:
        if self.tensors < 1:
            raise BadInputError(f"A bank cannot have {self.tensors} tensors. Try --num_tensors 3.")

    def path(self, bank: int) -> str:
        name = _SECOND_FILE if bank and not self.overwrite else _FIRST_FILE
        return os.path.join(self.directory, name)

    @property
    def saved_banks(self) -> range:
        return range(1 if self.one else 2)


class _UnreadableError(Exception):
    """The text completes a sentence that starts with the file's name."""


def _draw(tensors: int) -> Iterator[tuple[int, int, torch.Tensor]]:
    """Index, bank and tensor. The banks take turns, so the first depends on the second's draws."""
    generator = torch.Generator().manual_seed(_SEED)
    for index in range(tensors):
        for bank in (0, 1):
            yield index, bank, torch.randn(_SHAPE, generator=generator)


def save(test: CrashTest, persist: bool, sleep: bool, say: Say) -> None:
    # With --one, each tensor of the second bank is drawn and dropped.
    _require_memory(test, test.tensors * len(test.saved_banks) + 2 * test.one)
    _prepare_directory(test)
    banks: tuple[dict[int, torch.Tensor], ...] = ({}, {})
    for index, bank, tensor in _draw(test.tensors):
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
        # torch raises an error of its own while it handles the system's.
        cause = error if isinstance(error, OSError) else error.__context__ or error
        raise BadInputError(
            f"Saving to {path} failed ({describe(cause)}). Mend that, or choose another --dir."
        ) from None


def _require_memory(test: CrashTest, tensors_held: int) -> None:
    needed_bytes, free = tensors_held * _TENSOR_BYTES, available_memory_bytes()
    if needed_bytes > free:
        raise BadInputError(
            f"--num_tensors {test.tensors} needs {format_size(needed_bytes)} of memory, and "
            f"{format_size(free)} is free. Ask for fewer tensors."
        )


def _prepare_directory(test: CrashTest) -> None:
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
    needed_bytes = len(paths) * test.tensors * _TENSOR_BYTES
    replaced_bytes = sum(os.path.getsize(path) for path in paths if os.path.isfile(path))
    free = free_bytes(Path(test.directory)) + replaced_bytes
    if needed_bytes > free:
        raise BadInputError(
            f"--num_tensors {test.tensors} needs {format_size(needed_bytes)} in {test.directory}, "
            f"and {format_size(free)} is free. Ask for fewer tensors, or choose another --dir."
        )


def check(test: CrashTest, say: Say, warn: Say) -> list[str]:
    """Says how each tensor compares, and returns what is wrong with each file that is not whole."""
    _require_memory(test, test.tensors + 2)
    references = _references(test, warn)
    compared_banks = range(2) if test.overwrite else test.saved_banks
    found: dict[str, Digests] = {}
    problems = []
    for path in dict.fromkeys(map(test.path, compared_banks)):
        # A cut may come before the second save, so an overwritten file may hold either bank.
        possible = [bank for bank in test.saved_banks if test.path(bank) == path]
        try:
            found[path] = _read(Path(path))
            if all(found[path] != references[bank] for bank in possible):
                problems.append(f"{path} {_mismatch(found[path], references, possible)}.")
        except _UnreadableError as error:
            found[path] = {}
            problems.append(f"{path} {error}.")
    for index in range(test.tensors):
        for bank in compared_banks:
            say(f"Ten {bank + 1} : {found[test.path(bank)].get(index) == references[bank][index]}")
    return problems


def _mismatch(found: Digests, references: list[Digests], possible: list[int]) -> str:
    keys = references[0].keys()
    if missing := [key for key in keys if key not in found]:
        return f"lacks tensors {_listed(missing)}. Check with the --num_tensors that saved it"
    if extra := [key for key in found if key not in keys]:
        return f"also holds {_listed(extra)}. Check with the --num_tensors that saved it"
    if damaged := [key for key in keys if all(found[key] != bank[key] for bank in references)]:
        return f"is damaged: neither bank has its tensors {_listed(damaged)}"
    if found in references:
        held, wanted = _BANK_NAMES[references.index(found)], _BANK_NAMES[possible[0]]
        return f"holds {held}, where these flags save {wanted}. Check with the flags that saved it"
    first = [key for key in keys if found[key] == references[0][key]]
    return f"mixes the banks: the first has its tensors {_listed(first)}, and the second the rest"


def _listed(keys: list[object]) -> str:
    return ", ".join(repr(key)[:40] for key in keys[:8]) + (", ..." if len(keys) > 8 else "")


def _digest(value: object) -> bytes | None:
    if not isinstance(value, torch.Tensor) or value.is_meta or value.layout != torch.strided:
        return None
    if value.dtype != torch.float32 or value.shape != _SHAPE:
        return None
    return xxhash.xxh3_128_digest(value.detach().contiguous().numpy().data)


def _read(path: Path) -> Digests:
    if not os.path.exists(path):
        raise _UnreadableError("is missing")
    if not path.is_file():
        raise _UnreadableError("is not a file")
    if not path.stat().st_size:
        raise _UnreadableError("is empty")
    try:
        state = torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:
        raise _UnreadableError(f"does not load ({describe(error)})") from None
    if not isinstance(state, dict):
        raise _UnreadableError(f"holds a {type(state).__name__}, not a bank")
    return {key: _digest(value) for key, value in state.items()}


def _references(test: CrashTest, warn: Say) -> list[Digests]:
    """Both banks. A reference run's come first, since another machine may draw other numbers."""
    first, second = _REFERENCE / _FIRST_FILE, _REFERENCE / _SECOND_FILE
    # A file compared with itself would always pass.
    if not _REFERENCE.is_dir() or any(_is_under_test(test, path) for path in (first, second)):
        return _regenerated(test.tensors)
    if first.exists() and second.exists():
        return [_read_reference(path, test.tensors) for path in (first, second)]
    warn(f"{_REFERENCE}/ does not hold both banks, so what it lacks is drawn again from the seed.")
    banks = _regenerated(test.tensors)
    # A lone model.chk holds the first bank after --one, but the second after --overwrite.
    if first.exists() and (saved := _read_reference(first, test.tensors)) != banks[1]:
        banks[0] = saved
    return banks


def _is_under_test(test: CrashTest, path: Path) -> bool:
    checked = [test.path(bank) for bank in test.saved_banks]
    return path.exists() and any(
        os.path.exists(other) and path.samefile(other) for other in checked
    )


def _regenerated(tensors: int) -> list[Digests]:
    banks: list[Digests] = [{}, {}]
    for index, bank, tensor in _draw(tensors):
        banks[bank][index] = _digest(tensor)
    return banks


def _read_reference(path: Path, tensors: int) -> Digests:
    try:
        digests = _read(path)
        # The same cut may have zeroed the reference too, and torch.load would not notice.
        if not _checksums_hold(path):
            raise _UnreadableError("fails its checksums")
        if missing := [index for index in range(tensors) if digests.get(index) is None]:
            raise _UnreadableError(f"lacks tensors {_listed([*missing])}")
    except _UnreadableError as error:
        raise BadInputError(
            f"The reference {path} {error}. Move {_REFERENCE}/ away to check against the seed."
        ) from None
    return {index: digests[index] for index in range(tensors)}


def _checksums_hold(path: Path) -> bool:
    """Files from before torch 1.6 are not archives, and have none."""
    try:
        with zipfile.ZipFile(path) as archive:
            return archive.testzip() is None
    except zipfile.BadZipFile:
        return not zipfile.is_zipfile(path)
