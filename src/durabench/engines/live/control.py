"""The control run: many small saves, back to back, and no fault at all."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from durabench.engines.live.attempt import Attempt, PausedCall, attempt, judged, never_saved, trial
from durabench.engines.live.replay import Keeper
from durabench.records.schema import Outcome, Trial
from durabench.records.verdicts import EngineName, Fault, Verdict
from durabench.subjects.subject import Judgement, Search
from durabench.system.linux.cache import disk_usage_bytes
from durabench.system.processes.children import ChildError

#: Past 10, where names stop sorting as their numbers do.
CONTROL_STEPS = 12


@dataclass(frozen=True)
class Control:
    outcome: Outcome
    trial: Trial | None = None
    #: How many checkpoints' worth of disk it rotates through. Zero if it could not save them all.
    keeps: int = 0
    #: The last save whose calls were unlike any before, as when it prunes several checkpoints at once.
    last_novel_step: int = 0


def unsupported(call: str, reason: str) -> Judgement:
    return Judgement(Verdict.UNSUPPORTED, detail=f"the target refuses {call} ({reason})")


def control_run(search: Search, refused: Mapping[str, str]) -> Control:
    """``refused`` holds the calls that the target does not allow, each with the system's reason."""
    before_bytes: dict[int, int] = {}

    def strike(run: Attempt) -> None:
        before_bytes[1] = disk_usage_bytes(run.directory)
        for stop in run.stops():
            if stop.place.step == CONTROL_STEPS and CONTROL_STEPS not in before_bytes:
                before_bytes[CONTROL_STEPS] = disk_usage_bytes(run.directory)
            run.release(stop)

    try:
        run = attempt(search, strike, needs_gate=False)
    except ChildError as error:
        judgement = _refusal(error, refused) or never_saved(search, error)
        return Control(search.outcome(Fault.NONE, EngineName.LIVE, judgement))
    if run.gate.failure and (refusal := _refusal(run.gate.failure, refused)):
        return Control(search.outcome(Fault.NONE, EngineName.LIVE, refusal))
    held_bytes, one_bytes = disk_usage_bytes(run.directory), max(before_bytes[1], 1)
    # One that is still growing never rotates, however long the trial.
    growing = held_bytes - before_bytes.get(CONTROL_STEPS, held_bytes) > one_bytes / 2
    keeps = 1 if growing else min(max(1, round(held_bytes / one_bytes)), CONTROL_STEPS)
    run.point = f"after {run.progress.acked_step} saves, with no fault"
    keeper = Keeper(search)
    keeper.look(run)
    judgement = judged(search, run)
    outcome = keeper.outcome(Fault.NONE, judgement, run.point, len(run.passed))
    record = trial(search, Fault.NONE, run, 1, 1)
    return Control(outcome, record, 0 if run.gate.failure else keeps, _last_novel_step(run.passed))


def _last_novel_step(stops: Iterable[PausedCall]) -> int:
    """By how many calls of each kind a save makes. Names and the number of writes vary by chance."""
    calls: defaultdict[int, Counter[str]] = defaultdict(Counter)
    for stop in stops:
        calls[stop.place.step][stop.call.action] += stop.call.action != "write"
    first_steps = {frozenset(calls[step].items()): step for step in sorted(calls, reverse=True)}
    return max(first_steps.values(), default=0)


def _refusal(error: ChildError, refused: Mapping[str, str]) -> Judgement | None:
    """A strategy that does not declare its needs shows them by failing as the probe did."""
    calls = [call for call, reason in refused.items() if reason and reason in str(error)]
    # An error about two paths is about one of the calls that take two.
    paired = [c for c in calls if (c in ("rename", "link", "symlink")) == (" -> " in str(error))]
    if not calls:
        return None
    return unsupported(" or ".join(paired or calls), refused[(paired or calls)[0]])
