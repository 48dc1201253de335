"""``durabench.save_safetensors``, which writes a safetensors file and returns once it is durable."""

from collections.abc import Mapping
from functools import partial

import torch
from torch import Tensor

from durabench.checkpoint.files import StrPath
from durabench.checkpoint.format.safetensors_layout import Layout, lay_out
from durabench.checkpoint.io import outputs
from durabench.checkpoint.io.pieces import pieces
from durabench.checkpoint.io.stream import ChunkStream
from durabench.checkpoint.runtime.collector import collector_paused
from durabench.checkpoint.writer import write_stream
from durabench.phases import Phase, timed

_INTEGERS_BY_SIZE = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def save_safetensors(
    tensors: Mapping[str, Tensor], filename: StrPath, metadata: Mapping[str, str] | None = None
) -> None:
    """Save what ``safetensors.torch.save_file`` would, and return once it is on stable storage.

    A crash or an error leaves the old file or the new one, whole. The tensors need not be
    contiguous. The format has no checksums, so later damage to the file can go unseen.
    """
    output, phases_s = outputs.at_path(filename), dict[str, float]()
    with timed(phases_s, Phase.SERIALIZE), collector_paused():
        layout = lay_out(tensors, metadata)
    write_stream(output, layout.size_bytes, partial(_put, layout), phases_s)


def _put(layout: Layout, stream: ChunkStream) -> None:
    stream.put(layout.header)
    for tensor in layout.tensors:
        if tensor.is_contiguous() and not (tensor.is_conj() or tensor.is_neg()):
            stream.put_tensor(tensor)
            continue
        for piece in pieces(tensor.detach()):
            # Torch cannot copy every dtype, but it can copy integers of the same size.
            values = piece.resolve_conj().resolve_neg()
            stream.put_tensor(values.view(_INTEGERS_BY_SIZE[tensor.itemsize]).contiguous())
