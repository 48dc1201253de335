"""Reads the two containers that ``torch.save`` has used: a zip archive, and the legacy stream."""

import io
import struct
import zipfile
from functools import partial

import numpy as np
from numpy.typing import NDArray

from durabench.banks.real.inert import InertUnpickler
from durabench.banks.real.pickled import PickledTensors, StorageData
from durabench.banks.real.problems import OtherFormatError
from durabench.banks.real.spans import Span
from durabench.banks.real.stored import Contents

_LEGACY_NUMBER = 0x1950A86A20F9469CFC6C
#: Pickle's protocols 0 and 1 write that number in decimal digits, and later ones write its bytes.
LEGACY_MAGICS = (b"%d" % _LEGACY_NUMBER, _LEGACY_NUMBER.to_bytes(10, "little"))

#: The fixed part of a zip entry's header, which ends with the lengths of its two variable parts.
_LOCAL_HEADER = struct.Struct("<26xHH")
#: In the legacy format, a count of elements comes before each storage.
_COUNT_BYTES = 8
#: The legacy format starts with pickles of a magic number, a version and facts about the machine.
_LEADING_PICKLES = 3


def _entry_bytes(archive: Span, entry: zipfile.ZipInfo) -> NDArray[np.uint8]:
    with archive.open() as file:
        # Torch never compresses data, but a tool that repacked the archive may have.
        if entry.compress_type != zipfile.ZIP_STORED:
            return np.frombuffer(zipfile.ZipFile(file).read(entry), np.uint8)
        file.seek(entry.header_offset)
        variable_bytes = sum(_LOCAL_HEADER.unpack(file.read(_LOCAL_HEADER.size)))
        return archive.part(file.tell() + variable_bytes, entry.file_size).mapped()


def read_zip(archive: Span) -> Contents:
    """Read the format of torch 1.6 and later. TorchScript uses it too, and adds a pickle of constants."""
    with archive.open() as file:
        try:
            listed = zipfile.ZipFile(file).infolist()
        except zipfile.BadZipFile:
            raise EOFError("the list of entries at the end of its zip archive is missing") from None
    # Every entry is in one folder, which is named after the file as it was first saved.
    entries = {entry.filename.partition("/")[2]: entry for entry in listed}
    if "data.pkl" not in entries:
        raise OtherFormatError("it is a zip archive that neither torch.save nor TorchScript wrote")
    order = entries.get("byteorder")
    big_endian = order is not None and _entry_bytes(archive, order).tobytes() == b"big"
    contents = Contents()
    for folder, prefix in (("data", ""), ("constants", "constants")):
        if f"{folder}.pkl" not in entries:
            continue
        found = PickledTensors(io.BytesIO(_entry_bytes(archive, entries[f"{folder}.pkl"]).data))
        data: dict[str, StorageData] = {}
        for key, storage in found.storages.items():
            entry = entries.get(f"{folder}/{key}")
            if entry is None or entry.file_size < storage.size_bytes:
                raise EOFError(f"the data of {storage.name} is missing")
            data[key] = partial(_entry_bytes, archive, entry)
        contents.add(found.contents(data, big_endian), prefix)
    return contents


def read_legacy(span: Span) -> Contents:
    """Read the format of torch before 1.6: a row of pickles, and then the bytes of each storage."""
    with span.open() as file:
        for _ in range(_LEADING_PICKLES):
            InertUnpickler(file).load()
        found = PickledTensors(file)
        keys = InertUnpickler(file).load()
        position = file.tell()
    data: dict[str, StorageData] = {}
    for key in keys:
        size_bytes = found.storages[key].size_bytes
        data[key] = span.part(position + _COUNT_BYTES, size_bytes).mapped
        position += _COUNT_BYTES + size_bytes
    return found.contents(data)
