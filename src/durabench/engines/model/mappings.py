"""Follows writes through ``mmap``, which make no system call.

While a file is mapped for shared writing, its real bytes are compared with the model's before each traced
call, and printing a line is such a call. Pages that differ become unflushed writes. The comparison cannot
tell in which order they were stored, so they are taken to run from the start of the file to its end.
"""

import errno
import os
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field

from durabench.engines.model.contents import FileContents, read_range
from durabench.engines.model.memory_maps import Listed, files_mapped_by, shared_regions
from durabench.engines.model.states import PAGE_BYTES
from durabench.engines.model.trace import STORE_CALL, Flush, Resize, Write
from durabench.engines.model.trace_builder import TraceBuilder
from durabench.records.schema import SourceLine
from durabench.records.sizes import KIB, MIB

_CHUNK_BYTES = 256 * KIB
#: Each time that so much has been compared, the files that are no longer mapped are let go.
_BYTES_BETWEEN_CHECKS = 8 * MIB


@dataclass
class _MappedFile:
    """A file of the trace that some process has mapped for sharing."""

    node: int
    #: The tracer's own descriptor, which still leads to the file once it is renamed or deleted.
    descriptor: int
    #: The line that mapped it, which stands for the lines that store into it.
    source: SourceLine | None
    writable: bool = False
    #: What the model says that the file holds, after so many of the trace's operations.
    contents: FileContents = field(default_factory=FileContents)
    operations_read: int = 0

    @property
    def path(self) -> str:
        return f"/proc/self/fd/{self.descriptor}"


class Mappings:
    """The files of the trace that the run has mapped for sharing."""

    def __init__(self, builder: TraceBuilder) -> None:
        self._builder = builder
        self._files: dict[Listed, _MappedFile] = {}
        self._compared_bytes = 0

    @property
    def any_read_only(self) -> bool:
        return any(not file.writable for file in self._files.values())

    def add(self, node: int, path: str, thread_id: int, address: int) -> None:
        """Follow a file that a thread has just mapped at an address."""
        for region in shared_regions(thread_id):
            if region.start <= address < region.end:
                if region.file not in self._files:
                    descriptor = os.open(path, os.O_RDONLY)
                    self._files[region.file] = _MappedFile(node, descriptor, self._builder.source)
                self._files[region.file].writable |= region.writable

    def note_protection(self, thread_id: int) -> None:
        """Notice the mappings that a thread has just made writable, with ``mprotect``."""
        for region in shared_regions(thread_id):
            if region.writable and region.file in self._files:
                self._files[region.file].writable = True

    def record_stores(self, thread_ids: Collection[int]) -> None:
        """Add a write for whatever has been stored since last time. Pass all of the run's threads."""
        unmapped: set[Listed] = set()
        if self._compared_bytes > _BYTES_BETWEEN_CHECKS:
            # This comes first, so that a file's last comparison follows its last store.
            unmapped = self._files.keys() - files_mapped_by(thread_ids)
            self._compared_bytes = 0
        for file in self._files.values():
            for start, end in list(self._changed_ranges(file)) if file.writable else ():
                # Any waiting output was printed by a call before which these stores were not there.
                self._builder.add_output()
                self._add_store(file, start, end)
        for listed in unmapped:
            os.close(self._files.pop(listed).descriptor)

    def begin_msync(self, thread_id: int, start: int, end: int) -> list[tuple[Flush, str]]:
        """Return the flushes that an ``msync`` of these addresses makes, each with its file's label."""
        flushes = []
        for region in shared_regions(thread_id) if self._files else ():
            low, high = max(start, region.start), min(end + -end % PAGE_BYTES, region.end)
            if low >= high or not (file := self._files.get(region.file)):
                continue
            first_bytes = region.offset_bytes + low - region.start
            end_bytes = first_bytes + high - low
            range_bytes = None
            if first_bytes or end_bytes < os.fstat(file.descriptor).st_size:
                range_bytes = first_bytes, end_bytes
                self._repeat_straddling_writes(file, first_bytes, end_bytes)
            flush = Flush(file.node, len(self._builder.operations), "data", range_bytes)
            flushes.append((flush, self._label(file)))
        return flushes

    def _repeat_straddling_writes(self, file: _MappedFile, start: int, end: int) -> None:
        """Write again what unflushed writes have inside a range, if they also reach beyond it.

        The model keeps or loses a flush's effect on a write as a whole, and it keeps these new ones.
        """
        overlaps, covered_before = [], 0
        operations = self._builder.operations
        for index in reversed(range(self._builder.start, len(operations))):
            change = operations[index].change
            if index < covered_before:
                break
            if isinstance(change, Flush) and change.node in (None, file.node):
                if change.scope != "write" and not change.range_bytes:
                    covered_before = max(covered_before, change.began_at)
            elif isinstance(change, Write) and change.node == file.node:
                overlap = max(start, change.offset_bytes), min(end, change.end_bytes)
                if overlap[0] < overlap[1] and overlap != (change.offset_bytes, change.end_bytes):
                    overlaps.append(overlap)
        if overlaps:
            first_bytes = min(first for first, _ in overlaps)
            end_bytes = min(max(last for _, last in overlaps), os.fstat(file.descriptor).st_size)
            if first_bytes < end_bytes:
                self._add_store(file, first_bytes, end_bytes)

    def _add_store(self, file: _MappedFile, start: int, end: int) -> None:
        write = self._builder.read_back(file.node, file.path, start, end - start)
        self._builder.add(write, STORE_CALL, "write", self._label(file), source=file.source)

    def _label(self, file: _MappedFile) -> str:
        path = os.readlink(file.path)
        deleted = not os.fstat(file.descriptor).st_nlink
        return self._builder.label(path.removesuffix(" (deleted)") if deleted else path)

    def _changed_ranges(self, file: _MappedFile) -> Iterator[tuple[int, int]]:
        """Yield each longest range of pages in which the real file differs from the model's."""
        start = end = 0
        for page_start, page_end in self._changed_pages(file):
            if page_start != end:
                if start < end:
                    yield start, end
                start = page_start
            end = page_end
        if start < end:
            yield start, end

    def _changed_pages(self, file: _MappedFile) -> Iterator[tuple[int, int]]:
        operations, data = self._builder.operations, self._builder.data
        changes = (operation.change for operation in operations[file.operations_read :])
        file.contents.apply(
            edit for edit in changes if isinstance(edit, Write | Resize) and edit.node == file.node
        )
        file.operations_read = len(operations)
        data.flush()
        size_bytes, offset = file.contents.size_bytes, 0
        while (offset := _next_data(file.descriptor, offset, size_bytes)) < size_bytes:
            real = os.pread(file.descriptor, min(_CHUNK_BYTES, size_bytes - offset), offset)
            modelled = read_range(file.contents.extents, data, offset, offset + len(real))
            self._compared_bytes += len(real)
            for start in range(0, len(real), PAGE_BYTES) if real != modelled else ():
                end = min(start + PAGE_BYTES, len(real))
                if real[start:end] != modelled[start:end]:
                    yield offset + start, offset + end
            offset += _CHUNK_BYTES


def _next_data(descriptor: int, offset_bytes: int, size_bytes: int) -> int:
    """Return the start of the next page that is not a hole, since a database may map a vast file."""
    try:
        found_bytes = os.lseek(descriptor, offset_bytes, os.SEEK_DATA)
    except OSError as error:
        return size_bytes if error.errno == errno.ENXIO else offset_bytes
    return found_bytes - found_bytes % PAGE_BYTES
