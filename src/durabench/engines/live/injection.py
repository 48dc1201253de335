"""Makes one planned error happen in one run, with all the damage that a real one could do.

The job goes on after the error, and a later save may cover up what an earlier one left. So the run has
a *stop* at the end of each save from the failed one on, where its state is noted for the judge.
"""

import errno
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from durabench.engines.live.attempt import Attempt, CallId, PausedCall, saves_ended
from durabench.engines.live.error_plan import NO_SPACE, PlannedError, errors_of
from durabench.engines.live.flushed_copies import FlushedCopies
from durabench.engines.live.flushed_names import FlushedNames, NameChange
from durabench.engines.live.short_writes import cut_short
from durabench.records.verdicts import Reason
from durabench.subjects.directory_copy import DirectoryCopy
from durabench.system.processes.children import ChildRaisedError, hung
from durabench.system.processes.patience import Patience
from durabench.system.scratch.folders import remove_tree
from durabench.system.syscalls.calls import FileCall


@dataclass(frozen=True)
class Stop:
    """The state of a run at the end of a save, or at a power cut in the save after a failed one."""

    #: It is ``None`` if no snapshots are taken. The state then exists only in the run's directory.
    snapshot: DirectoryCopy | None
    #: The changes of name that are still to be taken back.
    lost_names: list[NameChange]
    output: bytes
    point: str
    calls_passed: int
    reason: Reason | None = None
    trouble: str = ""

    @property
    def digest(self) -> Hashable:
        """It is equal for stops with the same files. ``None`` is equal to none."""
        return self.snapshot.digest if self.snapshot and not self.lost_names else None


@dataclass(frozen=True)
class Rehearsed:
    """What the rehearsal has shown, as far as an injection needs it."""

    calls: list[PausedCall]
    #: How long a save may take once a call has failed.
    limit_s: float
    paths: frozenset[tuple[str, ...]] = field(repr=False)

    def opens_to_flush(self, paused: PausedCall) -> bool:
        """Whether a call opens what its thread's next call flushes."""
        thread = paused.call.notification.thread_id
        later = (other.call for other in self.calls[paused.position + 1 :])
        following = next((call for call in later if call.notification.thread_id == thread), None)
        flushes = following is not None and following.action == "flush"
        return flushes and paused.call.action == "read" and not paused.call.transfers


