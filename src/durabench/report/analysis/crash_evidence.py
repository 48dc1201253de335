"""Works out which files one crash state can have lost or damaged, from the calls of its trial.

A cause may name only these files. A file is left out if it was whole and flushed, if it still had a
temporary name that no loader reads, if the state is known to have kept it, or if it is a side file.
"""

import itertools
from collections.abc import Sequence
from functools import cached_property

from durabench.records.schema import Action, Event, Outcome, Target
from durabench.records.verdicts import EngineName, Fault, Verdict
from durabench.report.analysis.event_index import EventIndex, failed_call
from durabench.report.analysis.file_roles import NOTHING_WHOLE, FileRoles
from durabench.report.analysis.history import last_touch
from durabench.report.analysis.state_damage import damage_of
from durabench.report.analysis.unflushed import (
    CALLS_THAT_COPY,
    Deletion,
    NewName,
    TracedFile,
    shows_saves,
    unflushed_after,
    with_parents,
    without_reads,
)

_ACTIONS_THAT_BUILD = ("open", "write", "resize", "rename", "link", "mkdir")
_SAVES_TO_SEE_NAMING = 2


class CrashEvidence:
    """What the trial's events show about one unsafe crash state."""

    def __init__(
        self,
        outcome: Outcome,
        events: Sequence[Event],
        target: Target,
        others: Sequence[Outcome],
        roles: FileRoles,
        set_aside: frozenset[str] = frozenset(),
    ) -> None:
        """``events`` are the whole trial's, and ``others`` are the trial's other crash states.

        The paths in ``set_aside`` are taken to be unharmed, to see what else can explain the state.
        """
        self.roles, self._set_aside = roles, set_aside
        self.outcome, self.target, self.damage = outcome, target, damage_of(outcome)
        self.power_cut = outcome.fault is Fault.POWER_CUT
        self.nothing_whole = outcome.verdict in NOTHING_WHOLE
        self.on_image_without_journal = (
            outcome.engine is EngineName.BLOCK and target.journal is False
        )
        self.saves_known = shows_saves(events)
        self._events, self._others = without_reads(events), others
        count = EventIndex(events).events_before(outcome)
        self._before, self._after = without_reads(events[:count]), without_reads(events[count:])
        self.last_call = next((e for e in reversed(self._before) if e.kind == "call"), None)
        #: The last call is the one that was made to fail. A failed read is not among the events here.
        self._last_call_failed = self.last_call is failed_call(outcome, events)
        self.at_fault = unflushed_after(self._effective_events(), self.saves_known)
        #: The state at the end of the trial, had there been no fault.
        self.at_end = unflushed_after([e for e in events if e.kind != "commit"], self.saves_known)

    def _effective_events(self) -> list[Event]:
        """Return the events before the fault, less any flush or commit that had no effect."""
        events = [event for event in self._before if event.kind != "flush"]
        if self.on_image_without_journal:
            events = [event for event in events if event.kind != "commit"]
        if events and self._had_no_effect(events[-1]):
            events.pop()
        return events

    def _had_no_effect(self, last: Event) -> bool:
        if self.outcome.fault is Fault.IO_ERROR:
            return self._last_call_failed and last.action not in ("write", "resize")
        # The block engine marks a flush or a commit as it starts.
        unfinished = last.action == "flush" or last.kind == "commit"
        return unfinished and self.outcome.engine is EngineName.BLOCK

    @property
    def shows_naming(self) -> bool:
        """Whether the trial has enough saves to show if each writes a new name or the same one."""
        return self.at_end.saves_acked >= _SAVES_TO_SEE_NAMING

    @property
    def unseen_data_may_be_lost(self) -> bool:
        """Whether a file whose writes no event shows may be what the fault harmed."""
        return not self.damage.known and any(file.unseen for file in self.at_fault.files.values())

    @property
    def unfinished_save(self) -> int | None:
        """The save that had begun and was not yet acknowledged, if there was one."""
        state = self.at_fault
        return state.save if state.save > state.saves_acked else None

    @cached_property
    def rest_of_save(self) -> list[Event]:
        """The calls that the unfinished save had yet to make, a failed one included."""
        if self.unfinished_save is None:
            return []
        rest = list(itertools.takewhile(lambda event: event.kind != "ack", self._after))
        if self._last_call_failed and self.last_call:
            rest.insert(0, self.last_call)
        return [event for event in rest if event.kind == "call" and event.paths]

    @cached_property
    def save_is_complete(self) -> bool:
        """Whether the last save to begin had made all its files, even if it had not flushed them."""
        if self.saves_known and self.at_end.saves_acked < self.at_fault.save:
            return False  # The events end before this save does.
        building = (event for event in self.rest_of_save if event.action in _ACTIONS_THAT_BUILD)
        return all(event.paths[-1] in self.roles.side_files for event in building)

    @cached_property
    def _names_given_up(self) -> set[str]:
        # A program may delete a file long afterwards, as an old checkpoint.
        actions = ("rename", "delete") if self.saves_known else ("rename",)
        return {event.paths[0] for event in self.rest_of_save if event.action in actions}

    @cached_property
    def names_to_come(self) -> list[str]:
        """The final names of the files that the unfinished save had yet to make or finish."""
        paths = (e.paths[-1] for e in self.rest_of_save if e.action in _ACTIONS_THAT_BUILD)
        final = (path for path in dict.fromkeys(paths) if not self.is_temporary(path))
        return [path for path in final if self.may_be_read(path)]

    def is_set_aside(self, path: str) -> bool:
        return not self._set_aside.isdisjoint(with_parents(path))

    def may_be_read(self, path: str) -> bool:
        """Return whether the file's contents can matter to the loader."""
        return path not in self.roles.side_files and not self.is_set_aside(path)

    def last_call_on(self, path: str, *actions: Action) -> Event | None:
        """Return the last call of these kinds that came before the fault."""
        touch = last_touch(path, self._before, *actions)
        return touch.event if touch else None

    def calls_in_save_after(self, position: int) -> list[Event]:
        """Return the calls that followed a position in the same save, had there been no fault."""
        later = (event for event in self._events if event.position >= position)
        in_save = itertools.takewhile(lambda event: event.kind != "ack", later)
        return [e for e in in_save if e.kind == "call" and e.paths and e.position > position]

    def written_in_save_before(self, position: int) -> set[str]:
        """Return the paths that the save at this position had written to before it."""
        earlier = (event for event in reversed(self._events) if event.position < position)
        in_save = itertools.takewhile(lambda event: event.kind != "begin", earlier)
        return {event.paths[-1] for event in in_save if event.action == "write" and event.paths}

    def is_temporary(self, path: str) -> bool:
        """Return whether the unfinished save wrote this file, and would rename or delete it again."""
        file = self.at_fault.files.get(path)
        if file and file.written_by != self.unfinished_save:
            return False
        return not self._names_given_up.isdisjoint(with_parents(path))

    def is_present(self, path: str) -> bool:
        """Return whether a loader may find the file: it has its final name, which was not undone."""
        names = (self.at_fault.unflushed_names.get(name) for name in with_parents(path))
        undone = any(new and self.damage.surely_undid(new.position) for new in names)
        return not undone and not self.is_temporary(path)

    def is_replaced_by_every_save(self, path: str) -> bool:
        return len(self.at_end.renamed_to.get(path, ())) > 1

    def is_backup(self, path: str) -> bool:
        """Return whether the name is new, and holds what an earlier save left under another."""
        new = self.at_fault.unflushed_names.get(path)
        moved_aside = (d for d in self.at_fault.deletions if not d.unseen)
        return new is not None and any(d.position == new.position for d in moved_aside)

    def is_overwritten(self, path: str) -> bool:
        """Return whether the file's writes destroy what an earlier save left under its name."""
        file = self.at_fault.files[path]
        # Only the model engine numbers files, and it sees every write that destroys earlier bytes.
        if file.overwritten or file.number is not None:
            return file.overwritten
        # Other engines do not see that a file was already there, so the later saves have to show it.
        if self.saves_known:
            return path in self.at_end.overwritten and file.first_path == path
        return file.opened_at > file.written_at and file.has_data

    def is_copied(self, path: str) -> bool:
        """Return whether the file's latest contents are, or were about to be, a copy of another's."""
        writes = (e for e in self.rest_of_save if e.action == "write" and e.paths[-1] == path)
        if path in self.half_written and (write := next(writes, None)):
            return write.call in CALLS_THAT_COPY
        return self.at_fault.files[path].copied

    def will_be_flushed(self, path: str) -> bool:
        """Return whether the unfinished save was going to flush this path, had there been no fault."""
        return path in self._flushes_to_come

    @cached_property
    def _flushes_to_come(self) -> set[str]:
        return {event.paths[0] for event in self.rest_of_save if event.action == "flush"}

    @cached_property
    def half_written(self) -> set[str]:
        """The files that the fault caught between their opening and their last write."""
        paths = _being_written(self.rest_of_save)
        call = self.last_call
        if call and self.unfinished_save and not self.power_cut:
            # A kill may have torn the last write. A failed flush or close loses what was unflushed.
            failed = ("flush", "close") if self._last_call_failed else ()
            file = self.at_fault.files.get(call.paths[0]) if call.paths else None
            if file and file.unflushed and call.action in ("write", *failed):
                paths.add(call.paths[0])
        files = self.at_fault.files
        paths &= files.keys()
        if self.saves_known:
            return paths
        # A program that has flushed a file, as a database does, may write to it in a later save.
        return {path for path in paths if files[path].flushed_at <= _last_change(files[path])}

    @cached_property
    def _incomplete_files(self) -> dict[str, TracedFile]:
        def lost_data(file: TracedFile) -> bool:
            return self.power_cut and file.unflushed and self.damage.may_have_damaged(file.number)

        return {
            path: file
            for path, file in self.at_fault.files.items()
            if (path in self.half_written or lost_data(file))
            and self.is_present(path)
            and self.may_be_read(path)
        }

    @cached_property
    def damaged_files(self) -> dict[str, TracedFile]:
        """The files that a loader can find with part of their data missing, the latest first."""
        files = self._needed_incomplete_files
        return {self.culprit: files[self.culprit]} if self.culprit else files

    @cached_property
    def _needed_incomplete_files(self) -> dict[str, TracedFile]:
        latest_first = sorted(self._incomplete_files.items(), key=lambda item: -item[1].opened_at)
        return {path: file for path, file in latest_first if self._was_needed(file.written_by)}

    @cached_property
    def culprit(self) -> str | None:
        """The one damaged file that an audit's check is seen to depend on, if there is one."""
        if self.saves_known:
            return None
        return self._file_that_turns_the_check(self._needed_incomplete_files)

    @cached_property
    def _undone_names(self) -> dict[str, NewName]:
        return {
            path: new
            for path, new in reversed(self.at_fault.unflushed_names.items())
            if self.power_cut
            and self.damage.may_have_undone(new.position)
            and not self.is_temporary(path)
            and not self.is_set_aside(path)
            # A file that is overwritten had its name, and a flushed one, before the save began.
            and (new.by_rename or path not in self.at_fault.files or not self.is_overwritten(path))
        }

    @cached_property
    def lost_names(self) -> dict[str, NewName]:
        """The final names that a power cut can have undone, the latest first."""
        return {
            path: new
            for path, new in self._undone_names.items()
            if self._was_needed(max(new.save, self._last_save_within.get(path, 0)))
        }

    @cached_property
    def _last_save_within(self) -> dict[str, int]:
        """For each file or folder, the last save that wrote to it or to anything inside it."""
        saves: dict[str, int] = {}
        for path, file in self.at_fault.files.items():
            for name in with_parents(path):
                saves[name] = max(saves.get(name, 0), file.written_by)
        return saves

    @cached_property
    def surviving_save(self) -> int:
        """The newest save that the fault left unharmed, unless the writer itself removed it."""
        state = self.at_fault
        harmed = {file.written_by for file in self._incomplete_files.values()}
        harmed |= {new.save for new in self._undone_names.values()}
        for path, file in state.files.items():
            if not self._undone_names.keys().isdisjoint(with_parents(path)):
                harmed.add(file.written_by)
        newest = state.save if self.save_is_complete else state.save - 1
        return max((save for save in range(newest + 1) if save not in harmed), default=0)

    def _was_needed(self, save: int) -> bool:
        """Return whether harm to this save can explain the verdict, as harm to an older one cannot."""
        if self.outcome.verdict is Verdict.ROLLED_BACK:
            return self.rolled_back_past(save)
        return save > self.surviving_save

    def rolled_back_past(self, save: int) -> bool:
        """Return whether this save was acknowledged, and the loader returned an older one."""
        step, loaded_step = self.at_fault.steps.get(save), self.outcome.loaded_step
        newer = step is None or loaded_step is None or step > loaded_step
        acked = 0 < save <= self.at_fault.saves_acked
        return self.outcome.verdict is Verdict.ROLLED_BACK and acked and newer

    @cached_property
    def _first_failed_at(self) -> int:
        return min(o.position or 0 for o in (self.outcome, *self._others) if o.verdict.unsafe)

    @property
    def failed_before_any_damage(self) -> bool:
        """Whether an audit's check was already failing when its damaged files were opened."""
        opened_at = [file.opened_at for file in self.damaged_files.values()]
        return not self.saves_known and self._first_failed_at < min(opened_at, default=0)

    def damage_may_explain_more_than(self, deletion: Deletion) -> bool:
        """Return whether an audit's check first failed only once a damaged file had been opened."""
        set_aside = [file for path, file in self.at_fault.files.items() if self.is_set_aside(path)]
        return not self.saves_known and any(
            deletion.position < file.opened_at <= self._first_failed_at
            for file in (*self.damaged_files.values(), *set_aside)
        )

    def may_clear_a_leftover(self, deletion: Deletion) -> bool:
        """Return whether a scenario may have started with the deleted file as a crash's leftover."""
        if not self.outcome.scenario or deletion.written_by:
            return False
        staged = {
            file.first_path for path, file in self.at_end.files.items() if file.first_path != path
        }
        if deletion.path in staged - self.at_end.files.keys():
            return True
        since = range(deletion.position, self.outcome.position or 0)
        return any(o.verdict is Verdict.INTACT and o.position in since for o in self._others)

    def _file_that_turns_the_check(self, files: dict[str, TracedFile]) -> str | None:
        """Pick out the one damaged file that an audit's check depends on, if the verdicts show it.

        A program writes logs and other checkpoints too. If the check passed until one file was opened,
        and failed while that file was being written, then the others are not to blame.
        """
        if any(file.renamed_unflushed for file in files.values()):
            return None  # Any later call may be the first at which that mistake shows.
        index = EventIndex(self._events)
        failures = [other for other in self._others if other.verdict.unsafe]
        first = min(failures, key=index.events_before, default=None)
        if first is None:
            return None
        count = index.events_before(first)
        last_call = next((e for e in reversed(self._events[:count]) if e.kind == "call"), None)
        calls = [event for event in self._events[count:] if event.kind == "call" and event.paths]
        if last_call and last_call.paths and last_call.paths[-1] in _being_written(calls):
            return last_call.paths[-1] if last_call.paths[-1] in files else None
        return None


def _last_change(file: TracedFile) -> int:
    return max(file.opened_at, file.written_at)


def _being_written(later_calls: Sequence[Event]) -> set[str]:
    """Return the paths on which the next call, flushes and closes aside, is a write.

    A shell closes the descriptor that it opened, and then writes through a duplicate of it.
    """
    calls = (event for event in reversed(later_calls) if event.action not in ("flush", "close"))
    next_action = {event.paths[-1]: event.action for event in calls}
    return {path for path, action in next_action.items() if action == "write"}
