"""How long searches should take. The control runs replace the assumed pace with each strategy's own."""

from collections.abc import Sequence
from dataclasses import replace

from durabench.engines.costs import Pace
from durabench.engines.lanes import lanes_that_fit
from durabench.engines.search import PlannedSearch, StatesTried
from durabench.records.schema import Event
from durabench.records.verdicts import DEFAULT_FAULTS, EngineName, Fault
from durabench.runs.candidates import Candidate, StrategyCandidate
from durabench.runs.plan import SearchSettings
from durabench.runs.policy import searches_for
from durabench.runs.survey.jobs import control_job, survey_jobs
from durabench.subjects.failed_load import FailedLoad
from durabench.subjects.strategy import StrategySubject

#: The estimate of time supposes that a save or a load runs at this speed.
ASSUMED_BYTES_PER_S = 0.7e9
#: Until it is measured, a save makes so many calls, and starting a writer or a judge takes this long.
_WRITES_PER_SAVE, _OTHER_CALLS_PER_SAVE, _START_S = 3, 5, 0.06
#: However small it is, a watched save takes this long, and so does a load in a fresh process.
_SMALL_SAVE_S, _SMALL_LOAD_S = 0.005, 0.03
#: The judge loads, saves and loads again.
_PASSES_TO_JUDGE = 3
#: A program is assumed to make as many calls as so many saves would.
_SAVES_IN_A_PROGRAM = 5
#: Lanes share the disk and the memory bus, so a search speeds up by their number to this power.
_LANES_POWER = 0.75
#: A search that fails tries about so many states, one at a time, to find and shrink its failure.
_STATES_TO_FAIL = 8
#: A filesystem with no journal writes each change by itself, so the bound has this many times the cuts.
_STATES_WITHOUT_JOURNAL = 5
#: A load makes about so many calls that can be failed, however many a save makes.
_STATES_OF_A_LOAD = 6
#: The probes of a strategy that is no recipe take about as long as so many control runs.
_CONTROLS_IN_PROBES = 6


def assumed_pace(saves: int, size_bytes: int) -> Pace:
    pass_s = size_bytes / ASSUMED_BYTES_PER_S
    return Pace(
        # The writer also makes the bank and the starting state.
        writing_s=_START_S + (saves + 2) * pass_s,
        judging_s=_START_S + _PASSES_TO_JUDGE * pass_s,
        writes=saves * _WRITES_PER_SAVE,
        other_calls=saves * _OTHER_CALLS_PER_SAVE,
    )


def program_pace(run_s: float, check_s: float) -> Pace:
    """Return the pace of an audited program. Its rehearsal gives the times, but counts no calls."""
    calls = assumed_pace(_SAVES_IN_A_PROGRAM, size_bytes=0)
    return Pace(run_s, check_s, calls.writes, calls.other_calls)


def measured_pace(
    control: StrategyCandidate,
    times: StatesTried,
    events: Sequence[Event],
    trial: StrategyCandidate,
) -> Pace:
    """Return the pace of a ``trial``, given the times and events of the ``control`` run.

    A trial usually has fewer saves than the control run, and may have a larger bank.
    """
    # The writer and the judge each start two processes, and whatever those import is paid for twice.
    # So what the writer takes beyond the judge is the time of its further saves.
    save_s = max(times.making_s - times.judging_s, 0) / control.saves
    larger_s = (trial.bank.size_bytes - control.bank.size_bytes) / ASSUMED_BYTES_PER_S
    fewer_s = (control.saves - trial.saves) * save_s
    # The events leave out most writes of a long run of them, but a position counts every call.
    other_calls = sum(event.kind == "call" and event.action != "write" for event in events)
    writes = max((event.position for event in events), default=0) - other_calls
    share = trial.saves / control.saves
    # Where the kernel cannot pause calls, none were counted.
    assumed = assumed_pace(trial.saves, trial.bank.size_bytes)
    # The control run pauses every write, which few crash states do. The judge makes one save unpaused.
    writing_s = min(times.making_s - fewer_s, trial.saves * times.judging_s)
    return Pace(
        writing_s=writing_s + (trial.saves + 2) * larger_s,
        judging_s=times.judging_s + _PASSES_TO_JUDGE * larger_s,
        writes=share * writes or assumed.writes,
        other_calls=share * other_calls or assumed.other_calls,
    )


