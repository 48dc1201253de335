"""Learns from all the verdicts of a search which files the loader does without.

Most jobs write *side files*, such as logs, that no loader reads. A crash damages them as readily as it
damages a checkpoint, so one failed state cannot tell the two apart. The intact states can.

A file is *empty* when it has been opened and not yet written. Its data is *overdue* when it has been
acknowledged and not flushed. A side file is one that was seen in each condition in an intact state. One
alone is not enough: a file that is appended to only looks empty, a new checkpoint is not needed while it
is empty, and a filesystem may write overdue data of its own accord.

There are two exceptions. A file that is never overdue need only be seen empty after an earlier save had
filled it. And the model engine knows what each state lost, so there an overdue file is enough.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from durabench.records.schema import Event, Outcome
from durabench.records.verdicts import EngineName, Fault, Verdict
from durabench.report.analysis.event_index import EventIndex
from durabench.report.analysis.state_damage import StateDamage, damage_of
from durabench.report.analysis.unflushed import (
    TracedFile,
    UnflushedState,
    shows_saves,
    without_reads,
)

#: A trial's events, and its crash states.
JudgedTrial = tuple[Sequence[Event], Sequence[Outcome]]

#: With these verdicts the loader found no whole checkpoint, not even an old one.
NOTHING_WHOLE = (Verdict.LOST, Verdict.CORRUPT, Verdict.FAILED)


@dataclass(frozen=True)
class FileRoles:
    """What a search shows about the loader. With no arguments, it stands for knowing nothing."""

    #: The files whose contents the loader does without.
    side_files: frozenset[str] = frozenset()
    #: The files that keep a checkpoint from loading just by being there and empty.
    fatal_when_empty: frozenset[str] = frozenset()


@dataclass
class _Sightings:
    """The paths that have been seen in each condition."""

    intact_when_empty: set[str] = field(default_factory=set)
    #: Those of the above that an earlier save had filled.
    intact_when_emptied: set[str] = field(default_factory=set)
    fatal_when_empty: set[str] = field(default_factory=set)
    overdue: set[str] = field(default_factory=set)
    intact_when_overdue: set[str] = field(default_factory=set)
    #: Failures began with a call on the file, or came with damage to that file alone.
    implicated: set[str] = field(default_factory=set)


def file_roles(trials: Iterable[JudgedTrial]) -> FileRoles:
    seen, modelled = _Sightings(), False
    for events, outcomes in trials:
        # After an I/O error the writer goes on, so the events do not say what the loader found.
        crashes = [
            outcome
            for outcome in outcomes
            if outcome.fault in (Fault.KILL, Fault.POWER_CUT)
            and outcome.position is not None
            and (outcome.verdict.unsafe or outcome.verdict is Verdict.INTACT)
        ]
        modelled |= any(outcome.engine is EngineName.MODEL for outcome in crashes)
        _TrialWalk(without_reads(events), crashes, seen).walk()
    side_files = seen.intact_when_empty & seen.intact_when_overdue
    side_files |= seen.intact_when_emptied - seen.overdue
    if modelled:
        side_files |= seen.intact_when_overdue
    return FileRoles(
        frozenset(side_files - seen.implicated),
        frozenset(seen.fatal_when_empty - seen.intact_when_empty),
    )


class _TrialWalk:
    """Goes once through a trial's events, and notes what its crash states show at each of them."""

    def __init__(self, events: Sequence[Event], crashes: list[Outcome], seen: _Sightings) -> None:
        self._events, self._seen = events, seen
        self._saves_known = shows_saves(events)
        self._state = UnflushedState(save=0 if self._saves_known else 1)
        self._crashes_after: dict[int, list[Outcome]] = defaultdict(list)
        index = EventIndex(events)
        for crash in crashes:
            self._crashes_after[index.events_before(crash)].append(crash)
        self._last_call: Event | None = None
        #: The positions of the last forced commit and the last forced write-back.
        self._committed_at = self._written_back_at = 0
        #: The last event was a flush of the disk's cache, and the next one is not.
        self._disk_is_quiet = False
        #: The calls since the last event with crash states, or ``None`` if any of those failed.
        self._calls_since_intact: list[Event] | None = None
        #: The empty file with which the last kill failed, while no call has touched any other.
        self._empty_at_failed_kill: str | None = None
        self._end_of_audit = self._find_end_of_audit(crashes)

    def _find_end_of_audit(self, crashes: list[Outcome]) -> int | None:
        """Return the last judged position before a write-back, if the program had finished by then.

        A program does not say when it acknowledges, so its data is taken to be due only at its end.
        """
        last_call = max((e.position for e in self._events if e.kind == "call"), default=0)
        write_backs = [e.position for e in self._events if e.writes_back and e.position > last_call]
        positions = [crash.position or 0 for crash in crashes]
        if write_backs:
            positions = [position for position in positions if position < write_backs[0]]
        return max((position for position in positions if position >= last_call), default=None)

    def walk(self) -> None:
        for count, event in enumerate(self._events, start=1):
            self._follow(event)
            following = self._events[count : count + 1]
            self._disk_is_quiet = event.kind == "flush" and all(
                e.kind != "flush" for e in following
            )
            if crashes := self._crashes_after.get(count):
                self._note_empty_files(crashes)
                self._note_first_failures(crashes)
                self._note_recovery(crashes)
                for crash in crashes:
                    if crash.fault is Fault.POWER_CUT:
                        self._note_overdue_files(crash)

    def _follow(self, event: Event) -> None:
        self._state.follow(event)
        if event.kind == "commit":
            self._committed_at = event.position
        if event.writes_back:
            self._written_back_at = event.position
        if event.kind == "call" and event.paths:
            self._last_call = event
            if event.paths != [self._empty_at_failed_kill] or event.action == "delete":
                self._empty_at_failed_kill = None
            if self._calls_since_intact is not None:
                self._calls_since_intact.append(event)

    def _note_empty_files(self, crashes: list[Outcome]) -> None:
        call = self._last_call
        file = self._state.files.get(call.paths[-1]) if call else None
        if not call or not file or call.action not in ("open", "close", "resize"):
            return
        # A change of size that empties a file counts as both its opening and a write.
        if file.opened_at < file.written_at:
            return
        showing = [crash for crash in crashes if self._shows_opening(crash, file)]
        if showing and all(crash.verdict is Verdict.INTACT for crash in showing):
            self._seen.intact_when_empty.add(call.paths[-1])
            if file.has_data and (file.made_by < self._state.save or not self._saves_known):
                self._seen.intact_when_emptied.add(call.paths[-1])

    def _shows_opening(self, crash: Outcome, file: TracedFile) -> bool:
        """Return whether the loader saw the file as its last opening left it."""
        if crash.fault is Fault.KILL:
            return True
        if crash.engine is EngineName.MODEL:
            damage = damage_of(crash)
            undone = damage.may_have_undone(file.opened_at)
            return not undone and not (file.unflushed and damage.may_have_damaged(file.number))
        # A commit is marked as it starts, and is sure to be whole only once the disk falls quiet.
        return self._committed_at > file.opened_at and self._disk_is_quiet

    def _note_first_failures(self, crashes: list[Outcome]) -> None:
        calls = self._calls_since_intact
        failures = [crash for crash in crashes if crash.verdict.unsafe]
        if not failures:
            # States that follow one call may lie on both sides of its commit, so that call is kept.
            self._calls_since_intact = [self._last_call] if self._last_call else []
            return
        self._calls_since_intact = None
        unreadable = [crash for crash in failures if crash.verdict in NOTHING_WHOLE]
        if len(failures) < len(crashes):
            self._note_lone_damage(failures)
        if not calls or not unreadable:
            return
        path = calls[-1].paths[-1]
        # The model says what its power cuts lost, which is better evidence than when they struck.
        by_timing = any(
            crash.fault is Fault.KILL or self._may_have_lost_nothing(crash) for crash in unreadable
        )
        if by_timing and calls[-1].action in ("open", "write", "resize", "flush", "close"):
            self._seen.implicated.add(path)
        changes = [call for call in calls[1:] or calls if call.action not in ("flush", "close")]
        created = [(call.action, call.paths) for call in changes] == [("open", [path])]
        if created and by_timing:
            self._seen.fatal_when_empty.add(path)

    def _note_recovery(self, crashes: list[Outcome]) -> None:
        """Implicate a file if kills failed while it was empty, and filling it was all that helped."""
        kills = [crash for crash in crashes if crash.fault is Fault.KILL]
        if any(kill.verdict in NOTHING_WHOLE for kill in kills):
            if self._last_call and self._last_call.action == "open":
                self._empty_at_failed_kill = self._last_call.paths[-1]
        elif kills and self._empty_at_failed_kill:
            self._seen.implicated.add(self._empty_at_failed_kill)
            self._seen.fatal_when_empty.add(self._empty_at_failed_kill)

    def _may_have_lost_nothing(self, crash: Outcome) -> bool:
        damage = damage_of(crash)
        return not damage.known or not (damage.undone or self._damaged_by(damage))

    def _damaged_by(self, damage: StateDamage) -> list[str]:
        files = self._state.files.items()
        return [path for path, f in files if f.unflushed and damage.may_have_damaged(f.number)]

    def _note_lone_damage(self, failures: list[Outcome]) -> None:
        """Implicate a file if a state of the model failed with nothing else lost."""
        for damage in map(damage_of, failures):
            if damage.known and not damage.undone and len(paths := self._damaged_by(damage)) == 1:
                self._seen.implicated.update(paths)

    def _note_overdue_files(self, crash: Outcome) -> None:
        state = self._state
        if not self._saves_known and crash.position != self._end_of_audit:
            return
        due_save = state.saves_acked if self._saves_known else state.save
        damage = damage_of(crash)
        # A loader that returned a later step had no need of this save's files.
        relied_on = crash.verdict is Verdict.INTACT and crash.loaded_step == crash.acked_step
        for path, file in state.files.items():
            if not file.unflushed or file.written_by != due_save:
                continue
            self._seen.overdue.add(path)
            if crash.engine is not EngineName.MODEL:
                lost = self._written_back_at < file.written_at
            elif file.overwritten:
                # Its earlier contents may serve the loader as well, as those of a config file do.
                lost = damage.surely_garbled(file.number)
            else:
                lost = damage.surely_damaged(file.number)
            if lost and relied_on:
                self._seen.intact_when_overdue.add(path)
