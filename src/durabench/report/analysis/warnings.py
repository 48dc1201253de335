"""Finds signs that a measurement should not be trusted, and gives each one a remedy."""

from collections.abc import Iterator
from statistics import median, quantiles

from durabench.records.schema import Note, Target
from durabench.records.sizes import GIB, MIB
from durabench.report.analysis.leaks import leak_warnings
from durabench.report.analysis.load_summary import LoadSummary
from durabench.report.analysis.mounts import on_network
from durabench.report.analysis.timings import StrategyTimings, TimingGroup, timing_groups
from durabench.report.labels import row_name
from durabench.report.load.results import Results
from durabench.report.wording import duration, listed

#: Rounds are noisy if their middle half spans more than this share of their median.
_NOISY_SPREAD = 0.25
#: No single drive, and hardly any array, can flush this fast.
_IMPOSSIBLE_FLUSH_BYTES_PER_S = 30 * GIB
#: A smaller write may fit in a drive's power-protected cache, where an instant flush is honest.
_SMALLEST_CHECKED_FLUSH_BYTES = 32 * MIB
_MOST_STRATEGIES_NAMED = 3
_CHECK_THE_DISK = "Check the mount options and any virtual disk's cache, or try `durabench plug`."
_CHECK_THE_CLIENT = "Go by the time to the server, and by the verdicts under client-loss."


def recorded_warnings(results: Results) -> list[Note]:
    """Return the notes that the runs themselves wrote, and a warning for each leak that they found."""
    notes = [note for file in results.sources for note in file.notes]
    notes += leak_warnings(leak for file in results.sources for leak in file.leaks)
    return list(dict.fromkeys(notes))


def all_warnings(results: Results) -> list[Note]:
    """Return the recorded notes, followed by whatever looks wrong in the timings."""
    notes = [*recorded_warnings(results), *_about_load(results)]
    for group in timing_groups(results):
        notes += _about_timings(group, results.targets[group.target])
    return list(dict.fromkeys(notes))


def _about_load(results: Results) -> Iterator[Note]:
    for file in results.sources:
        if (load := LoadSummary.of(file)).busy:
            yield Note(
                message=f"Busy host in {file.path.name}: {load.causes}. Those times may be too long.",
                remedy="Stop other work on the machine, and run it again.",
            )


def _about_timings(group: TimingGroup, target: Target) -> Iterator[Note]:
    where = f"{group.target} at {group.size_label}"
    if noisy := _names([timings for timings in group.strategies if _is_noisy(timings)]):
        rounds = max(len(timings.rounds) for timings in group.strategies)
        yield Note(
            message=f"Noise on {where}: the rounds of {noisy} vary by over {_NOISY_SPREAD:.0%}.",
            remedy=f"Stop other work on the machine, and give --rounds {2 * rounds}.",
        )
    if target.volatile:
        return  # Warm reads and instant flushes are to be expected there.
    if warm := _names([timings for timings in group.strategies if timings.restore_warm]):
        yield Note(
            message=f"Warm read on {where}: the files of {warm} were not confirmed to "
            "have left the page cache, so their restores may be too fast.",
            remedy="Use a bank larger than memory, or time the restore from another machine.",
        )
    # Only a buffered write tells how fast a flush is, because a direct one leaves little to flush.
    buffered = group.baselines.get("buffered")
    if buffered and group.size_bytes >= _SMALLEST_CHECKED_FLUSH_BYTES:
        flush_s = median(baseline.flush_s for baseline in buffered)
        if flush_s < group.size_bytes / _IMPOSSIBLE_FLUSH_BYTES_PER_S:
            yield Note(
                message=f"A flush too fast to be real on {where}: {duration(flush_s)}. Unless the "
                "storage writes through, something under it ignores fsync.",
                remedy=_CHECK_THE_CLIENT if on_network(target) else _CHECK_THE_DISK,
            )


def _names(strategies: list[StrategyTimings]) -> str:
    return listed((row_name(timings.row) for timings in strategies), _MOST_STRATEGIES_NAMED)


def _is_noisy(timings: StrategyTimings) -> bool:
    times_s = timings.samples("durable_s")
    if len(times_s) <= 1:
        return False
    low_s, middle_s, high_s = quantiles(times_s, method="inclusive")
    return high_s - low_s > _NOISY_SPREAD * middle_s
