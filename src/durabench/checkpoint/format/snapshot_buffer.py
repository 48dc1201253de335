"""The snapshot of a background save. It is laid out like the file, so writing it needs no copy."""

import os
import warnings
import weakref
from functools import partial

import numpy as np
import torch
from torch import UntypedStorage

from durabench.checkpoint.format import archive
from durabench.checkpoint.format.archive import ZipRecord
from durabench.checkpoint.format.array_pickles import Elements
from durabench.checkpoint.format.pickling import CapturedObject, Contents
from durabench.checkpoint.io import memory
from durabench.checkpoint.io.gathering import Gatherer
from durabench.checkpoint.io.memory import AlignedBuffer
from durabench.checkpoint.io.stream import ChunkStream
from durabench.checkpoint.runtime.gil_pacing import GilPacer
from durabench.checkpoint.runtime.pool import ThreadPool

#: These are large because, after each call, a thread may wait a whole switch interval for the GIL.
_WRITE_BYTES = 16 << 20
_CRC_BYTES = 64 << 20
_CUDA_HOST_REGISTER_PORTABLE = 1
_CUDA_SUCCESS = 0


class SnapshotBuffer:
    """Host memory that holds a copy of every storage, and is reused from one snapshot to the next.

    The copies of large arrays follow the storages' records.
    """

    def __init__(self) -> None:
        self.records: list[ZipRecord] = []
        self.arrays: list[Elements] = []
        self._sizes_bytes: list[int] = []
        self._buffer = AlignedBuffer(1)
        self._unpin: weakref.finalize[[int, AlignedBuffer], SnapshotBuffer] | None = None
        self._tried_pinning = False
        self._of_storages, self._of_arrays = Gatherer(), Gatherer()

    def take(self, captured: CapturedObject, contents: Contents) -> None:
        """Copy the contents. Once this returns, the tensors and arrays are free to change."""
        self.arrays = []
        self._fit(captured.sizes_bytes, sum(each.array.nbytes for each in contents.arrays))
        if captured.on_host():
            self._copy_from_host(self.records, contents.storages)
        else:
            self._copy_from_anywhere(contents.storages)
        if contents.arrays:
            self._copy_arrays(contents.arrays)

    def put(self, pacer: GilPacer, stream: ChunkStream) -> list[int]:
        """Add each record's header and trailer in place, write it to the stream, and return the CRCs."""
        view, crcs, sent = self._buffer.view, [], 0
        for record in pacer.paced(self.records):
            view[record.start : record.payload] = archive.header(record)
            crc, stop = 0, record.payload + record.size_bytes
            for start in range(record.payload, stop, _CRC_BYTES):
                end = min(start + _CRC_BYTES, stop)
                crc = pacer.crc32(view[start:end], crc)
                while end - sent >= _WRITE_BYTES:
                    stream.put_aligned(view[sent : sent + _WRITE_BYTES])
                    sent += _WRITE_BYTES
            view[stop : record.end] = archive.trailer(record, crc)
            crcs.append(crc)
        stream.put(view[sent : archive.end_of(self.records)])
        return crcs

    def free(self) -> None:
        if self._unpin:
            self._unpin()
        self.records, self._sizes_bytes, self._buffer, self._unpin = [], [], AlignedBuffer(1), None
        self.arrays, self._tried_pinning = [], False
        self._of_storages, self._of_arrays = Gatherer(), Gatherer()

    def _fit(self, sizes_bytes: list[int], arrays_bytes: int) -> None:
        """Lay out the records for storages of these sizes, and grow the buffer if it is too small."""
        unchanged = sizes_bytes == self._sizes_bytes
        records = self.records if unchanged else archive.place_storages(sizes_bytes)
        needed_bytes = archive.end_of(records) + arrays_bytes
        if needed_bytes > self._buffer.size_bytes:
            self.free()
            self._buffer = AlignedBuffer(needed_bytes)
        self.records, self._sizes_bytes = records, sizes_bytes

    def _copy_arrays(self, arrays: list[Elements]) -> None:
        offset = archive.end_of(self.records)
        targets, sources, sizes_bytes = [], [], []
        for elements in arrays:
            size_bytes = elements.array.nbytes
            target = self._buffer.view[offset : offset + size_bytes]
            if elements.array.flags.c_contiguous:
                targets.append(self._buffer.address + offset)
                sources.append(elements.array.ctypes.data)
                sizes_bytes.append(size_bytes)
            else:
                elements.copy_to(target)
            self.arrays.append(Elements(np.frombuffer(target, np.uint8)))
            offset += size_bytes
        self._of_arrays.copy(targets, sources, sizes_bytes)

    def _copy_from_host(self, records: list[ZipRecord], storages: list[UntypedStorage]) -> None:
        base = self._buffer.address
        self._of_storages.copy(
            [base + record.payload for record in records],
            list(map(UntypedStorage.data_ptr, storages)),
            [record.size_bytes for record in records],
        )

    def _copy_from_anywhere(self, storages: list[UntypedStorage]) -> None:
        host_records, host_storages, gpus = [], [], set()
        try:
            for record, storage in zip(self.records, storages, strict=True):
                if memory.host_address(storage) is not None:
                    host_records.append(record)
                    host_storages.append(storage)
                elif record.size_bytes:
                    if on_gpu := storage.device.type == "cuda":
                        self._pin(storage.device)
                        gpus.add(storage.device)
                    target = self._buffer.tensor(record.payload, record.size_bytes)
                    target.copy_(memory.as_bytes(storage), non_blocking=on_gpu)
            self._copy_from_host(host_records, host_storages)
        finally:
            for gpu in gpus:
                torch.cuda.current_stream(gpu).synchronize()

    def _pin(self, gpu: torch.device) -> None:
        """Pin the buffer in place, for fast copies from a GPU. If CUDA refuses, copies are slower.

        Torch's own pinned allocator would round the size up to a power of two.
        """
        if self._tried_pinning:
            return
        self._tried_pinning = True
        # CUDA keeps a failure as the thread's last error, and torch would raise that at the next
        # kernel launch. So the call is made on a thread that launches none.
        with ThreadPool(1) as pool:
            pool.submit(partial(self._register, gpu))
        if not self._unpin:
            warnings.warn(
                f"CUDA would not pin {self._buffer.size_bytes >> 20} MiB of memory, so background "
                "saves will stall for longer. Check `ulimit -l` and the free memory.",
                stacklevel=1,
            )

    def _register(self, gpu: torch.device) -> None:
        buffer = self._buffer
        # A new thread starts on GPU 0, where this process may have no business.
        with torch.cuda.device(gpu):
            status = torch.cuda.cudart().cudaHostRegister(  # type: ignore[no-untyped-call]
                buffer.address, buffer.size_bytes, _CUDA_HOST_REGISTER_PORTABLE
            )
        if int(status) == _CUDA_SUCCESS:
            self._unpin = weakref.finalize(self, _unpin, os.getpid(), buffer)
            self._unpin.atexit = False


def _unpin(pinned_by: int, buffer: AlignedBuffer) -> None:
    # A forked child has no CUDA context.
    if os.getpid() == pinned_by:
        torch.cuda.cudart().cudaHostUnregister(buffer.address)  # type: ignore[no-untyped-call]
