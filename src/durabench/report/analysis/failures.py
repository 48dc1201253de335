"""Picks the crash states that best show each way in which a cell failed."""

from dataclasses import dataclass
from functools import cached_property

from durabench.records.cells import CellResult, Row, SearchResult
from durabench.records.schema import Event, Outcome, Trial
from durabench.records.verdicts import EngineName, Fault, Verdict, worst
from durabench.report.analysis.additions import Addition, additions, blamed_call
from durabench.report.analysis.cause_kinds import Cause, CauseKind
from durabench.report.analysis.causes import likely_cause
from durabench.report.analysis.coverage import SearchGroup, search_groups
from durabench.report.analysis.event_index import EventIndex, failed_call
from durabench.report.analysis.file_roles import FileRoles, file_roles

#: Finding a cause means reading a whole trial, so it is tried for about this many states of a search.
_STATES_TO_EXAMINE = 8


@dataclass(frozen=True, eq=False)
class Failure:
    """One unsafe crash state, which stands for all the states of its search with the same verdict."""

    search: SearchResult
    outcome: Outcome
    cause: Cause | None

    @property
    def trial(self) -> Trial | None:
        return self.search.trials.get(self.outcome.trial)

    @cached_property
    def _events(self) -> tuple[list[Event], int]:
        """The trial's events, and how many of them came before the fault."""
        events = self.trial.events if self.trial else []
        return events, EventIndex(events).events_before(self.outcome)

    @property
    def blamed_call(self) -> Event | None:
        """The call that shows the cause."""
        events, before_fault = self._events
        return blamed_call(self.cause, events[:before_fault]) if self.cause else None

    @property
    def failed_call(self) -> Event | None:
        return failed_call(self.outcome, self._events[0])

    @cached_property
    def additions(self) -> list[Addition]:
        return additions(self.cause, *self._events) if self.cause else []

    @property
    def modelled(self) -> bool:
        """Whether the model found it, so that it may happen but was not seen to."""
        return self.outcome.engine is EngineName.MODEL

    @property
    def replayable(self) -> bool:
        """Whether ``durabench replay`` can rebuild the state."""
        # Recordings are kept beside a result file, but not beside pytest-benchmark's JSON.
        return self.outcome.replay is not None and self.search.file.path.suffix != ".json"


def failures(cell: CellResult) -> list[Failure]:
    """Return a failure for each unsafe verdict of each engine's searches.

    The worst verdict comes first. For one verdict, what did happen comes before what the model found.
    """
    groups = sorted(search_groups(cell), key=lambda g: g.searches[0].engine is EngineName.MODEL)
    return [
        _best_example(group, verdict)
        for verdict in Verdict
        if verdict.unsafe
        for group in groups
        if any(search.counts[verdict] for search in group.searches)
    ]


def chief_failures(cell: CellResult) -> list[Failure]:
    """Return the cell's worst failure that did happen, or else the worst that the model found.

    If there are both, the model's is added when it is the worse one, or the only one with a replay.
    """
    found = failures(cell)
    seen = next((failure for failure in found if not failure.modelled), None)
    modelled = next((failure for failure in found if failure.modelled), None)
    if (
        seen
        and modelled
        and (found[0] is modelled or (modelled.replayable and not seen.replayable))
    ):
        return [seen, modelled]
    return found[:1]


def _best_example(group: SearchGroup, verdict: Verdict) -> Failure:
    """Prefer a failure in an ordinary save, as any scenario is likely to show the same mistake."""
    return _example(next(search for search in group.searches if search.counts[verdict]), verdict)


def _example(search: SearchResult, verdict: Verdict) -> Failure:
    """Choose a state with this verdict: one that has a cause, is the smallest, and can be replayed."""
    states = [outcome for outcome in search.outcomes if outcome.verdict is verdict]
    smallest = [outcome for outcome in states if outcome.smallest]
    states = [outcome for outcome in states if outcome.replay is not None] or states
    for control in search.file.failed_controls:
        # A strategy that fails in this way with no fault at all is not failing because of the fault.
        alike = control.verdict is verdict and control.scenario in ("", search.scenario)
        if alike and Row.of(control) == Row.of(states[0]):
            events = next((t.events for t in search.file.trials if t.id == control.trial), [])
            cause = likely_cause(control, events, search.target)
            return Failure(search, (smallest or states)[0], cause)
    if states[0].fault is Fault.OVERLAP and _verdict_of_kills(search).unsafe:
        # Overlapping saves are killed too, and that may be all that is wrong here.
        return Failure(search, (smallest or states)[0], None)
    # The earlier a fault strikes in its trial, the fewer files there are to suspect.
    earliest = {o.trial: o for o in sorted(states, key=lambda o: o.position or 0, reverse=True)}
    sample = [*states[:: max(1, len(states) // _STATES_TO_EXAMINE)], *earliest.values()]
    roles = file_roles(
        (trial.events, _states_of(name, search)) for name, trial in search.trials.items()
    )
    least = _best_explained(smallest, search, roles)
    if least and least[1].kind is not CauseKind.EXPOSES_INCOMPLETE_FILE:
        return Failure(search, *least)
    other = _best_explained(sample, search, roles)
    if least and other and other[1].kind is CauseKind.OVERWRITES_IN_PLACE:
        # Only a later write may show that the incomplete file had been there before.
        return Failure(search, least[0], other[1] if other[1].paths == least[1].paths else least[1])
    return Failure(search, *(least or other or ((smallest or states)[0], None)))


def _best_explained(
    states: list[Outcome], search: SearchResult, roles: FileRoles
) -> tuple[Outcome, Cause] | None:
    survived_kills = bool(search.target.mount) and _verdict_of_kills(search) is Verdict.INTACT
    causes = ((state, _cause_of(state, search, roles, survived_kills)) for state in states)
    explained = [(state, cause) for state, cause in causes if cause]
    return min(explained, key=lambda pair: _vagueness(pair[1]), default=None)


def _verdict_of_kills(search: SearchResult) -> Verdict:
    row, kills = Row.of(search.outcomes[0]), search.file.outcomes
    return worst(o.verdict for o in kills if o.fault is Fault.KILL and Row.of(o) == row)


def _vagueness(cause: Cause) -> tuple[int, int, int]:
    """A state that only one mistake fits shows that mistake to be real, so it comes first."""
    return len(cause.other_kinds), cause.kind.value, len(cause.paths)


def _states_of(trial: str, search: SearchResult) -> list[Outcome]:
    return [outcome for outcome in search.outcomes if outcome.trial == trial]


def _cause_of(
    outcome: Outcome, search: SearchResult, roles: FileRoles, survived_kills: bool
) -> Cause | None:
    trial = search.trials.get(outcome.trial)
    others = _states_of(outcome.trial, search)
    events = trial.events if trial else []
    return likely_cause(outcome, events, search.target, others, roles, survived_kills)
