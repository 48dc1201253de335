"""Measures peak memory, as the kernel counts it."""

import resource
import sys
from contextlib import suppress
from pathlib import Path

import psutil

from durabench.system.linux.libc import LIBC


def _status_bytes() -> dict[str, int]:
    """Return the sizes in /proc/self/status by field name, or nothing where there is no /proc."""
    with suppress(OSError):
        lines = map(str.split, Path("/proc/self/status").read_text().splitlines())
        return {words[0]: int(words[1]) * 1024 for words in lines if words[2:] == ["kB"]}
    return {}


class MemoryMeter:
    """Measures the highest rise in this process's resident memory since the meter was made."""

    def __init__(self) -> None:
        with suppress(AttributeError):
            # Return free memory to the kernel, or the allocator would reuse it without any rise.
            LIBC.malloc_trim(0)
        with suppress(OSError):
            Path("/proc/self/clear_refs").write_text("5")  # Resets our own high-water mark.
        self._start_bytes = psutil.Process().memory_info().rss
        self._start_file_bytes = _status_bytes().get("RssFile:", 0)

    def peak_bytes(self, less_code: bool = True) -> int:
        """Return the peak rise. With ``less_code``, pages that are mapped from files do not count.

        A forked process maps its libraries' code anew as it runs, which looks like a rise but uses
        no more memory.
        """
        status = _status_bytes()
        unit = 1 if sys.platform == "darwin" else 1024
        peak = status.get("VmHWM:") or resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit
        code = max(status.get("RssFile:", 0) - self._start_file_bytes, 0) if less_code else 0
        return int(max(peak - self._start_bytes - code, 0))


def helpers_bytes(pid: int) -> int:
    """Return the memory that the descendants of ``pid`` hold and share with no other process."""
    total = 0
    with suppress(psutil.Error):
        for helper in psutil.Process(pid).children(recursive=True):
            total += helper.memory_full_info().uss
    return total
