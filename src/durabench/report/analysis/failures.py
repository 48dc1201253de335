"""Picks the states that best show each way in which a cell of the grid failed."""

from dataclasses import dataclass

from durabench.records.cells import CellResult, Row, SearchResult
from durabench.records.schema import Outcome, Trial
from durabench.records.verdicts import EngineName, Verdict
from durabench.report.analysis.causes import Cause, likely_cause
from durabench.report.labels import basis
from durabench.report.wording import clipped, counted, shell_word

#: CellResult a cause reads a whole trial, so only this many states of a search are asked for one.
_CANDIDATES = 8
#: A loader's error says what it has to at the start. The CSV table has all of it.
_DETAIL_CHARACTERS = 200


@dataclass(frozen=True, eq=False)
class Failure:
    """One state, which stands for all of its search that have its verdict."""

    search: SearchResult
    outcome: Outcome
    cause: Cause | None

    @property
    def trial(self) -> Trial | None:
        return self.search.trials.get(self.outcome.trial)

    @property
    def modelled(self) -> bool:
        return self.outcome.engine is EngineName.MODEL

    @property
    def headline(self) -> str:
        search, verdict = self.search, self.outcome.verdict
        return (
            f"{verdict} in {search.counts[verdict]:,} of {counted(search.tried, 'state')} "
            f"({'may' if self.modelled else 'did'} happen: {basis(search)})"
        )

    @property
    def facts(self) -> list[tuple[str, str]]:
        outcome = self.outcome
        steps = ""
        if outcome.acked_step is not None:
            nothing = "no step's values" if outcome.verdict is Verdict.CORRUPT else "none"
            loaded = nothing if outcome.loaded_step is None else outcome.loaded_step
            steps = f"acknowledged {outcome.acked_step}, loaded {loaded}"
        found = outcome.detail[:_DETAIL_CHARACTERS] + "..." * (
            len(outcome.detail) > _DETAIL_CHARACTERS
        )
        facts = [("When", outcome.point), ("Steps", steps), ("Found", found)]
        if self.cause:
            facts += [("Likely cause", self.cause.reason), ("Fix", self.cause.fix)]
        return [(name, clipped(text, 500)) for name, text in facts if text]

    @property
    def replay_command(self) -> str:
        source = self.search.source
        # Recordings lie beside a result file, and none beside pytest-benchmark's JSON.
        if self.outcome.replay is None or source.path.suffix == ".json":
            return ""
        path = f"./{source.path}" if str(source.path).startswith("-") else str(source.path)
        state = self.outcome.id.encode(errors="backslashreplace").decode()
        return f"durabench replay {shell_word(path)} {shell_word(state)}"


def failures(finding: CellResult) -> list[Failure]:
    """One for each search and unsafe verdict: the worst first, and what did happen before what may."""
    return [
        _example(search, verdict)
        for verdict in Verdict
        if verdict.unsafe
        for search in sorted(finding.searches, key=lambda search: search.engine is EngineName.MODEL)
        if search.counts[verdict]
    ]


def chief_failures(finding: CellResult) -> list[Failure]:
    """The worst that did happen and the worst that may, unless one of them says it all."""
    found = failures(finding)
    seen = next((failure for failure in found if not failure.modelled), None)
    modelled = next((failure for failure in found if failure.modelled), None)
    if seen and modelled:
        adds = found[0] is modelled or (modelled.replay_command and not seen.replay_command)
        return [seen, modelled] if adds else [seen]
    return found[:1]


def _example(search: SearchResult, verdict: Verdict) -> Failure:
    states = [outcome for outcome in search.outcomes if outcome.verdict is verdict]
    states = [outcome for outcome in states if outcome.replay is not None] or states
    for control in search.source.failed_controls:
        # What goes wrong with no fault goes wrong with one too, whatever the calls were doing.
        if Row.of(control) == Row.of(states[0]) and control.verdict is verdict:
            return Failure(search, states[0], likely_cause(control, []))
    for outcome in states[:: max(1, len(states) // _CANDIDATES)]:
        trial = search.trials.get(outcome.trial)
        options = search.source.targets[outcome.target].mount_options
        if cause := likely_cause(outcome, trial.events if trial else [], options):
            return Failure(search, outcome, cause)
    return Failure(search, states[0], None)
