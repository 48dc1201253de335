"""Lists the records of a checkpoint from its zip directory, which may be damaged."""

import zipfile
from dataclasses import dataclass
from itertools import pairwise

from durabench.checkpoint.format.archive import LOCAL_HEADER

#: Deflate cannot shrink data by more than this factor.
_MOST_DEFLATION = 1032


@dataclass(frozen=True, slots=True)
class ZipEntry:
    """One record of a checkpoint, as the zip's directory describes it."""

    #: The record's name, without the archive's top folder.
    name: str
    info: zipfile.ZipInfo
    #: The file offsets of the record's header, and of whatever follows the record.
    start: int
    end: int

    @property
    def size_bytes(self) -> int:
        return self.info.file_size


def list_entries(archive: zipfile.ZipFile, file_bytes: int) -> dict[str, ZipEntry]:
    """Return the entries by name, in the file's order, or raise ``ValueError``.

    No CRC covers the directory, so every offset and size in it is checked against the file.
    """
    infos = sorted(archive.infolist(), key=lambda info: info.header_offset)
    # A tensor may hold a whole checkpoint as bytes. Without this check, a file that was cut short
    # just after that tensor could be read as the inner checkpoint.
    if not infos or infos[0].header_offset != 0:
        raise ValueError("the directory does not start at the first record")
    folder = infos[0].filename.partition("/")[0] + "/"
    bounds = [*(info.header_offset for info in infos), min(archive.start_dir, file_bytes)]
    entries = {}
    for info, (start, end) in zip(infos, pairwise(bounds), strict=True):
        name = info.filename.removeprefix(folder)
        room_bytes = end - start - LOCAL_HEADER.size
        most_bytes = {
            zipfile.ZIP_STORED: room_bytes,
            zipfile.ZIP_DEFLATED: room_bytes * _MOST_DEFLATION,
        }
        if name in entries or info.file_size > most_bytes.get(info.compress_type, -1):
            raise ValueError(f"the directory's entry for {name!r} is impossible")
        entries[name] = ZipEntry(name, info, start, end)
    return entries
