"""The two banks of the crash test, and the files in which they are saved."""

import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
import xxhash

from durabench.records.errors import BadInputError
from durabench.records.sizes import format_size
from durabench.system.machine import available_memory_bytes

_SEED = 2
_SHAPE = torch.Size((256, 3, 224, 224))

FIRST_FILE, SECOND_FILE = "model.chk", "model_new.chk"
TENSOR_BYTES = _SHAPE.numel() * torch.float32.itemsize
#: While ``draw`` makes a tensor, its caller still holds the one before.
TENSORS_HELD_BY_DRAW = 2

#: Prints one line for the user.
Say = Callable[[str], object]


@dataclass(frozen=True)
class CrashTest:
    """The flags that the save and the check must have in common."""

    #: The directory as the user typed it, because paths are printed that way.
    directory: str
    tensors: int
    #: Save only the first bank.
    one: bool = False
    #: Save the second bank over the first.
    overwrite: bool = False

    def __post_init__(self) -> None:
        if self.tensors < 1:
            raise BadInputError(f"A bank cannot have {self.tensors} tensors. Try --num_tensors 3.")

    def path(self, bank: int) -> str:
        """Return the file in which bank 0 or bank 1 is saved."""
        name = SECOND_FILE if bank and not self.overwrite else FIRST_FILE
        return os.path.join(self.directory, name)

    @property
    def saved_banks(self) -> range:
        return range(1 if self.one else 2)


def draw(tensors: int) -> Iterator[tuple[int, int, torch.Tensor]]:
    """Yield each tensor of both banks, after its index and the number of its bank.

    The banks take turns with one generator, so even the first alone needs the second to be drawn.
    """
    generator = torch.Generator().manual_seed(_SEED)
    for index in range(tensors):
        for bank in (0, 1):
            yield index, bank, torch.randn(_SHAPE, generator=generator)


def require_memory(test: CrashTest, tensors_held: int) -> None:
    """Raise ``BadInputError`` unless this many tensors fit in memory at once."""
    needed_bytes, free = tensors_held * TENSOR_BYTES, available_memory_bytes()
    if needed_bytes > free:
        raise BadInputError(
            f"--num_tensors {test.tensors} needs {format_size(needed_bytes)} of memory, and "
            f"{format_size(free)} is free. Ask for fewer tensors."
        )


def digest(value: object) -> bytes | None:
    """Return a hash of a tensor's bits, or ``None`` for a value that no bank could hold."""
    if not isinstance(value, torch.Tensor) or value.is_meta or value.layout != torch.strided:
        return None
    if value.dtype != torch.float32 or value.shape != _SHAPE:
        return None
    return xxhash.xxh3_128_digest(value.detach().contiguous().numpy().data)
