"""A link that drops in the middle of a save, and comes back a moment later.

A save may wait for the link, or raise an error. It must not hang, and what it acknowledges must be on
the server once the client has sent all that it means to.
"""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

from durabench.engines.engine import PlannedState, Recording
from durabench.engines.live.attempt import Attempt, PausedCall, saves_ended
from durabench.engines.live.points import cases_of, likeliest_first
from durabench.engines.live.runner import unreachable_states
from durabench.engines.live.states import state_of, undisturbed_state
from durabench.engines.mount.losses import MISSED
from durabench.engines.mount.runs import SiteRuns
from durabench.records.errors import UntestableError
from durabench.records.verdicts import Reason
from durabench.storage.mounts.service import OUTAGE_S, Service
from durabench.storage.mounts.site import service_of
from durabench.subjects.judge import CrashState
from durabench.system.linux.mounts import FORCE, try_unmount
from durabench.system.processes.children import forked, hung
from durabench.system.processes.patience import MOST_TIMEOUTS

_BOUND = "a drop before each call of the last save, with a run of like writes as one case"
_POLL_S = 0.02


def every_link_loss(runs: SiteRuns, seed: int) -> Recording:
    service_of(runs.site)
    run = runs.rehearse().run
    cases = [
        case
        for case in likeliest_first(cases_of(run.passed, seed), seed)
        if case.at.progress.in_focus and case.at.saves_ended < case.at.save
    ]
    if not cases:
        raise UntestableError(
            "The writer made no call under its directory during a save.",
            "Save into the directory that it is given.",
        )
    # A state takes seconds, so an earlier save is required only where it differs from the last.
    last_save = max(case.at.save for case in cases)
    in_last = {(case.kind, case.follows) for case in cases if case.at.save == last_save}
    states = [
        PlannedState(
            partial(_state, runs, case.at, run.passed),
            case.stands_for_its_run
            and (case.at.save == last_save or (case.kind, case.follows) not in in_last),
        )
        for case in cases
    ]
    return replace(
        Recording.of(states + unreachable_states(run), run.timeline.events), bound=_BOUND
    )


@contextmanager
def _state(runs: SiteRuns, at: PausedCall, calls: list[PausedCall]) -> Iterator[CrashState]:
    with runs.struck(partial(_drop, runs), at, calls) as run:
        if not run.point:
            yield undisturbed_state(run, MISSED)
            return
        reason, trouble = None, ""
        if (failure := run.writer.failure) and failure.symptoms.hung:
            reason, trouble = Reason.WRITER_FAILED, f"the link came back, but the writer {failure}"
        elif run.progress.saves_acked > at.progress.saves_acked:
            reason, trouble = Reason.HID_ERROR, "the save was acknowledged in spite of the drop"
        elif not (failure or run.progress.has_steps):
            reason, trouble = Reason.HID_ERROR, "the program succeeded in spite of the drop"
        yield replace(state_of(run, reason, trouble), position=at.position)


def _drop(runs: SiteRuns, run: Attempt, paused: PausedCall | None) -> None:
    assert paused
    service, limit_s = service_of(runs.site), (MOST_TIMEOUTS + 1) * runs.subject.timeout_s
    run.point, began_s = f"before {paused}", time.monotonic()
    with _aborted_after(limit_s, service):
        service.drop_link(OUTAGE_S)
        run.release(paused)
        # The next save would hide what this one left.
        while not run.writer.finished and saves_ended(run.progress) < paused.save:
            if (call := run.poll(_POLL_S)) and call.saves_ended < paused.save:
                run.release(call)
    if time.monotonic() > began_s + limit_s:
        run.writer.failure = hung(limit_s, held_up=False)
    time.sleep(max(began_s + OUTAGE_S - time.monotonic(), 0))
    if not run.writer.failure:
        runs.site.settle()
    runs.site.lose_client(run.directory)


@contextmanager
def _aborted_after(limit_s: float, service: Service) -> Iterator[None]:
    """Fail all calls on the mount after so long. Even a look at the writer's files waits for a hung one."""

    def watch(_: object) -> None:
        time.sleep(limit_s)
        try_unmount(service.point, FORCE)

    with forked(watch):
        yield
