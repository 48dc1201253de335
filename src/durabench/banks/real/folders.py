"""Chooses the parts that make up the one checkpoint in a folder.

A folder often holds more than one save wrote: the same weights in a second format, or the saves of
earlier steps. Copies are left out and reported. Where nothing says which save is meant, it is refused.
"""

import re
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path

from durabench.banks.real.likeness import Naming, copies_among, hold_the_same_tensors
from durabench.banks.real.parts import Part, is_training_state, parts_among, unknown_among
from durabench.banks.real.problems import listed, reading
from durabench.banks.real.stored import Contents
from durabench.records.errors import BadInputError

#: How many levels of folders are searched below the one that was given.
_DEPTH = 4
#: A folder with one of these files is one save, of a Diffusers pipeline or by Accelerate.
_MARKS_OF_ONE_SAVE = ("model_index.json", "random_states_0.pkl")


@dataclass
class Choice:
    """The parts to read, each with a prefix for its tensors' names, and what is left out."""

    parts: list[tuple[Part, str]] = field(default_factory=list)
    left_out: list[Path] = field(default_factory=list)
    #: Files that are not named as any format that is read here. Most are small, as config.json is.
    unknown: list[Path] = field(default_factory=list)


def _by_number(path: Path) -> list[str | int]:
    """Return a key that sorts checkpoint-1000 after checkpoint-500."""
    pieces = re.split(r"([0-9]+)", path.name)
    return [int(piece) if place % 2 else piece for place, piece in enumerate(pieces)]


def _several(folder: Path, paths: list[Path]) -> BadInputError:
    paths = sorted(paths, key=_by_number)
    names = listed(path.name for path in paths)
    return BadInputError(
        f"{folder} holds several checkpoints: {names}. Give one of them, such as {paths[-1]}."
    )


def _is_one_save(folder: Path) -> bool:
    return any((folder / name).exists() for name in _MARKS_OF_ONE_SAVE)


def _without_copies(weights: list[Part]) -> list[Part]:
    """Prefer safetensors to pickles, an index to loose files, and model.bin to model.fp16.bin."""
    best = [part for part in weights if part.is_safetensors] or weights
    best = [part for part in best if part.is_index] or best
    words = {part: part.words for part in best}
    best = [part for part in best if not any(other < words[part] for other in words.values())]
    copies = copies_among(list(set(weights) - set(best)), best)
    return [part for part in weights if part not in copies]


def _choose_below(folders: list[Path], depth: int, visited: set[Path]) -> dict[Path, Choice]:
    below = {}
    for folder in folders if depth else []:
        if (
            folder.resolve() not in visited
            and (choice := _choose(folder, depth - 1, visited)).parts
        ):
            below[folder] = choice
    return below


def _looks_used(folder: Path) -> bool:
    """Say whether a folder that will not be read has tensors in it, so that the user is told."""
    try:
        return bool(_choose(folder, 1, set()).parts)
    except BadInputError:
        return True


def _choose(folder: Path, depth: int, visited: set[Path]) -> Choice:
    visited.add(folder.resolve())
    # In Hugging Face's cache, this file names the snapshot that a model's name stands for.
    if (main := folder / "refs" / "main").is_file() and (folder / "snapshots").is_dir():
        folder = folder / "snapshots" / main.read_text().strip()
    with reading(folder):
        entries = sorted(folder.iterdir())
    files = [entry for entry in entries if not entry.is_dir()]
    parts = parts_among(files)
    weights = _without_copies([part for part in parts if not is_training_state(part.path)])
    choice = Choice(unknown=unknown_among(files))
    for part in parts:
        if is_training_state(part.path):
            choice.parts.append((part, part.path.stem))
        elif part in weights:
            choice.parts.append((part, ""))
        else:
            choice.left_out.append(part.path)
    folders = [entry for entry in entries if entry.is_dir() and not entry.name.startswith(".")]
    if weights:
        # Beside weights, other folders are earlier checkpoints or exports, as in Trainer's output.
        others = [entry for entry in folders if not is_training_state(entry)]
        choice.left_out += filter(_looks_used, others if depth else [])
        folders = [entry for entry in folders if is_training_state(entry)]
    below = _choose_below(folders, depth, visited)
    namings = {entry: Naming.of(entry) for entry in below}
    distinct = set(namings.values())
    saves = [
        e for e, own in namings.items() if own.whole or any(map(own.differs_in_step, distinct))
    ]
    if len(saves) > 1 and not _is_one_save(folder):
        raise _several(folder, saves)
    for entry, inner in below.items():
        outer = entry.name if len(below) > 1 or parts else ""
        choice.parts += [(part, ".".join(filter(None, (outer, own)))) for part, own in inner.parts]
        choice.left_out += inner.left_out
        choice.unknown += inner.unknown
    return choice


def choose(path: Path) -> Choice:
    if path.is_dir():
        return _choose(path, _DEPTH, set())
    return Choice([(Part(path, alone=True), "")])


def read_chosen(choice: Choice) -> Contents:
    """Read the parts. Two files of one folder that hold mostly the same tensors are two checkpoints."""
    contents = Contents()
    # A folder may hold thousands of pieces of one save. Those share a naming, and so are one entry.
    earlier: dict[Path, dict[Naming, list[Contents]]] = defaultdict(dict)
    for part, prefix in choice.parts:
        found, naming, folder = part.read(), Naming.of(part.path), part.path.parent
        contents.add(found, prefix)
        rivals = filter(naming.may_be_another_save_than, earlier[folder])
        held = (other for rival in rivals for other in earlier[folder][rival])
        if not _is_one_save(folder) and any(hold_the_same_tensors(found, other) for other in held):
            raise _several(folder, _with_its_rivals(part.path, choice))
        earlier[folder].setdefault(naming, []).append(found)
    return contents


def _with_its_rivals(path: Path, choice: Choice) -> list[Path]:
    """Return a file, and those beside it whose names say that they may be other saves."""
    naming = Naming.of(path)
    beside = (part.path for part, _ in choice.parts if part.path.parent == path.parent)
    return [p for p in beside if p == path or naming.may_be_another_save_than(Naming.of(p))]
