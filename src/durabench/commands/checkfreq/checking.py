"""The second half of the crash test, which compares the saved files with the banks.

The banks are read from a reference run if there is one, and are otherwise drawn again from the seed.
Tensors are compared by their digests, so only one file is in memory at a time.
"""

import os
import zipfile
from pathlib import Path

import torch

from durabench.commands.checkfreq.banks import (
    FIRST_FILE,
    SECOND_FILE,
    TENSORS_HELD_BY_DRAW,
    CrashTest,
    Say,
    digest,
    draw,
    require_memory,
)
from durabench.records.errors import BadInputError
from durabench.system.processes.children import describe

_REFERENCE = Path("chk-compare")
_BANK_NAMES = ("the first bank", "the second bank")
_MOST_LISTED_KEYS, _MOST_KEY_CHARACTERS = 8, 40

#: For each key in a file, the digest of its tensor, or ``None`` for a value that no bank could hold.
Digests = dict[object, bytes | None]


class _UnreadableError(Exception):
    """A file holds no bank. The message completes a sentence that starts with the file's name."""


def check(test: CrashTest, say: Say, warn: Say) -> list[str]:
    """Print how each tensor compares, and return a sentence for each file that is not a whole bank."""
    require_memory(test, test.tensors + TENSORS_HELD_BY_DRAW)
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
    """Say how a file differs from the ``possible`` banks, to follow the file's name in a sentence."""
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
    shown = [repr(key)[:_MOST_KEY_CHARACTERS] for key in keys[:_MOST_LISTED_KEYS]]
    if len(keys) > _MOST_LISTED_KEYS:
        shown.append("...")
    return ", ".join(shown)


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
    return {key: digest(value) for key, value in state.items()}


def _references(test: CrashTest, warn: Say) -> list[Digests]:
    """Return the digests of both banks.

    A reference run is preferred to the seed, because another machine may draw other numbers from it.
    """
    first, second = _REFERENCE / FIRST_FILE, _REFERENCE / SECOND_FILE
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
    for index, bank, tensor in draw(tensors):
        banks[bank][index] = digest(tensor)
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
    """Verify a file's zip checksums. A file from before torch 1.6 is not a zip, and so passes."""
    try:
        with zipfile.ZipFile(path) as archive:
            return archive.testzip() is None
    except zipfile.BadZipFile:
        return not zipfile.is_zipfile(path)
