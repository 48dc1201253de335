"""Kills a program right after it has printed a line.

A *burst* is the output between two calls. The kill before the second call comes right after the burst's
last line. But a check may demand more after an earlier line, so those get kills of their own.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

from durabench.engines.engine import PlannedState
from durabench.engines.live.attempt import Attempt
from durabench.engines.live.programs.lines import after_printing, ends_line, lines_of, shape_of
from durabench.engines.live.programs.runner import directory_in
from durabench.engines.live.runner import Runner
from durabench.engines.live.states import state_of, undisturbed_state
from durabench.subjects.judge import CrashState
from durabench.system.syscalls.selection import CHANGES

_MISSED = "The program ended without printing the line after which it was to be killed."


def kills_after_lines(runner: Runner, rehearsal: Attempt) -> list[PlannedState]:
    output = bytes(rehearsal.writer.output)
    burst_ends = iter([*(p.progress.printed_bytes for p in rehearsal.passed), len(output)])
    # For each position and shape, the numbers of the lines that are not the last of their burst.
    like: dict[tuple[int, bytes], list[int]] = {}
    position, burst_end_bytes, end_bytes = 0, next(burst_ends), 0
    for number, line in enumerate(lines_of(output), start=1):
        end_bytes += len(line)
        while burst_end_bytes < end_bytes:
            position, burst_end_bytes = position + 1, next(burst_ends)
        if end_bytes < burst_end_bytes:
            like.setdefault((position, shape_of(line)), []).append(number)
    kills = [
        (number, position, shape)
        for (position, shape), numbers in like.items()
        for number in sorted({numbers[0], numbers[-1]})
    ]

    def planned(number: int, position: int, shape: bytes) -> PlannedState:
        return PlannedState(
            partial(_killed_after, runner, number, position),
            required=True,
            smaller=lambda: (planned(*k) for k in kills if k[0] < number and k[2] == shape),
        )

    return [planned(*kill) for kill in kills]


@contextmanager
def _killed_after(runner: Runner, number: int, position: int) -> Iterator[CrashState]:
    run = runner.run(partial(_after_line, number=number), CHANGES)
    yield (
        replace(state_of(run), position=position) if run.point else undisturbed_state(run, _MISSED)
    )


def _after_line(run: Attempt, number: int) -> None:
    lines: list[bytes] = []
    read_bytes = 0

    def strike_if_due() -> None:
        nonlocal read_bytes
        output = run.writer.output
        if ends_line(output):
            lines.extend(lines_of(output[read_bytes:]))
            read_bytes = len(output)
        if len(lines) >= number and not run.point:
            run.writer.kill()
            run.point = (
                after_printing(lines[-1].replace(bytes(directory_in(run.directory)), b"{dir}"))
                or "after an empty line"
            )

    run.writer.before_output = strike_if_due
    for paused in run.calls():
        strike_if_due()
        if run.point:
            return
        run.release(paused)
    # One write may have printed this line together with all the rest.
    strike_if_due()
