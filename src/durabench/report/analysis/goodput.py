"""Works out how often a training job should save, and the goodput that it then gets.

*Goodput* is the share of the job's time that goes into work which is kept. The *stall* is how long a save
holds up training, and the *lag* is how much longer it takes for the checkpoint to become durable.
"""

import math
from dataclasses import dataclass

from durabench.records.errors import BadInputError

#: One unplanned stop every 3.09 hours, as Meta reported for the training of Llama 3.
DEFAULT_MTBF_S = 11_135.0
DEFAULT_RESTART_S = 300.0


@dataclass(frozen=True)
class TrainingJob:
    """The user's training job, for which the measurements are projected."""

    #: ``None`` stands for the size that was measured.
    checkpoint_bytes: int | None = None
    #: The mean time between failures.
    mtbf_s: float = DEFAULT_MTBF_S
    restart_s: float = DEFAULT_RESTART_S

    def __post_init__(self) -> None:
        if self.mtbf_s <= 0:
            raise BadInputError("The mean time between failures must be above zero. Try --mtbf 3h.")


DEFAULT_JOB = TrainingJob()


def daly_interval_s(stall_s: float, mtbf_s: float) -> float:
    """Return the best time to work between two saves, by Daly's higher-order formula."""
    x = stall_s / (2 * mtbf_s)
    if x >= 1:
        return mtbf_s
    return math.sqrt(2 * stall_s * mtbf_s) * (1 + math.sqrt(x) / 3 + x / 9) - stall_s


def best_interval_s(stall_s: float, lag_s: float, job: TrainingJob) -> float:
    """Return Daly's interval, but at least the lag, since overlapping saves would stall the job."""
    return max(daly_interval_s(stall_s, job.mtbf_s), lag_s)


def goodput(interval_s: float, stall_s: float, lag_s: float, job: TrainingJob) -> float:
    """Return the goodput of a job whose failures come at random.

    A failure loses the work done during the lag, so the lag counts as further restart time.
    """
    cycle = (interval_s + stall_s) / job.mtbf_s
    kept = math.exp(-(job.restart_s + lag_s) / job.mtbf_s - cycle)
    # The formula is arranged to have only negative exponents, which cannot overflow.
    return kept * interval_s / (job.mtbf_s * -math.expm1(-cycle)) if cycle else kept
