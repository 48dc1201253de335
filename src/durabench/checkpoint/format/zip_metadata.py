"""Reads the small records that say what a zip holds, and refuses the zips that torch does."""

import re
import sys
from typing import BinaryIO

import torch
from torch.serialization import LoadEndianness, get_default_load_endianness

from durabench.checkpoint.format import kinds
from durabench.checkpoint.format.extraction import Extractor

_STORAGE = re.compile(r"data/[0-9]+")
#: Every ``torch.save`` since torch 1.6 has written this version.
_USUAL_VERSION = b"3\n"


def check_readable(extractor: Extractor, file: BinaryIO) -> None:
    """Raise unless the zip is a checkpoint or a TorchScript program that this torch can read."""
    entries = extractor.entries
    if "data.pkl" not in entries and not any(map(_STORAGE.fullmatch, entries)):
        extractor.verify()
        raise kinds.not_a_checkpoint(
            extractor.path, "a zip archive of other files. Unpack it first"
        )
    version = extractor.read(".data/version" if ".data/version" in entries else "version")
    if version == _USUAL_VERSION and extractor.in_a_folder:
        return
    # Only torch knows which versions it reads. Damage is ruled out first, as it would refuse that too.
    extractor.verify()
    file.seek(0)
    try:
        torch._C.PyTorchFileReader(file).get_all_records()
    except RuntimeError as error:
        raise ValueError(
            f"{extractor.path} is whole, but this torch refuses it: {error}"
        ) from error


def is_torchscript(extractor: Extractor) -> bool:
    return "constants.pkl" in extractor.entries


def needs_byte_swap(extractor: Extractor) -> bool:
    """Return whether the tensors were saved in another byte order than this machine's."""
    if "byteorder" in extractor.entries:
        order = extractor.read("byteorder").decode(errors="replace")
        if order not in ("little", "big"):
            raise extractor.damage(f"its byte order is {order!r}")
        return order != sys.byteorder
    assumed = get_default_load_endianness()
    if assumed is LoadEndianness.NATIVE:
        return False
    return sys.byteorder != ("big" if assumed is LoadEndianness.BIG else "little")
