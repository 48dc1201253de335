"""Has the kernel stop a write halfway, as it does when a disk fills."""

import resource
from collections.abc import Callable
from contextlib import suppress

from durabench.engines.live.flushed_copies import unless_gone
from durabench.system.linux.kernel_files import text_or_empty
from durabench.system.syscalls.calls import FileCall

_BLOCK_BYTES = 4096


def cut_short(call: FileCall) -> Callable[[], None] | None:
    """Limit the size of the process's files, and return a function that lifts the limit again.

    It returns ``None`` if the call is not one that can be cut short.
    """
    start_bytes, half_bytes = None, (call.size_bytes or 0) // 2
    with unless_gone():
        start_bytes = call.offset_bytes
    status = text_or_empty(f"/proc/{call.notification.thread_id}/status")
    if start_bytes is None or not half_bytes or not status:
        return None
    # Direct I/O takes only whole blocks.
    limit_bytes = start_bytes + (half_bytes - half_bytes % _BLOCK_BYTES or half_bytes)
    # The limit belongs to the process, which may outlive the thread.
    process = int(status.partition("\nTgid:")[2].split()[0])
    try:
        usual = resource.prlimit(process, resource.RLIMIT_FSIZE)
        resource.prlimit(process, resource.RLIMIT_FSIZE, (limit_bytes, usual[1]))
    except (OSError, ValueError):
        return None

    def lift() -> None:
        with suppress(OSError):
            if resource.prlimit(process, resource.RLIMIT_FSIZE)[0] == limit_bytes:
                resource.prlimit(process, resource.RLIMIT_FSIZE, usual)

    return lift
