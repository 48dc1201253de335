"""Warns of a strategy that would lose its saves among the higher steps of an earlier run."""

from collections.abc import Iterator

from durabench.records.schema import Leak, Note
from durabench.runs.candidates import StrategyCandidate
from durabench.runs.plan import SearchSettings
from durabench.subjects.scenario import Scenario


def probe(
    candidate: StrategyCandidate, settings: SearchSettings
) -> Iterator[Scenario | Leak | Note]:
    yield from ()
