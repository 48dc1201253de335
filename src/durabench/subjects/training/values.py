"""Reads the training state in a script's files, and says how two last checkpoints differ.

The state is every tensor and array, and the plain values of optimizers, schedulers and random
generators. Other plain values are left out, since times, paths and counts of restarts are among them.
Each value is kept as a digest of its bits, and no pickle is ever run.
"""

import os
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path, PurePath
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from durabench.banks.real.distributed import DATA_SUFFIX, is_metadata, read_distributed
from durabench.banks.real.files import is_foreign, read_file
from durabench.banks.real.naming import named_plain_values
from durabench.banks.real.pickled import PickledTensors
from durabench.banks.real.problems import reading
from durabench.banks.real.stored import Contents
from durabench.records.errors import BadInputError

#: The digest of each value in one file, by its name.
Values = Mapping[str, int]
#: Several files, by their paths from the script's folder.
Files = Mapping[str, Values]

_TEMPORARY = re.compile(r"^\.|(^|[._-])(tmp|temp|part|partial|staging)([._-]|$)|^tmp\w{8}$")
_STATE_NAME = re.compile(r"optim|(^|[._])opt[._]|param_groups|sched|scaler|rng|random", re.I)
#: Lightning counts restarts under "loops", and names some values after absolute paths.
_BOOKKEEPING = re.compile(r"^loops\.|(^|\.)/")
#: Python's random generator has this many words of state, and is known by that under any name.
_RANDOM_WORDS = 625


def digest_of(array: NDArray[Any]) -> int:
    return xxhash.xxh3_64_intdigest(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)


def candidates_in(directory: Path, pattern: str = "") -> Iterator[str]:
    """Yield the files that may belong to a checkpoint, and that fit the pattern if there is one.

    A file fits if it does itself, or if a folder above it does. A hidden or temporary name is left out
    unless the pattern spells it out.
    """
    spelt_out = PurePath(pattern).parts
    for parent, _, names in os.walk(directory):
        for name in names:
            path = PurePath(parent, name).relative_to(directory)
            parts = path.parent.parts if is_metadata(Path(name)) else path.parts
            if any(_TEMPORARY.search(part) for part in parts if part not in spelt_out):
                continue
            if not pattern or any(each.match(pattern) for each in (path, *path.parents)):
                yield str(path)


def _contents_of(path: Path) -> Contents:
    if is_metadata(path):
        return read_distributed(path)
    if path.suffix == DATA_SUFFIX:
        return Contents()
    if not is_foreign(path):
        return read_file(path)
    if path.suffix not in (".pkl", ".pickle"):
        return Contents()
    with reading(path), path.open("rb") as file:
        return PickledTensors(file).contents({})


def values_in(path: Path) -> Values:
    """Return the state in one file. A log has none, and nor has a file that is cut short."""
    with suppress(BadInputError), reading(path):
        contents, values = _contents_of(path), {}
        for tensor in contents.tensors:
            pieces = sorted(tensor.pieces(), key=lambda p: p[0]) if tensor.size_bytes else []
            digests = [digest_of(array) for _, array in pieces]
            whole = len(digests) == 1
            values[tensor.name] = digests[0] if whole else digest_of(np.array(digests, np.uint64))
        for prefix, root in contents.pickles:
            for name, value in named_plain_values(root, prefix):
                if _is_state(f"{path.stem}.{name}", value):
                    text = f"{values.get(name)} {value!r}"
                    values[name] = xxhash.xxh3_64_intdigest(text.encode())
        return {name: digest for name, digest in values.items() if not _BOOKKEEPING.search(name)}
    return {}


def _is_state(name: str, value: object) -> bool:
    if isinstance(value, str) and os.path.isabs(value):
        return False
    is_random_state = isinstance(value, tuple) and len(value) == _RANDOM_WORDS
    return is_random_state or bool(_STATE_NAME.search(name))


def difference(expected: Files, directory: Path, pattern: str = "") -> str:
    """Say what the directory lacks of a checkpoint, or return "" if it has all of it.

    Names may hold a time or a version, so a file's equal may have any name. But files that lay in one
    folder must have their equals in one folder, or an older checkpoint could fill a gap in the last.
    """
    found = {name: values_in(directory / name) for name in candidates_in(directory, pattern)}
    folders = _by_folder(found).values()
    for files in _by_folder(expected).values():
        if any(all(values in other.values() for values in files.values()) for other in folders):
            continue
        name = next((name for name in files if found.get(name) != files[name]), "")
        return _in_words(name, files[name], found)
    return ""


def _by_folder(files: Files) -> dict[str, dict[str, Values]]:
    folders: dict[str, dict[str, Values]] = defaultdict(dict)
    for name, values in sorted(files.items()):
        folders[os.path.dirname(name)][name] = values
    return folders


def _in_words(name: str, expected: Values, found: Files) -> str:
    if name not in found:
        return f"{name} is missing, and no other file has its values"
    if not (values := found[name]):
        return f"{name} cannot be read"
    names = dict.fromkeys([*expected, *values])
    differing = [each for each in names if expected.get(each) != values.get(each)]
    # The first is often a weight, and the last a random state, which may be what changed the weight.
    examples = " and ".join(dict.fromkeys([differing[0], differing[-1]]))
    return f"{name} differs in {len(differing)} of its {len(names)} values, such as {examples}"
