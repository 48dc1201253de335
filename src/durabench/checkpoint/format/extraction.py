"""Reads records out of an open checkpoint, and checks each against its CRC."""

import errno
import os
import struct
import sys
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import BinaryIO

from durabench.checkpoint.errors import DamagedCheckpointError
from durabench.checkpoint.format.record_reads import Destination, RecordRead, Source, read_all
from durabench.checkpoint.format.zip_entries import ZipEntry, list_entries
from durabench.checkpoint.io import memory
from durabench.checkpoint.io.disk import DiskFile
from durabench.checkpoint.io.file_objects import ObjectReader, ObjectWindow
from durabench.checkpoint.io.memory import CHUNK_BYTES

_READERS = 8
#: The errors that ``zipfile`` raises on a damaged file.
_PARSE_ERRORS = (
    zipfile.BadZipFile,
    ValueError,
    RuntimeError,
    EOFError,
    OverflowError,
    struct.error,
)
#: A damaged offset causes a seek before the start of the file, which gives EINVAL. Any other errno
#: is a failure of the system, and says nothing about the file.
_NO_FAILURE = (None, errno.EINVAL)


class Extractor:
    """Reads the records of one open checkpoint, even if a save replaces the file meanwhile."""

    def __init__(self, path: str, file: BinaryIO) -> None:
        self.path = path
        with self._parsing():
            self._zip = zipfile.ZipFile(file)
            self.entries = list_entries(self._zip, file.seek(0, os.SEEK_END))
        #: After ``torch.serialization.set_crc32_options(False)``, torch writes every CRC as zero.
        self.has_crcs = any(entry.info.CRC for entry in self.entries.values())
        #: The file offset of the payload of each uncompressed record that has been read.
        self.payload_offsets: dict[str, int] = {}
        self._file = file

    def damage(self, what: str, tensors: tuple[str, ...] = ()) -> DamagedCheckpointError:
        return DamagedCheckpointError(f"{self.path} is damaged: {what}.", tensors)

    def read(self, name: str) -> bytes:
        if name not in self.entries:
            raise self.damage(f"it has no record {name}")
        data = bytearray(self.entries[name].size_bytes)
        self.read_to(name, memory.address_of(data))
        return bytes(data)

    def read_to(self, name: str, destination: Destination) -> None:
        if self.extract([(self.entries[name], destination)]):
            raise self.damage(f"its record {name} fails its checksum")

    def verify(self) -> None:
        """Check every record against its CRC, and keep none of them in memory."""
        if damaged := self.extract([(entry, None) for entry in self.entries.values()]):
            raise self.damage(f"its record {damaged[0].name} fails its checksum")

    def extract(self, wanted: Sequence[tuple[ZipEntry, Destination]]) -> list[ZipEntry]:
        """Read each record to its address in memory, and return the entries that are damaged.

        The records must be in the file's order. One whose address is ``None`` is only checked.
        """
        transfers = [RecordRead(entry, address) for entry, address in wanted]
        stored = [each for each in transfers if not each.entry.info.compress_type]
        span_bytes = sum(each.entry.end - each.entry.start for each in stored)
        file = self._source()
        with file.borrowed():
            in_parallel = span_bytes > CHUNK_BYTES and not file.in_order
            read_all(file, stored, _READERS if in_parallel else 0)
        for transfer in transfers:
            if transfer.entry.info.compress_type:
                self._inflate(transfer)
            elif transfer.payload:
                self.payload_offsets[transfer.entry.name] = transfer.payload
        return [each.entry for each in transfers if not self._is_right(each)]

    def _source(self) -> Source:
        if isinstance(self._file, ObjectWindow):
            return ObjectReader(self._file)
        return DiskFile(self._file.fileno())

    def _is_right(self, transfer: RecordRead) -> bool:
        crc = transfer.crc()
        return crc == transfer.entry.info.CRC if self.has_crcs else crc is not None

    def _inflate(self, transfer: RecordRead) -> None:
        """Read a compressed record. Torch never writes one, but a zip tool may repack a checkpoint."""
        with (
            self._parsing(),
            self._zip.open(transfer.entry.info) as member,
            memory.borrowed_chunk() as chunk,
        ):
            for done in range(0, transfer.entry.size_bytes or 1, CHUNK_BYTES):
                data = member.read(min(CHUNK_BYTES, transfer.entry.size_bytes - done))
                chunk.view[: len(data)] = data
                if data or not transfer.entry.size_bytes:
                    transfer.deliver(chunk, 0, len(data), done)

    @contextmanager
    def _parsing(self) -> Iterator[None]:
        """Turn the errors that a damaged zip causes into ``DamagedCheckpointError``."""
        handled_by_caller = sys.exception()
        try:
            yield
        except (*_PARSE_ERRORS, zlib.error, OSError) as error:
            # ``zipfile`` turns a failed read of the file's end into "not a zip file".
            cause = error.__context__ if isinstance(error, zipfile.BadZipFile) else error
            failed_here = cause is not handled_by_caller
            if failed_here and isinstance(cause, OSError) and cause.errno not in _NO_FAILURE:
                raise cause from None
            raise self.damage(f"it is cut short, torn, or not a checkpoint ({error})") from error
