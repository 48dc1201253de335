"""Measures a target's speed before a long run, so that the first estimate is about this disk."""

from dataclasses import replace
from statistics import median

from durabench.banks.shapes import bank_spec
from durabench.records.schema import Baseline
from durabench.records.sizes import MIB
from durabench.runs import run_timings
from durabench.runs.plan import Plan
from durabench.storage.directory import Directory
from durabench.system.processes.teams import Team

#: A trial write is this large. A bank must be a few times larger for the trial to be worth its time.
_TRIAL_BYTES, _SMALLEST_BANK_BYTES = 128 * MIB, 512 * MIB
#: There are so many trial writes, unless they have taken this long.
_TRIALS, _LONGEST_S = 3, 1.0


def calibrated(plan: Plan) -> Plan:
    """Return the plan with the speed of its directories. An image takes that of the one it is in."""
    timing = plan.timing
    if not timing or timing.bank.size_bytes < _SMALLEST_BANK_BYTES or plan.ranks.total > 1:
        return plan
    trial = replace(timing, bank=bank_spec("mixed", _TRIAL_BYTES))
    speeds = {}
    for storage in dict.fromkeys(candidate.storage for candidate in plan.candidates):
        times_s: list[float] = []
        for number in range(_TRIALS if isinstance(storage, Directory) else 0):
            io_mode = run_timings.baseline_modes(storage)[-1]
            records = run_timings.time_baseline(trial, Team(), storage, io_mode, number)
            times_s += [r.write_s + r.flush_s for r in records if isinstance(r, Baseline)]
            if not times_s or sum(times_s) > _LONGEST_S:
                break
        if times_s:
            speeds[storage.directory] = _TRIAL_BYTES / median(times_s)
    return replace(plan, raw_bytes_per_s=speeds)
