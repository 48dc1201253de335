"""How busy the machine was while something was timed.

The kernel counts processor time in ticks of 10 ms, which is longer than some saves. So the figures
cover a *window*: the whole round, with its untimed saves and its load. They are amounts and not
shares, so that those of several rounds can be added up.
"""

from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field

_Amount = Annotated[float, Field(ge=0, lt=2**63, allow_inf_nan=False)]


class HostLoad(BaseModel):
    """What other work was competing with one measurement. Of several hosts, it holds the worst."""

    model_config = ConfigDict(frozen=True)

    window_s: _Amount = 0
    #: The number of cores that durabench was allowed to run on.
    cores: _Amount = 0
    #: The time that durabench and the kernel's threads ran on those cores, and that other programs did.
    own_cpu_s: _Amount = 0
    other_cpu_s: _Amount = 0
    #: The time for which a hypervisor gave those cores to other virtual machines.
    steal_s: _Amount = 0
    #: The time for which a cgroup's CPU limit kept durabench from running.
    throttled_s: _Amount = 0
    #: What durabench read and wrote, and what else the target's device did. They are ``None`` where
    #: there is no device to watch, as on a network mount, or the kernel does not count our part.
    own_io_bytes: _Amount | None = None
    other_io_bytes: _Amount | None = None