class Injection:
    """Follows one run. Its ``strike`` starts afresh each time that it is called."""

    _names_class = FlushedNames

    def __init__(
        self,
        error: PlannedError,
        wanted: CallId,
        rehearsed: Rehearsed,
        copies: Path,
        takes_snapshots: bool,
    ) -> None:
        """``copies`` is a folder for the files and names as they were last flushed."""
        self._error, self._wanted, self._rehearsed = error, wanted, rehearsed
        self._copies, self._takes_snapshots = copies, takes_snapshots

    def strike(self, run: Attempt) -> None:
        self._start(run)
        run.writer.before_output = partial(self._before_output, run)
        for paused in run.calls():
            if self._struck is None:
                self._retrying.renew()
            elif self._retrying.spent():
                run.writer.failure = hung(self._rehearsed.limit_s, self._retrying.held_up)
                return
            if self._struck is None and paused.id == self._wanted and self._fits(paused.call):
                self._inject(run, paused)
            elif self._is_repeat(paused) and self._error.lasting:
                self._damage(paused)
                run.release(paused, self._error.error_number)
            else:
                self._retried |= self._is_repeat(paused)
                self._allow(run, paused)

    def stops(self, run: Attempt) -> list[Stop]:
        """Return the stops of a run that has ended. The last is the state of its directory."""
        return [*self._stops, self._stop(run)]

    def got_past(self, run: Attempt) -> bool:
        """Whether the saver made the call again and raised nothing, which a lasting error may change."""
        return self._retried and not (self._raised(run) or run.writer.failure)

    def _raised(self, run: Attempt) -> bool:
        """Whether a save has failed since the error. One that was refused before it does not count."""
        struck = self._struck
        return struck is not None and run.progress.saves_failed > struck.progress.saves_failed

    def _acked_since(self, run: Attempt) -> bool:
        """Whether the save that the error struck was acknowledged, or a later one."""
        if not (struck := self._struck):
            return False
        return run.progress.saves_acked + struck.progress.saves_failed >= struck.save

    def _start(self, run: Attempt) -> None:
        at = self._error.case.at
        remove_tree(self._copies)
        self._copies.mkdir()
        run.prepare_to_copy()
        self._mirror = run.mirror
        self._flushed: FlushedCopies | None = None
        self._names: FlushedNames | None = None
        if at.call.action in ("flush", "close") and not run.mirror:
            self._flushed = FlushedCopies(run.directory, self._copies / "flushed")
        if at.call.action == "flush" or self._rehearsed.opens_to_flush(at):
            self._names = self._names_class(run.directory, self._copies / "names", run.mirror)
        # Each call is a sign of life, so a writer that retries for ever needs a limit of its own.
        self._retrying = Patience([run.writer.child.pid], self._rehearsed.limit_s)
        self._struck: PausedCall | None = None
        self._lift_limit: Callable[[], None] | None = None
        self._retried = False
        self._stops: list[Stop] = []
        #: How many saves had ended at the last stop, and how many stops there have been.
        self._saves_ended = self._stops_made = 0

    def _fits(self, call: FileCall) -> bool:
        # Threads may put a slightly different call in the planned one's place.
        return self._error.error_number in errors_of(call) or (
            call.action == "open" and self._error.error_number in NO_SPACE
        )

    def _is_repeat(self, paused: PausedCall) -> bool:
        """Whether the error would fail this call too, if it lasted."""
        struck, call = self._struck, paused.call
        if not struck or paused.saves_ended >= struck.save or not self._fits(call):
            return False
        if call.action == "write" and self._error.error_number in NO_SPACE:
            return True
        # A save may try again under a new temporary name.
        new_name = paused.progress.saves_begun > 0 and call.paths not in self._rehearsed.paths
        return call.action == struck.call.action and (call.paths == struck.call.paths or new_name)

    def _allow(self, run: Attempt, paused: PausedCall) -> None:
        if self._names and paused.save >= self._error.case.at.save:
            self._stop_for_a_power_cut(run, paused, self._names)
            self._names.before(paused.call, paused.save)
        if self._flushed and not self._stops_made:
            self._flushed.before(paused.call)
        run.release(paused)

    def _stop_for_a_power_cut(self, run: Attempt, paused: PausedCall, names: FlushedNames) -> None:
        """Make a stop before the flush that would mend what a failed save has left unflushed."""
        call = paused.call
        if not (self._stops and call.action == "flush" and call.places[0].is_dir()):
            return
        if (
            self._raised(run)
            and not self._acked_since(run)
            and (lost := names.lost_in_a_power_cut())
        ):
            snapshot = run.copy(self._stops[-1].snapshot)
            point = f"{run.point}; the job then went on, and lost power before {paused}"
            trouble = "the next save deleted files while the failed one's names were not durable"
            output, passed = bytes(run.writer.output), len(run.passed)
            self._stops.append(
                Stop(snapshot, lost, output, point, passed, Reason.CUT_AFTER_ERROR, trouble)
            )

    def _damage(self, paused: PausedCall) -> None:
        if (files := self._flushed or self._mirror) and paused.call.action in ("flush", "close"):
            files.discard(paused.call)
        if self._names:
            self._names.fail(paused.call, paused.save)

    def _inject(self, run: Attempt, paused: PausedCall) -> None:
        error = self._error
        self._damage(paused)
        run.point = f"{errno.errorcode[error.error_number]} at {paused}"
        fills_disk = error.lasting and error.error_number in NO_SPACE
        if fills_disk and paused.call.action == "write":
            self._lift_limit = cut_short(paused.call)
        if self._lift_limit:
            run.point += ", which was cut short"
        if error.lasting:
            run.point += ", and at all later writes" if fills_disk else ", and at each retry"
        self._struck, self._saves_ended = paused, paused.save - 1
        run.release(paused, 0 if self._lift_limit else error.error_number)

    def _before_output(self, run: Attempt) -> None:
        """Make a stop if the writer has ended a save, and is about to announce the next."""
        if not self._struck or saves_ended(run.progress) <= self._saves_ended:
            return
        saves_judged = self._error.saves_judged
        if saves_judged == 1 or (saves_judged and self._stops_made and self._acked_since(run)):
            run.writer.kill()
            return
        if self._takes_snapshots:
            self._stops.append(self._stop(run))
        if self._lift_limit:
            self._lift_limit()
        if self._names:
            self._names.end_save(raised=self._raised(run))
        self._saves_ended = saves_ended(run.progress)
        self._stops_made += 1
        self._retrying.renew()

    def _stop(self, run: Attempt) -> Stop:
        progress, failure = run.progress, run.writer.failure
        acked_since = self._acked_since(run)
        point, reason, trouble = run.point, None, ""
        if self._stops_made and progress.saves_begun:
            point += f"; the job then went on to step {progress.begun_step}"
        if failure and self._raised(run):
            reason = Reason.WRITER_FAILED
            trouble = f"the same instance could not save again after the error: it {failure}"
        elif failure and not isinstance(failure, ChildRaisedError):
            reason = Reason.WRITER_FAILED
            trouble = f"the caller never heard of the error: the writer {failure}"
        elif acked_since and not self._raised(run):
            reason, trouble = Reason.HID_ERROR, "it hid the error and acknowledged the step"
        snapshot = None
        if self._takes_snapshots:
            snapshot = run.copy(self._stops[-1].snapshot if self._stops else None)
        lost = self._names.lost() if self._names and acked_since else []
        return Stop(
            snapshot, lost, bytes(run.writer.output), point, len(run.passed), reason, trouble
        )
