"""Notices a program that reaches its files without a system call for each read or write."""

import os
import struct
from dataclasses import dataclass
from pathlib import Path

from durabench.system.syscalls.stopped import WORD_BYTES, StoppedCall

#: With this flag, a thread of the kernel takes a ring's requests, and no call need submit them.
_RING_POLLED_BY_KERNEL = 0x2
#: Where ``struct io_uring_params`` has its flags, and ``struct iocb`` its descriptor.
_RING_FLAGS_OFFSET, _REQUEST_DESCRIPTOR_OFFSET = 8, 20
_MOST_REQUESTS = 65536


@dataclass
class Bypasses:
    """The ways around the interceptor that a program has been seen to take."""

    #: It has a shared map of a file in the directory, which may then change between any two calls.
    maps_files: bool = False
    #: The name of the interface through which it has queued requests, if it has.
    queue: str = ""

    def note(self, call: StoppedCall, directory: Path) -> None:
        """Look at a call of the ``map`` or ``submit`` family."""
        if call.syscall.family == "map":
            self.maps_files |= _leads_into(call.first_path(), directory)
        elif call.name == "io_submit":
            _, count, address, *_ = call.arguments
            requests = call.words(address, min(count, _MOST_REQUESTS))
            numbers = {_int_at(call, request + _REQUEST_DESCRIPTOR_OFFSET) for request in requests}
            if any(_leads_into(call.descriptor_path(number), directory) for number in numbers):
                self.queue = "Linux AIO"
        # A ring's requests can open files themselves, so there is no telling which files they touch.
        elif call.name == "io_uring_enter" or (
            _int_at(call, call.arguments[1] + _RING_FLAGS_OFFSET) & _RING_POLLED_BY_KERNEL
        ):
            self.queue = "io_uring"


def _int_at(call: StoppedCall, address: int) -> int:
    (number,) = struct.unpack_from("<i", call.word(address).to_bytes(WORD_BYTES, "little"))
    return int(number)


def _leads_into(link: str, directory: Path) -> bool:
    try:
        return Path(os.readlink(link)).is_relative_to(directory)
    except OSError:
        return False
