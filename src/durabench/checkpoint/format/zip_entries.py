"""Lists the records of a checkpoint from its zip directory, which may be damaged."""

import os
import zipfile
from functools import partial
from typing import BinaryIO, NamedTuple

from durabench.checkpoint.format import zip_directory
from durabench.checkpoint.format.archive import LOCAL_HEADER
from durabench.checkpoint.format.zip_directory import ZipDirectory

#: Deflate cannot shrink data by more than this factor.
_MOST_DEFLATION = 1032
_UTF8_FLAG = 0x800


class ZipEntry(NamedTuple):
    """One record of a checkpoint, as the zip's directory describes it."""

    #: The record's name, without the archive's top folder.
    name: str
    #: The whole name, as the record's own header must spell it.
    header_name: bytes
    #: The file offsets of the record's header, and of whatever follows the record.
    start: int
    end: int
    size_bytes: int
    crc: int


class ZipListing(NamedTuple):
    """All the records of a checkpoint."""

    #: By name, in the file's order.
    entries: dict[str, ZipEntry]
    #: Whether every record lies in the same top folder, as torch requires.
    in_a_folder: bool
    #: What ``zipfile`` needs to read each compressed record, by name. Torch never compresses one.
    compressed: dict[str, zipfile.ZipInfo]


def list_entries(file: BinaryIO) -> ZipListing:
    """Return the file's records, or raise ``ValueError`` or one of the errors of ``zipfile``.

    No CRC covers the directory, so every offset and size in it is checked against the file.
    """
    file_bytes = file.seek(0, os.SEEK_END)
    if directory := zip_directory.read_usual(file, file_bytes):
        return _checked(directory, {})
    archive = zipfile.ZipFile(file)
    infos = sorted(archive.infolist(), key=lambda info: info.header_offset)
    directory = ZipDirectory(
        start=min(archive.start_dir, file_bytes),
        names=[info.filename for info in infos],
        header_names=[
            info.orig_filename.encode("utf-8" if info.flag_bits & _UTF8_FLAG else "cp437")
            for info in infos
        ],
        starts=[info.header_offset for info in infos],
        sizes_bytes=[info.file_size for info in infos],
        crcs=[info.CRC for info in infos],
    )
    return _checked(directory, {at: info for at, info in enumerate(infos) if info.compress_type})


def _checked(directory: ZipDirectory, compressed: dict[int, zipfile.ZipInfo]) -> ZipListing:
    """Check the directory, and make its entries. ``compressed`` goes by position in the directory."""
    _, whole_names, header_names, starts, sizes_bytes, crcs = directory
    # A tensor may hold a whole checkpoint as bytes. Without this check, a file that was cut short
    # just after that tensor could be read as the inner checkpoint.
    if not starts or starts[0] != 0:
        raise ValueError("the directory does not start at the first record")
    folder = whole_names[0].partition("/")[0] + "/"
    names = [name.removeprefix(folder) for name in whole_names]
    ends, header_bytes = [*starts[1:], directory.start], LOCAL_HEADER.size
    most_bytes = [end - start - header_bytes for start, end in zip(starts, ends, strict=True)]
    for at, info in compressed.items():
        deflated = info.compress_type == zipfile.ZIP_DEFLATED
        most_bytes[at] = most_bytes[at] * _MOST_DEFLATION if deflated else -1
    rows = zip(names, header_names, starts, ends, sizes_bytes, crcs, strict=True)
    # This is twice as fast as calling the class for each row.
    entries = dict(zip(names, map(partial(tuple.__new__, ZipEntry), rows), strict=True))
    if len(entries) < len(names) or any(map(int.__gt__, sizes_bytes, most_bytes)):
        for name, start, size_bytes, most in zip(
            names, starts, sizes_bytes, most_bytes, strict=True
        ):
            if entries[name].start != start or size_bytes > most:
                raise ValueError(f"the directory's entry for {name!r} is impossible")
    in_a_folder = not any(map(str.__eq__, names, whole_names))
    return ZipListing(entries, in_a_folder, {names[at]: info for at, info in compressed.items()})