def _pace_of(candidate: Candidate) -> Pace:
    if candidate.pace:
        return candidate.pace
    if isinstance(candidate, StrategyCandidate):
        return assumed_pace(candidate.saves, candidate.bank.size_bytes)
    return assumed_pace(1, size_bytes=0)


def should_fail(candidate: Candidate, fault: Fault) -> bool:
    """Whether a built-in strategy is expected to fail. This guides estimates and never a verdict."""
    if not (isinstance(candidate, StrategyCandidate) and candidate.strategy.snippet):
        return False
    strategy = candidate.strategy
    if fault is not Fault.POWER_CUT:
        return strategy.in_place and fault in DEFAULT_FAULTS
    # Without a journal, a rename over the old file can lose both versions.
    unprotected = candidate.storage.target.journal is False and strategy.keeps == 1
    return unprotected or not (strategy.proven or strategy.users_own)


def may_be_safe(candidate: Candidate, settings: SearchSettings) -> bool:
    return not any(should_fail(candidate, fault) for fault in settings.faults)


def search_s(planned: PlannedSearch, candidate: Candidate) -> float:
    if planned.skip_reason:
        return 0
    pace, subject = _pace_of(candidate), planned.subject
    if (
        planned.scenario
        and isinstance(candidate, StrategyCandidate)
        and isinstance(subject, StrategySubject)
    ):
        pace = _scenario_pace(pace, candidate, subject)
    cost = planned.engine.cost(planned.fault, pace)
    if planned.budget.one_failure and should_fail(candidate, planned.fault):
        ends = planned.scenario or planned.second_opinion
        return 0 if ends else cost.recording_s + _STATES_TO_FAIL * cost.state_s
    if isinstance(subject, FailedLoad):
        cost = replace(cost, required_states=_STATES_OF_A_LOAD)
    if planned.engine.name is EngineName.BLOCK and planned.storage.target.journal is False:
        cost = replace(cost, required_states=_STATES_WITHOUT_JOURNAL * cost.required_states)
    lanes = lanes_that_fit(subject, planned.storage)
    return planned.budget.expected_s(replace(cost, state_s=cost.state_s / lanes**_LANES_POWER))


def _scenario_pace(ordinary: Pace, candidate: StrategyCandidate, subject: StrategySubject) -> Pace:
    """Only the saves in focus have crash states, but the writer makes the others too."""
    focus = subject.script.focus
    share = (subject.steps if focus is None else len(focus)) / candidate.saves
    before = assumed_pace(candidate.saves, candidate.bank.size_bytes)
    now = assumed_pace(subject.steps, subject.size_bytes)
    lead_up_s = max(subject.steps - candidate.saves, 0) * _SMALL_SAVE_S
    return Pace(
        writing_s=max(ordinary.writing_s + now.writing_s - before.writing_s, _START_S) + lead_up_s,
        judging_s=max(ordinary.judging_s + now.judging_s - before.judging_s, _START_S),
        writes=share * ordinary.writes,
        other_calls=share * ordinary.other_calls,
    )


def survey_s(candidate: StrategyCandidate, settings: SearchSettings) -> float:
    """Return the time for the control run and the survey."""
    times_s = []
    for job in (control_job(candidate), *survey_jobs(candidate)):
        saves = len(job.script.saves)
        pace = assumed_pace(saves, job.bank.size_bytes)
        each_s = saves * _SMALL_SAVE_S + job.checked * _SMALL_LOAD_S
        times_s.append(pace.writing_s + pace.judging_s + each_s)
    if settings.faults and not candidate.strategy.stateless:
        times_s.append(_CONTROLS_IN_PROBES * times_s[0])
    return times_s[0] + min(sum(times_s[1:]), settings.budget.interrupt_s)


def searches_s(candidate: Candidate, fault: Fault, settings: SearchSettings) -> float:
    """Return the time for all of a candidate's searches under one fault, if none of them fails."""
    return sum(
        search_s(planned, candidate)
        for storage in candidate.places(fault)
        for planned in searches_for(fault, candidate, storage, settings)[0]
    )


def all_searches_s(candidates: Sequence[Candidate], settings: SearchSettings) -> float:
    return sum(searches_s(c, fault, settings) for fault in settings.faults for c in candidates)
