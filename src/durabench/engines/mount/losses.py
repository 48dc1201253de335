"""The loss of a mount's client with its cache, and that of the server's power as well.

The client dies before the writer does. Otherwise the writer's files would be closed, and on most mounts a
close sends the file to the server.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from durabench.engines.engine import PlannedState, Recording
from durabench.engines.live.attempt import Attempt, PausedCall
from durabench.engines.live.points import cases_of, likeliest_first
from durabench.engines.live.runner import unreachable_states
from durabench.engines.live.states import state_of, undisturbed_state
from durabench.engines.mount.runs import Rehearsal, SiteRuns
from durabench.records.verdicts import Reason
from durabench.storage.mounts.site import service_of
from durabench.subjects.judge import CrashState

_BOUND = "a loss before each call, with a run of like writes as one case, and at the end"
_INSIDE = ", and between any two requests by which a call changes files"
_TWO_CUTS = ", each with and without a commit of the server's journal"
MISSED = "The writer ended without reaching the point at which the fault was to strike."
_IF_UNFLUSHED_WERE_LOST = (
    "This test sees even bytes that were never flushed, perhaps only because it makes the client send "
    "them, as on Lustre. If a real loss of the client took those of {}, the checkpoint would not come "
    "back. Flush each file before it is renamed or acknowledged."
)
#: A call that is to be held at one of its requests has this long to send it.
_REQUEST_WAIT_S = 10.0
#: Of a call's many requests, as in the rename of a folder, so many at each end are required.
_REQUESTS_AT_EACH_END = 3


@dataclass(frozen=True)
class _Loss:
    """One moment of the rehearsal, and what is lost there."""

    #: The call at which it strikes, or ``None`` for the end of the run.
    at: PausedCall | None
    required: bool
    #: So many of that call's requests have been answered.
    requests: int = 0
    #: The run ends as the writer prints for this time, before its exit can close any file.
    at_print: int = 0
    power_cut: bool = False
    after_commit: bool = False
    #: Unflushed files are emptied afterwards, because the site may have kept what a real loss would not.
    empties: bool = False


def every_client_loss(runs: SiteRuns, seed: int) -> Recording:
    rehearsal = runs.rehearse()
    losses = _moments(rehearsal, seed)
    if runs.keeps_unflushed:
        losses += [
            replace(loss, empties=True)
            for loss in losses
            if loss.required and rehearsal.unflushed[loss.at.position if loss.at else -1]
        ]
    return _recording(runs, rehearsal, losses, _BOUND + (_INSIDE if runs.site.service else ""))


def every_power_cut(runs: SiteRuns, seed: int) -> Recording:
    service_of(runs.site)
    rehearsal = runs.rehearse()
    cuts = [
        replace(loss, power_cut=True, after_commit=after_commit)
        for loss in _moments(rehearsal, seed)
        for after_commit in (False, True)
    ]
    return _recording(runs, rehearsal, cuts, _BOUND + _INSIDE + _TWO_CUTS)


def _moments(rehearsal: Rehearsal, seed: int) -> list[_Loss]:
    """Return the end of the run first, since all has been promised by then."""
    calls = rehearsal.run.passed
    in_focus = {paused.position for paused in calls if paused.progress.in_focus}
    # The first call after a save shows what that save left, even if the next is not under test.
    wanted = in_focus | {position + 1 for position in in_focus}
    ends = dict.fromkeys([rehearsal.prints, 0])
    losses = [_Loss(None, required=True, at_print=number) for number in ends]
    for case in likeliest_first(cases_of(calls, seed), seed):
        if case.at.position in wanted:
            losses.append(_Loss(case.at, case.certain and case.stands_for_its_run))
        if case.at.position in in_focus and not case.at.call.transfers:
            last = rehearsal.changes[case.at.position] - 1
            for requests in range(1, last + 1):
                near_an_end = min(requests - 1, last - requests) < _REQUESTS_AT_EACH_END
                required = case.certain and (near_an_end or requests == last // 2)
                losses.append(_Loss(case.at, required, requests))
    return losses


def _recording(runs: SiteRuns, rehearsal: Rehearsal, losses: list[_Loss], bound: str) -> Recording:
    run = rehearsal.run
    states = [PlannedState(partial(_state, runs, run.passed, x), x.required) for x in losses]
    return replace(Recording.of(states + unreachable_states(run), run.timeline.events), bound=bound)


@contextmanager
def _state(runs: SiteRuns, calls: list[PausedCall], loss: _Loss) -> Iterator[CrashState]:
    position = loss.at.position + bool(loss.requests) if loss.at else len(calls)
    with runs.struck(partial(_lose, runs, loss), loss.at, calls, loss.at_print) as run:
        if not run.point:
            yield undisturbed_state(run, MISSED)
            return
        reason, trouble = Reason.INSIDE_CALL if loss.requests else None, ""
        if loss.empties:
            names = sorted(runs.unflushed)
            reason = Reason.LOSS_ASSUMED
            trouble = _IF_UNFLUSHED_WERE_LOST.format(" and ".join(names))
            run.point += ", with its unflushed files emptied"
            for path in filter(Path.is_file, (run.directory / name for name in names)):
                path.write_bytes(b"")
        yield replace(state_of(run, reason, trouble), position=position)


def _lose(runs: SiteRuns, loss: _Loss, run: Attempt, paused: PausedCall | None) -> None:
    point = f"before {paused}"
    if not paused:
        point = (
            "after the writer had ended" if run.writer.finished else "at the writer's last output"
        )
    if paused and loss.requests:
        service = service_of(runs.site)
        service.hold_change(service.changes_sent() + loss.requests + 1)
        run.release(paused)
        # The writer can print nothing meanwhile, since that is a call which waits for an answer too.
        held = service.wait_until_held(_REQUEST_WAIT_S)
        point = f"in {paused}, after {loss.requests} of its requests" if held else f"after {paused}"
    runs.site.lose_client(run.directory)
    if loss.power_cut:
        service_of(runs.site).cut_power(loss.after_commit)
        point += ", just after the server's journal was committed" if loss.after_commit else ""
    run.point = point
