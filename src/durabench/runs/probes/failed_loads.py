"""Plans errors for the calls that a strategy makes while it loads."""

from collections.abc import Iterator

from durabench.records.schema import Leak, Note
from durabench.records.verdicts import Fault
from durabench.runs.candidates import StrategyCandidate
from durabench.runs.plan import SearchSettings
from durabench.subjects.failed_load import FailedLoad
from durabench.subjects.scenario import Scenario


def probe(
    candidate: StrategyCandidate, settings: SearchSettings
) -> Iterator[Scenario | Leak | Note]:
    if Fault.IO_ERROR in settings.faults:
        strategy, hosts = candidate.strategy, candidate.storage.hosts
        # With step 0, that is more checkpoints than it keeps, so it has all that it could fall back on.
        subject = FailedLoad(strategy, candidate.bank, strategy.keeps, candidate.timeout_s, hosts)
        yield Scenario("while loading", subject, (Fault.IO_ERROR,), saves=False)
