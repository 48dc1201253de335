"""Says how fast a run judged its crash states, by the clock and by processor time."""

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import typer

from durabench.records.result_reader import read_result
from durabench.records.schema import Trial
from durabench.system.processes.children import adopt_orphans

_MINUTE_S = 60


def _processor_s() -> float:
    """Return the time of this process, and of every descendant that has ended."""
    with suppress(ChildProcessError):
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass
    times = os.times()
    return times.user + times.system + times.children_user + times.children_system


@contextmanager
def rate_reported(path: Path) -> Iterator[None]:
    """Print the rate of the searches that the block writes to a result file."""
    # A killed writer's time would otherwise be counted to whichever process adopts it.
    adopt_orphans()
    began_s, used_before_s = time.monotonic(), _processor_s()
    yield
    taken_s, used_s = time.monotonic() - began_s, _processor_s() - used_before_s
    if states := sum(r.states_tried for r in read_result(path) if isinstance(r, Trial)):
        typer.echo(
            f"Judged {states:,} crash states in {taken_s:.0f} s: {states * _MINUTE_S / taken_s:.0f} a "
            f"minute, and {states * _MINUTE_S / used_s:.0f} for each minute of processor time.",
            err=True,
        )
