"""Pickles a large numpy array without a copy of its elements.

In pickle protocol 2, numpy copies the elements into ``bytes``, which pickle then spells as text.
That is slow, and takes several times the array's size. Here the array is pickled by the same calls
as numpy would use, but with ``Elements`` in the place of those bytes. The writer later puts the
elements there, straight from the array's memory.
"""

import copyreg
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from durabench.checkpoint.format.tensor_pickles import PROTOCOL
from durabench.checkpoint.io.pieces import pieces

#: A smaller array, such as a random generator's state, is pickled exactly as by ``torch.save``.
LARGE_ARRAY_BYTES = 16 << 10


@dataclass(frozen=True, eq=False)
class Elements:
    """The bytes that numpy would have pickled: those of ``array``, in row-major order."""

    array: NDArray[Any]

    def runs(self) -> Iterator[NDArray[Any]]:
        """Yield the bytes as contiguous arrays, which are small copies if the array has gaps."""
        if self.array.flags.c_contiguous:
            yield self.array
        else:
            yield from map(np.ascontiguousarray, pieces(_opaque(self.array)))

    def copy_to(self, target: memoryview) -> None:
        source = _opaque(self.array)
        np.copyto(np.ndarray(source.shape, source.dtype, target), source)


def reduce(array: NDArray[Any]) -> Any:
    """Return what pickle should save for the array, or ``NotImplemented`` to leave it to numpy."""
    kind, plain = type(array), np.ndarray.view(array, np.ndarray)
    if plain.nbytes < LARGE_ARRAY_BYTES or kind in copyreg.dispatch_table:
        return NotImplemented
    if (kind.__reduce__, kind.__reduce_ex__) != (np.ndarray.__reduce__, np.ndarray.__reduce_ex__):
        return _reduce_its_own_way(array)
    reduced: Any = np.empty(0, plain.dtype).__reduce__()
    rebuild, (_, *arguments), (version, *_, no_elements) = reduced
    if not isinstance(no_elements, bytes):
        # The elements are Python objects, or strings of any length.
        return NotImplemented
    by_column = plain.flags.fnc
    elements = Elements(plain.T if by_column else plain)
    return rebuild, (kind, *arguments), (version, plain.shape, plain.dtype, by_column, elements)


def _reduce_its_own_way(array: NDArray[Any]) -> Any:
    """Let a subclass such as ``MaskedArray`` make its copy, and only spare it the spelling as text."""
    reduced = array.__reduce_ex__(PROTOCOL)
    return _with_elements(reduced) if isinstance(reduced, tuple) else reduced


def _with_elements(value: Any) -> Any:
    if type(value) is tuple:
        return tuple(map(_with_elements, value))
    if type(value) is bytes and len(value) >= LARGE_ARRAY_BYTES:
        return Elements(np.frombuffer(value, np.uint8))
    return value


def _opaque(array: NDArray[Any]) -> NDArray[Any]:
    """Return a view whose elements are copied whole. A copy by fields would skip their padding."""
    return array.view((np.void, array.itemsize)) if array.dtype.names else array
