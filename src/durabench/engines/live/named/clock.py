"""A clock that steps back before each save, and one that stands still.

Under the first, each checkpoint looks older than the one before. Under the second, all have one time, as
quick saves do on a filesystem that counts whole seconds. Times of birth, and clocks that native code
reads for itself, are left out.
"""

from functools import partial
from pathlib import Path

from durabench.engines.engine import Recording
from durabench.engines.live.attempt import Attempt, attempt
from durabench.engines.live.named.file_times import FileTimes
from durabench.engines.live.named.planning import planned, state_after
from durabench.engines.live.runner import Runner
from durabench.subjects.judge import CrashState
from durabench.subjects.named.clock import NS_BACK_PER_SAVE, SteppedClock

_BOUND = (
    "file times that step back and that stand still, after every acknowledgement and after each "
    "save's first deletions"
)


def every_clock_step(subject: SteppedClock, scratch: Path) -> Recording:
    rehearsal, runner = (
        attempt(subject, scratch, partial(_follow, back=True)),
        Runner(subject, scratch),
    )
    deleting = {p.progress.saves_begun for p in rehearsal.passed if p.call.action == "delete"}

    def state(saves: int, back: bool, kill: bool = False) -> CrashState:
        strike = partial(_follow, back=back, kill_in=saves if kill else None)
        shorter = subject.ending_after(saves)
        return state_after(attempt(shorter, runner.scratch, strike, explained=False))

    every_save = range(1, subject.steps + 1)
    states = [
        planned(partial(state, saves, back)) for back in (True, False) for saves in every_save
    ]
    # A save that deletes first may delete the newest checkpoint, which only a kill then shows.
    states += [planned(partial(state, n, True, kill=True)) for n in every_save if n in deleting]
    recording = Recording.of(states, rehearsal.timeline.events)
    recording.bound, recording.lane = _BOUND, runner.lane
    return recording


def _follow(run: Attempt, back: bool, kill_in: int | None = None) -> None:
    """Keep the files' times to the faulty clock. In the save ``kill_in``, stop after a deletion."""
    times, deleted = FileTimes(run.directory), False
    clock = "with file times that " + ("step back at each save" if back else "are all equal")

    def set_times() -> None:
        now_ns = times.start_ns - back * run.progress.saves_begun * NS_BACK_PER_SAVE
        times.set_new_ones(now_ns)
        if back:
            times.touch_those_after(now_ns)

    for paused in run.calls():
        if paused.call.action != "write":
            set_times()
        if deleted and paused.call.action != "delete":
            run.point = f"{clock}, killed before {paused}"
            return
        deleted |= paused.call.action == "delete" and paused.progress.saves_begun == kill_in
        run.release(paused)
    set_times()
    run.point = f"{clock}, after step {run.progress.acked_step}"
