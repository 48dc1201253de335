"""Tells whether two files or folders are pieces of one save, copies of each other, or two saves."""

import math
import re
from collections import Counter
from collections.abc import Iterable
from pathlib import Path

from durabench.banks.real.parts import Part, is_training_state
from durabench.banks.real.stored import Contents
from durabench.records.errors import BadInputError

#: A number that counts the pieces of one save. Each piece has the same tensor names as the others.
_PIECE_NUMBER = re.compile(
    r"(?<![a-z])(?<!lora[-_])(mp_rank_\d+_(?=\d)|rank|shard|layer|expert|stage|part|consolidated"
    r"|rng_state|^__|(?<=\d-)model)[-_.]?\d+"
)
_NUMBER = re.compile(r"\d+")


def is_piece(path: Path) -> bool:
    """Say whether a name is that of one rank's or one layer's part of a save."""
    return bool(_PIECE_NUMBER.search(path.name.lower()))


def differ_in_step(one: Path, other: Path) -> bool:
    """Say whether two names differ only in numbers, of which one does not count a save's pieces."""
    names = one.name.lower(), other.name.lower()
    return len({_NUMBER.sub("", name) for name in names}) == 1 and (
        len({_PIECE_NUMBER.sub("", name) for name in names}) == 2
    )


def is_whole_save(path: Path) -> bool:
    """Say whether a file or folder could be a checkpoint by itself, going by its name."""
    return not (is_training_state(path) or is_piece(path))


def hold_the_same_tensors(one: Contents, other: Contents) -> bool:
    """Say whether most tensors of the smaller are in the other too, by name and shape."""
    first, second = ({(t.name, t.shape) for t in found.tensors} for found in (one, other))
    return 2 * len(first & second) > min(len(first), len(second))


def is_copy(part: Part, preferred: Iterable[Part]) -> bool:
    """Say whether the preferred parts hold most of this one's weights, in any dtype and by any name.

    A part that cannot be read is taken for a copy, since a download often fetches only one format.
    """
    try:
        shapes = Counter(tensor.shape for tensor in part.read().tensors)
    except BadInputError:
        return True
    held = Counter(tensor.shape for other in preferred for tensor in other.read().tensors)
    return 2 * _elements(shapes & held) >= _elements(shapes)


def _elements(shapes: Counter[tuple[int, ...]]) -> int:
    return sum(math.prod(shape) * count for shape, count in shapes.items())
