"""Turns the saves that differ into scenarios, which lead up to them and crash them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from durabench.engines.live.survey.observed import ObservedSave
from durabench.records.sizes import format_size
from durabench.records.verdicts import Fault
from durabench.runs.candidates import StrategyCandidate
from durabench.runs.survey.jobs import Job
from durabench.subjects.scenario import Scenario
from durabench.subjects.script import Save, Script
from durabench.subjects.strategy import StrategySubject


@dataclass(frozen=True)
class SurveyedJob:
    """A job that has passed, and what was seen of its saves."""

    job: Job
    saves: Sequence[ObservedSave]


def scenarios_for(
    candidate: StrategyCandidate, surveyed: SurveyedJob, numbers: Sequence[int]
) -> Iterator[Scenario]:
    """Yield the scenarios for the job's saves with these numbers, which count from 1.

    Each save is crashed together with the one after it. Saves whose searches would overlap share one.
    """
    groups: list[list[int]] = []
    for number in numbers:
        if groups and number <= groups[-1][-1] + 1:
            groups[-1].append(number)
        else:
            groups.append([number])
    job, hosts = surveyed.job, candidate.storage.hosts
    for group in groups:
        script = _script(surveyed, group)
        name = f"in {job.script.words_for(group[0])}"
        if job.bank.size_bytes != candidate.bank.size_bytes:
            name += f", at {format_size(job.bank.size_bytes)}"
        if job.bank.has_frozen:
            name += ", with frozen tensors"
        for fault in (Fault.KILL, Fault.IO_ERROR, Fault.POWER_CUT):
            subject = StrategySubject(
                candidate.strategy,
                job.bank,
                timeout_s=candidate.timeout_s,
                hosts=hosts,
                staggered=candidate.strategy.users_own and fault is Fault.POWER_CUT,
                script=replace(script, goes_on=fault is Fault.IO_ERROR),
            )
            yield Scenario(name, subject, (fault,))


def _script(surveyed: SurveyedJob, numbers: Sequence[int]) -> Script:
    last = numbers[-1]
    # An error counts as a refusal only in a save that was seen to refuse.
    saves = [
        replace(save, refusable=seen.refused)
        for save, seen in zip(surveyed.job.script.saves[:last], surveyed.saves, strict=False)
    ]
    saves.append(Save(saves[-1].step + 1))
    return replace(surveyed.job.script, saves=tuple(saves), focus=frozenset({*numbers, last + 1}))
