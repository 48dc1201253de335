"""Lists the records of a checkpoint from its zip directory, which may be damaged."""

import zipfile
from dataclasses import dataclass
from itertools import pairwise

from durabench.checkpoint.format.archive import LOCAL_HEADER

#: Deflate cannot shrink data by more than this factor.
_MOST_DEFLATION = 1032


@dataclass(frozen=True, slots=True)
class ZipEntry:
    #: Without the archive's folder.
    name: str
    info: zipfile.ZipInfo
    #: In the file: of its header, and of whatever follows the record.
    start: int
    end: int

    @property
    def size_bytes(self) -> int:
        return self.info.file_size


def list_entries(archive: zipfile.ZipFile, file_bytes: int) -> dict[str, ZipEntry]:
    """In the file's order. No CRC covers the directory, so nothing in it is taken on trust."""
    infos = sorted(archive.infolist(), key=lambda info: info.header_offset)
    # Otherwise a file cut short could pass for a checkpoint that one of its tensors holds.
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
