"""The clock from which files take their times. It moves only in ticks of a few milliseconds."""

import sys
import time

_CLOCK_REALTIME_COARSE = 5
_PAUSE_S, _MOST_PAUSES = 0.001, 20


def wait_for_next_file_time() -> None:
    """Return once a file that is written would get a later time than any written so far."""
    if sys.platform != "linux":
        return
    now_ns = time.time_ns()
    for _ in range(_MOST_PAUSES):
        if time.clock_gettime_ns(_CLOCK_REALTIME_COARSE) > now_ns:
            return
        time.sleep(_PAUSE_S)
