"""Tells whether two files or folders are pieces of one save, copies of each other, or two saves."""

import math
import re
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from durabench.banks.real.parts import Part, is_training_state
from durabench.banks.real.stored import Contents
from durabench.records.errors import BadInputError

#: A number that counts the pieces of one save. Each piece has the same tensor names as the others.
_PIECE_NUMBER = re.compile(
    r"(?<![a-z])(?<!lora[-_])(mp_rank_\d+_(?=\d)|rank|shard|layer|expert|stage|part|consolidated"
    r"|rng_state|^__|(?<=\d-)model)[-_.]?\d+"
)
_NUMBER = re.compile(r"\d+")


class Naming(NamedTuple):
    """What the name of a file or folder says about it. All the pieces of one save have the same."""

    #: It could be a checkpoint by itself: it is neither training state nor one rank's or layer's part.
    whole: bool
    #: The name without any number, and without only the numbers that count a save's pieces.
    series: str
    save: str

    @classmethod
    def of(cls, path: Path) -> "Naming":
        name = path.name.lower()
        whole = not (is_training_state(path) or _PIECE_NUMBER.search(name))
        return cls(whole, _NUMBER.sub("", name), _PIECE_NUMBER.sub("", name))

    def differs_in_step(self, other: "Naming") -> bool:
        return self.series == other.series and self.save != other.save

    def may_be_another_save_than(self, other: "Naming") -> bool:
        return (self.whole and other.whole) or self.differs_in_step(other)


def hold_the_same_tensors(one: Contents, other: Contents) -> bool:
    """Say whether most tensors of the smaller are in the other too, by name and shape."""
    first, second = ({(t.name, t.shape) for t in found.tensors} for found in (one, other))
    return 2 * len(first & second) > min(len(first), len(second))


def copies_among(parts: Sequence[Part], preferred: Sequence[Part]) -> set[Part]:
    """Return the parts most of whose weights the preferred ones hold too, in any dtype, by any name.

    A part that cannot be read is taken for a copy, since a download often fetches only one format.
    """
    readable = {}
    for part in parts:
        with suppress(BadInputError):
            readable[part] = _shapes([part])
    held = _shapes(preferred if readable else [])
    distinct = {
        part for part, own in readable.items() if 2 * _elements(own & held) < _elements(own)
    }
    return set(parts) - distinct


def _shapes(parts: Sequence[Part]) -> Counter[tuple[int, ...]]:
    return Counter(tensor.shape for part in parts for tensor in part.read().tensors)


def _elements(shapes: Counter[tuple[int, ...]]) -> int:
    return sum(math.prod(shape) * count for shape, count in shapes.items())
