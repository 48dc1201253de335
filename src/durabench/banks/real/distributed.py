"""Reads a folder that ``torch.distributed.checkpoint`` wrote.

Its ``.metadata`` is a pickle that lists each tensor's chunks, and where they are in the ``.distcp``
files. Each chunk is the output of a ``torch.save``. So is each value that is not a tensor.
"""

from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from durabench.banks.real.inert import Inert, InertUnpickler
from durabench.banks.real.pickled import dtype_of
from durabench.banks.real.problems import reading
from durabench.banks.real.spans import Span
from durabench.banks.real.stored import Contents, Piece, StoredTensor
from durabench.banks.real.torch_files import ZIP_MAGIC, read_zip
from durabench.records.errors import BadInputError

METADATA = ".metadata"
DATA_SUFFIX = ".distcp"

#: The index of a chunk's first element in the whole tensor, and where the chunk is stored.
_Chunk = tuple[tuple[int, ...], Span]


def _size(pickled: Inert | None) -> tuple[int, ...]:
    return tuple(pickled.arguments[0]) if pickled else ()


def _pieces(chunks: list[_Chunk]) -> Iterator[Piece]:
    for corner, span in chunks:
        with reading(span.path):
            (tensor,) = read_zip(span).tensors
        if tensor.size_bytes:
            yield from ((corner, array) for _, array in tensor.pieces())


def _checked_size(path: Path, spans: list[Span]) -> int:
    """Return the size of a data file, having checked that it has room for all of its chunks."""
    with reading(path):
        file = Span.of(path)
        file.part(0, max(span.start + span.length for span in spans))
        with spans[0].open() as first:
            if first.read(len(ZIP_MAGIC)) != ZIP_MAGIC:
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
            if not entry.origin.endswith(".TensorStorageMetadata"):
                other_values += [(name, span) for _, span in chunks[name]]
                continue
            dtype, shape = dtype_of(entry.state["properties"].state[0]), _size(entry.state["size"])
            pieces = partial(_pieces, chunks[name])
            contents.tensors.append(StoredTensor(name, dtype, shape, pieces))
    contents.file_bytes = sum(_checked_size(path, spans) for path, spans in by_file.items())
    for name, span in other_values:
        with reading(span.path):
            contents.add(read_zip(span), name)
    return contents
