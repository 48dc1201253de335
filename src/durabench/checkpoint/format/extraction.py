"""Reads records out of an open checkpoint, and checks each against its CRC."""

import errno
import struct
import sys
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import BinaryIO

from zlib_ng.zlib_ng import crc32

from durabench.checkpoint.errors import DamagedCheckpointError
from durabench.checkpoint.format.record_reads import (
    Destination,
    RecordReader,
    Source,
    Wanted,
    deliver,
)
from durabench.checkpoint.format.zip_entries import ZipEntry, list_entries
from durabench.checkpoint.io import memory
from durabench.checkpoint.io.disk import DiskFile
from durabench.checkpoint.io.file_objects import ObjectReader, ObjectWindow
from durabench.checkpoint.io.memory import CHUNK_BYTES
from durabench.checkpoint.runtime.pool import ThreadPool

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

#: Starts the reads of some records, and returns without waiting for them.
StartReads = Callable[[Iterable[Wanted]], None]


class Extractor:
    """Reads the records of one open checkpoint, even if a save replaces the file meanwhile."""

    def __init__(self, path: str, file: BinaryIO) -> None:
        self.path = path
        with self._parsing():
            self.entries, self.in_a_folder, self.compressed = list_entries(file)
        #: After ``torch.serialization.set_crc32_options(False)``, torch writes every CRC as zero.
        self.has_crcs = any(entry.crc for entry in self.entries.values())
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

    def extract(self, wanted: Sequence[Wanted]) -> list[ZipEntry]:
        """Read each record to its address in memory, and return the entries that are damaged.

        The records should be in the file's order. One whose address is ``None`` is only checked.
        """
        span_bytes = sum(entry.end - entry.start for entry, _ in wanted)
        return self.extract_during(lambda start: start(wanted), span_bytes)

    def extract_during(
        self, work: Callable[[StartReads], object], span_bytes: int
    ) -> list[ZipEntry]:
        """Work like ``extract`` for the records that ``work`` asks for, about ``span_bytes`` in all.

        They are read while ``work`` goes on. It must not use this extractor's other methods, and the
        memory that it names must last until this call has ended.
        """
        asked: list[ZipEntry] = []
        to_inflate: list[Wanted] = []

        def stored(wanted: Iterable[Wanted]) -> Iterator[Wanted]:
            for each in wanted:
                asked.append(each[0])
                if each[0].name in self.compressed:
                    to_inflate.append(each)
                else:
                    yield each

        file = self._source()
        in_parallel = span_bytes > CHUNK_BYTES and not file.in_order
        with file.borrowed(), ThreadPool(_READERS if in_parallel else 0) as pool:
            reader = RecordReader(file, pool, self.has_crcs)
            work(lambda wanted: reader.start(stored(wanted)))
        whole = reader.whole_records()
        self.payload_offsets.update(whole)
        inflated = {entry.name for entry, to in to_inflate if self._inflate(entry, to)}
        return [entry for entry in asked if entry.name not in whole and entry.name not in inflated]

    def _source(self) -> Source:
        if isinstance(self._file, ObjectWindow):
            return ObjectReader(self._file)
        return DiskFile(self._file.fileno())

    @cached_property
    def _zip(self) -> zipfile.ZipFile:
        return zipfile.ZipFile(self._file)

    def _inflate(self, entry: ZipEntry, destination: Destination) -> bool:
        """Read a compressed record, and return whether it is whole.

        Torch never writes one, but a zip tool may repack a checkpoint.
        """
        crc = done = 0
        with (
            self._parsing(),
            self._zip.open(self.compressed[entry.name]) as member,
            memory.borrowed_chunk() as chunk,
        ):
            while data := member.read(min(CHUNK_BYTES, entry.size_bytes - done)):
                chunk.view[: len(data)] = data
                deliver(destination, done, chunk.address, len(data))
                crc, done = crc32(data, crc), done + len(data)
        return done == entry.size_bytes and (crc == entry.crc or not self.has_crcs)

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
