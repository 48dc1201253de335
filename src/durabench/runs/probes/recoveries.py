"""Finds the ways in which a strategy starts, and recovers from a crash."""

from collections.abc import Iterator

from durabench.records.schema import Leak, Note
from durabench.records.verdicts import Fault
from durabench.runs.candidates import StrategyCandidate
from durabench.runs.plan import SearchSettings
from durabench.subjects.first_save import FirstSave
from durabench.subjects.scenario import Scenario


def probe(
    candidate: StrategyCandidate, settings: SearchSettings
) -> Iterator[Scenario | Leak | Note]:
    if candidate.strategy.users_own:
        first_save = FirstSave(
            candidate.strategy, candidate.bank, 1, candidate.timeout_s, candidate.storage.hosts
        )
        yield Scenario("in the first save", first_save, (Fault.POWER_CUT,))
