"""Writes a file from front to back: one thread fills chunks, and other threads write the full ones."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from queue import SimpleQueue

from torch import Tensor, UntypedStorage
from zlib_ng.zlib_ng import crc32

from durabench.checkpoint.io import memory
from durabench.checkpoint.io.disk import DiskFile
from durabench.checkpoint.io.file_objects import ObjectWriter
from durabench.checkpoint.io.memory import CHUNK_BYTES, AlignedBuffer
from durabench.checkpoint.runtime.pool import ThreadPool

_DIRECT_WRITERS = 8
_CHUNKS_IN_FLIGHT = 10

#: What a stream can be written to.
Sink = DiskFile | ObjectWriter


class ChunkStream:
    """Gathers bytes into aligned chunks, and hands each full chunk to a pool to be written."""

    def __init__(self, file: Sink, pool: ThreadPool) -> None:
        self._file = file
        self._pool = pool
        self._offset = 0
        self._chunk = memory.take_chunk()
        self._filled_bytes = 0
        self._free_slots: SimpleQueue[None] = SimpleQueue()
        for _ in range(_CHUNKS_IN_FLIGHT):
            self._free_slots.put(None)

    def put(self, data: bytes | memoryview) -> None:
        end = self._filled_bytes + len(data)
        if end < CHUNK_BYTES:
            self._chunk.view[self._filled_bytes : end] = data
            self._filled_bytes = end
            return
        data = memoryview(data)
        for done, start, count in self._spaces(len(data)):
            self._chunk.view[start : start + count] = data[done : done + count]

    def room(self) -> memoryview:
        """Return the rest of the current chunk. Write at its start, and then call ``fill``."""
        return self._chunk.view[self._filled_bytes :]

    def fill(self, size_bytes: int) -> None:
        """Count so many bytes of the room as put. They must leave some of it over."""
        assert self._filled_bytes + size_bytes < CHUNK_BYTES
        self._filled_bytes += size_bytes

    def put_storage(self, storage: UntypedStorage, size_bytes: int) -> int:
        """Put a storage's bytes, and return their CRC.

        The CRC is computed from the copy, so it matches the file even if the tensor changes
        meanwhile.
        """
        address, crc = memory.host_address(storage), 0
        if address is not None:
            return self.put_memory(address, size_bytes)
        for done, start, count in self._spaces(size_bytes):
            self._chunk.tensor(start, count).copy_(memory.as_bytes(storage)[done : done + count])
            crc = crc32(self._chunk.view[start : start + count], crc)
        return crc

    def put_memory(self, address: int, size_bytes: int, crc: int = 0) -> int:
        """Put the bytes at an address, and return their CRC, continued from ``crc``."""
        start, end = self._filled_bytes, self._filled_bytes + size_bytes
        if end < CHUNK_BYTES:
            # Most small tensors fit in the current chunk. For them, the loop below would cost as
            # much as the CRC.
            memory.copy(self._chunk.address + start, address, size_bytes)
            self._filled_bytes = end
            return crc32(self._chunk.view[start:end], crc)
        for done, start, count in self._spaces(size_bytes):
            memory.copy(self._chunk.address + start, address + done, count)
            crc = crc32(self._chunk.view[start : start + count], crc)
        return crc

    def put_tensor(self, tensor: Tensor) -> None:
        """Put the elements of a contiguous tensor, which may be part of a larger storage."""
        size_bytes = tensor.nbytes
        if tensor.is_cpu:
            address = tensor.data_ptr()
            for done, start, count in self._spaces(size_bytes):
                memory.copy(self._chunk.address + start, address + done, count)
            return
        first = int(tensor.storage_offset()) * tensor.itemsize
        source = memory.as_bytes(tensor.untyped_storage())[first:]
        for done, start, count in self._spaces(size_bytes):
            self._chunk.tensor(start, count).copy_(source[done : done + count])

    def put_aligned(self, data: memoryview) -> None:
        """Write aligned memory without copying it. This must come before any other kind of put."""
        assert self._filled_bytes == 0
        self._pool.submit(partial(self._file.write, data, self._offset))
        self._offset += len(data)

    def finish(self) -> int:
        """Write the last chunk, padded for direct I/O, and return the length without the padding."""
        padded_bytes = memory.round_up(self._filled_bytes, self._file.alignment_bytes)
        # Zero the padding. A crash may leave it in the file, and it must not leak an earlier
        # checkpoint.
        self._chunk.view[self._filled_bytes : padded_bytes] = bytes(
            padded_bytes - self._filled_bytes
        )
        write = partial(self._file.write, self._chunk.view[:padded_bytes], self._offset)
        if self._file.in_order and self._offset:
            # It must wait behind the chunks that the pool has yet to write.
            self._pool.submit(write, always=partial(memory.return_chunk, self._chunk))
        else:
            write()
            memory.return_chunk(self._chunk)
        return self._offset + self._filled_bytes

    def _spaces(self, size_bytes: int) -> Iterator[tuple[int, int, int]]:
        """Yield room for ``size_bytes``, a piece at a time, and send each chunk once it is full.

        Each piece is the number of bytes done so far, an offset in the current chunk, and a length.
        The caller must fill it before asking for the next.
        """
        done = 0
        while done < size_bytes:
            count = min(size_bytes - done, CHUNK_BYTES - self._filled_bytes)
            yield done, self._filled_bytes, count
            done += count
            self._filled_bytes += count
            if self._filled_bytes == CHUNK_BYTES:
                self._send_chunk()

    def _send_chunk(self) -> None:
        write = partial(self._file.write, self._chunk.view, self._offset)
        self._pool.submit(write, always=partial(self._recycle, self._chunk))
        self._offset += CHUNK_BYTES
        self._free_slots.get()
        self._chunk, self._filled_bytes = memory.take_chunk(), 0

    def _recycle(self, chunk: AlignedBuffer) -> None:
        memory.return_chunk(chunk)
        self._free_slots.put(None)


@contextmanager
def streaming(file: Sink, size_bytes: int) -> Iterator[ChunkStream]:
    """Yield a stream into which the block must put exactly ``size_bytes``.

    When the block ends, the bytes are written but not flushed.
    """
    resizable = file if isinstance(file, DiskFile) and not file.in_order else None
    if resizable and size_bytes > CHUNK_BYTES:
        resizable.reserve(memory.round_up(size_bytes, file.alignment_bytes))
    with ThreadPool(_writers(file)) as pool:
        stream = ChunkStream(file, pool)
        yield stream
        written_bytes = stream.finish()
    if written_bytes != size_bytes:
        raise RuntimeError(f"Wrote {written_bytes} bytes of a file planned at {size_bytes}.")
    if resizable:
        resizable.truncate(size_bytes)


def _writers(file: Sink) -> int:
    """Return how many threads write the file. With none, the caller's own does."""
    if isinstance(file, ObjectWriter):
        return 0
    # The kernel runs buffered writes to one file one at a time, so more threads would only spin.
    # A file that must be written in order is never direct, so it gets one thread too.
    return _DIRECT_WRITERS if file.direct else 1
