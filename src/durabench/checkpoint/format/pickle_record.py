"""Writes and reads ``data.pkl``, the record with the pickle, when large arrays lie inside it.

Each array's elements are one ``BINBYTES8`` instruction, which any unpickler reads as ``bytes``. They
cannot be a record of their own, like a tensor's, because ``torch.load`` would then move them to its
``map_location``. A second record, the index, says where they lie, so that a load can read them
straight into the memory that the arrays will use.
"""

import pickle
import struct
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from numpy.typing import NDArray
from zlib_ng.zlib_ng import crc32

from durabench.checkpoint.format.array_pickles import Elements
from durabench.checkpoint.format.extraction import Extractor
from durabench.checkpoint.format.record_reads import Scatter
from durabench.checkpoint.io import memory
from durabench.checkpoint.io.stream import ChunkStream
from durabench.checkpoint.runtime.gil_pacing import GilPacer

NAME = "data.pkl"
INDEX_NAME = ".array_index"

#: The index is pairs of numbers: the pickle's size and CRC, and then each array's offset and size.
_PAIR = struct.Struct("<2Q")
_INSTRUCTION = struct.Struct("<cQ")
#: A background save copies this much at a time, with the GIL held.
_PACED_BYTES = 8 << 20


@dataclass(frozen=True)
class PickleToWrite:
    """A pickle in ``parts``, with the elements of one array between each part and the next."""

    #: The length of all the parts together.
    code_bytes: int
    #: It is called once, when the parts are first needed.
    make_parts: Callable[[], Sequence[bytes]]
    arrays: Sequence[Elements]

    @cached_property
    def parts(self) -> Sequence[bytes]:
        return self.make_parts()

    @property
    def size_bytes(self) -> int:
        return self.code_bytes + sum(_INSTRUCTION.size + each.array.nbytes for each in self.arrays)

    def put(self, stream: ChunkStream) -> int:
        """Put the pickle straight from the live arrays, and return its CRC."""
        crc = 0
        for run in self._runs():
            if isinstance(run, bytes):
                stream.put(run)
                crc = crc32(run, crc)
            else:
                crc = stream.put_memory(run.ctypes.data, run.nbytes, crc)
        return crc

    def put_paced(self, stream: ChunkStream, pacer: GilPacer) -> int:
        """Work like ``put`` for a snapshot's flat copies of the arrays, and give way to training."""
        views = (memoryview(run) if isinstance(run, bytes) else run.data for run in self._runs())
        slices = (
            view[start : start + _PACED_BYTES]
            for view in views
            for start in range(0, len(view), _PACED_BYTES)
        )
        crc = 0
        for data in pacer.paced(slices):
            stream.put(data)
            crc = pacer.crc32(data, crc)
        return crc

    def _runs(self) -> Iterator[bytes | NDArray[Any]]:
        for part, elements in zip(self.parts[:-1], self.arrays, strict=True):
            yield part + _INSTRUCTION.pack(pickle.BINBYTES8, elements.array.nbytes)
            yield from elements.runs()
        yield self.parts[-1]

    def index(self, crc: int) -> bytes:
        pairs, offset = [(self.size_bytes, crc)], 0
        for part, elements in zip(self.parts, self.arrays, strict=False):
            offset += len(part) + _INSTRUCTION.size
            pairs.append((offset, elements.array.nbytes))
            offset += elements.array.nbytes
        return b"".join(_PAIR.pack(*pair) for pair in pairs)

    @property
    def index_bytes(self) -> int:
        return _PAIR.size * (1 + len(self.arrays))


@dataclass(frozen=True)
class LoadedPickle:
    """A pickle in which the persistent ID ``("storage", n)`` stands for ``elements[n]``."""

    code: bytes
    elements: Sequence[bytes] = field(default=(), repr=False)

    def copy(self) -> "LoadedPickle":
        """Return one for a second unpickling, since numpy's arrays use these very bytes as memory."""
        return LoadedPickle(self.code, [memoryview(each).tobytes() for each in self.elements])


def read(extractor: Extractor) -> LoadedPickle:
    """Return the checkpoint's pickle, verified."""
    if not (spans := _spans(extractor)):
        return LoadedPickle(extractor.read(NAME))
    ends = [0, *(offset + size_bytes for offset, size_bytes in spans)]
    starts = [*(offset for offset, _ in spans), extractor.entries[NAME].size_bytes]
    parts = [bytearray(start - end) for end, start in zip(ends, starts, strict=True)]
    targets = [(end, memory.address_of(part)) for end, part in zip(ends, parts, strict=True)]
    elements = []
    for offset, size_bytes in spans:
        data, address = memory.new_bytes(size_bytes)
        memory.prefer_huge_pages(address, size_bytes)
        elements.append(data)
        targets.append((offset, address))
    extractor.read_to(NAME, Scatter(targets))
    for number, (part, data) in enumerate(zip(parts, elements, strict=False)):
        if not part.endswith(_INSTRUCTION.pack(pickle.BINBYTES8, len(data))):
            raise extractor.damage(f"its record {INDEX_NAME} does not match its pickle")
        part[-_INSTRUCTION.size :] = _reference(number)
    return LoadedPickle(b"".join(parts), elements)


def _reference(number: int) -> bytes:
    # With weights_only, torch 2.6 takes no persistent ID but a tuple that starts with this word.
    word = pickle.BINUNICODE + struct.pack("<I", len(b"storage")) + b"storage"
    return word + pickle.BININT + struct.pack("<i", number) + pickle.TUPLE2 + pickle.BINPERSID


def _spans(extractor: Extractor) -> list[tuple[int, int]]:
    """Return the offset and size of each array in the pickle, or none if no index describes it."""
    if INDEX_NAME not in extractor.entries or NAME not in extractor.entries:
        return []
    index, entry = extractor.read(INDEX_NAME), extractor.entries[NAME]
    # A tool that rewrites the pickle knows nothing of the index, and leaves a stale one.
    if len(index) % _PAIR.size or not index.startswith(_PAIR.pack(entry.size_bytes, entry.crc)):
        return []
    spans, end = list(_PAIR.iter_unpack(index[_PAIR.size :])), 0
    for offset, size_bytes in spans:
        if not end < offset < offset + size_bytes < entry.size_bytes:
            raise extractor.damage(f"its record {INDEX_NAME} is impossible")
        end = offset + size_bytes
    return spans
