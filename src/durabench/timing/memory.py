"""Peak memory, as the kernel counts it."""

import resource
import sys
from contextlib import suppress
from pathlib import Path

import psutil

from durabench.system.linux.libc import LIBC


def _status_bytes() -> dict[str, int]:
    """Empty where there is no /proc."""
    with suppress(OSError):
        lines = map(str.split, Path("/proc/self/status").read_text().splitlines())
        return {words[0]: int(words[1]) * 1024 for words in lines if words[2:] == ["kB"]}
    return {}


class MemoryMeter:
    """How far this process's resident memory has risen, at most, since the meter was made."""

    def __init__(self) -> None:
        with suppress(AttributeError):
            # Free memory that the allocator still holds would be reused without being counted.
            LIBC.malloc_trim(0)
        with suppress(OSError):
            Path("/proc/self/clear_refs").write_text("5")  # Resets our own high-water mark.
        self._start_bytes = psutil.Process().memory_info().rss
        self._start_file_bytes = _status_bytes().get("RssFile:", 0)

    def peak_bytes(self, less_code: bool = True) -> int:
        """A forked process maps its libraries' code anew, which costs no memory and is left out."""
        status = _status_bytes()
        unit = 1 if sys.platform == "darwin" else 1024
        peak = status.get("VmHWM:") or resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit
        code = max(status.get("RssFile:", 0) - self._start_file_bytes, 0) if less_code else 0
        return int(max(peak - self._start_bytes - code, 0))


def helpers_bytes(pid: int) -> int:
    """The memory held by the processes that ``pid`` started, and by no one else."""
    total = 0
    with suppress(psutil.Error):
        for helper in psutil.Process(pid).children(recursive=True):
            total += helper.memory_full_info().uss
    return total
