"""Reads a folder that ``torch.distributed.checkpoint`` wrote.

Its ``.metadata`` is a pickle that lists each tensor's chunks, and where they are in the ``.distcp``
files. Each chunk is the output of a ``torch.save``. So is each value that is not a tensor.
A save with ``use_collectives=False`` has one such list for each rank, as in ``__0.metadata``.
"""

import math
import re
from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from durabench.banks.real.inert import Inert, InertUnpickler
from durabench.banks.real.pickled import dtype_of
from durabench.banks.real.problems import reading
from durabench.banks.real.spans import Span
from durabench.banks.real.stored import Contents, Piece, StoredTensor
from durabench.banks.real.torch_files import read_zip
from durabench.checkpoint.format.archive import LOCAL_SIGNATURE
from durabench.records.errors import BadInputError

METADATA = ".metadata"
DATA_SUFFIX = ".distcp"
_METADATA_NAME = re.compile(r"(__\d+)?\.metadata")

#: The index of a chunk's first element in the whole tensor, and where the chunk is stored.
_Chunk = tuple[tuple[int, ...], Span]


def is_metadata(path: Path) -> bool:
    return bool(_METADATA_NAME.fullmatch(path.name))


def _size(pickled: Inert | None) -> tuple[int, ...]:
    return tuple(pickled.arguments[0]) if pickled else ()


def _pieces(chunks: list[_Chunk]) -> Iterator[Piece]:
    for corner, span in chunks:
        with reading(span.path):
            (tensor,) = read_zip(span).tensors
        if tensor.size_bytes:
            yield from ((corner, array) for _, array in tensor.pieces())


def _tensors(name: str, entry: Inert, chunks: list[_Chunk]) -> list[StoredTensor]:
    """Return the whole tensor or, if its chunks are only one rank's share of it, each chunk."""
    dtype, shape = dtype_of(entry.state["properties"].state[0]), _size(entry.state["size"])
    listed = [(_size(c.state["offsets"]), _size(c.state["sizes"])) for c in entry.state["chunks"]]
    # A rank with no rows of the tensor has an empty chunk, whose corner may be another chunk's too.
    shapes = {corner: lengths for corner, lengths in listed if math.prod(lengths)}
    if sum(map(math.prod, shapes.values())) == math.prod(shape):
        return [StoredTensor(name, dtype, shape, partial(_pieces, chunks))]
    origin = (0,) * len(shape)
    return [
        StoredTensor(name, dtype, shapes[corner], partial(_pieces, [(origin, span)]))
        for corner, span in chunks
        if corner in shapes
    ]


def _checked_size(path: Path, spans: list[Span]) -> int:
    """Return the size of a data file, having checked that it has room for all of its chunks."""
    with reading(path):
        file = Span.of(path)
        file.part(0, max(span.start + span.length for span in spans))
        with spans[0].open() as first:
            if first.read(len(LOCAL_SIGNATURE)) != LOCAL_SIGNATURE:
                raise BadInputError("it is damaged, compressed, or not in torch.save's format")
    return file.length


def read_distributed(metadata: Path) -> Contents:
    chunks: dict[str, list[_Chunk]] = defaultdict(list)
    by_file: dict[Path, list[Span]] = defaultdict(list)
    contents, other_values = Contents(), []
    with reading(metadata), metadata.open("rb") as file:
        state = InertUnpickler(file).load().state
        for index, place in state["storage_data"].items():
            where = place.state
            span = Span(metadata.parent / where["relative_path"], where["offset"], where["length"])
            chunks[index.state["fqn"]].append((_size(index.state.get("offset")), span))
            by_file[span.path].append(span)
        for name, entry in state["state_dict_metadata"].items():
            if entry.origin.endswith(".TensorStorageMetadata"):
                contents.tensors += _tensors(name, entry, chunks[name])
            else:
                other_values += [(name, span) for _, span in chunks[name]]
    contents.file_bytes = sum(_checked_size(path, spans) for path, spans in by_file.items())
    for name, span in other_values:
        with reading(span.path):
            contents.add(read_zip(span), name)
    return contents
