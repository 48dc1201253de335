"""Decides from its recorded load whether a round was *busy*: whether other work may have slowed it.

Each kind of competition is measured as a share, and a round is busy if any share is over a quarter.
"""

from enum import StrEnum

from durabench.records.host_load import HostLoad
from durabench.records.sizes import MIB

_BUSY_SHARE = 0.25
#: Processor times are counted in ticks of 10 ms, so a difference of a few ticks may be only rounding.
_ROUNDING_S = 0.05
#: Even a quiet machine writes its logs, which in a small round could outweigh the checkpoint.
_BACKGROUND_IO_BYTES = 16 * MIB


class Competitor(StrEnum):
    """A kind of other work. Each value is what a report says of it, around its share."""

    PROGRAMS = "other programs took {:.0%} of the cores"
    NEIGHBOURS = "other virtual machines took {:.0%} of the processor time"
    CPU_LIMIT = "a CPU limit, perhaps shared with other programs, held it back {:.0%} of the time"
    DISK_USERS = "other work made {:.0%} of the disk's traffic"


def shares(load: HostLoad | None) -> dict[Competitor, float]:
    """Return the share that each competitor took. It is empty if the load was not recorded."""
    if not (load and load.window_s and load.cores):
        return {}
    other_s = max(load.other_cpu_s - _ROUNDING_S, 0)
    # Only a core with work to do can be stolen from, so idle cores must not dilute the steal.
    wanted_s = max(load.own_cpu_s + load.other_cpu_s + load.steal_s, load.window_s)
    found = {
        Competitor.PROGRAMS: other_s / load.cores / load.window_s,
        Competitor.NEIGHBOURS: max(load.steal_s - _ROUNDING_S, 0) / wanted_s,
        # A run can use up its limit all by itself, so no more counts than others could have caused.
        Competitor.CPU_LIMIT: min(load.throttled_s, other_s) / load.window_s,
    }
    if load.own_io_bytes is not None and load.other_io_bytes is not None:
        other_bytes = max(load.other_io_bytes - _BACKGROUND_IO_BYTES, 0)
        found[Competitor.DISK_USERS] = other_bytes / max(load.own_io_bytes + load.other_io_bytes, 1)
    return {competitor: min(share, 1) for competitor, share in found.items()}


def competitors(load: HostLoad | None) -> dict[Competitor, float]:
    """Return the shares that made a round busy, which are none if it was quiet or if that is unknown."""
    return {who: share for who, share in shares(load).items() if share > _BUSY_SHARE}
