"""Warnings about the measurements, each with its remedy."""

from collections.abc import Iterator
from statistics import median, quantiles

from durabench.records.schema import Note
from durabench.records.sizes import GIB, MIB
from durabench.report.analysis.timings import StrategyTimings, TimingGroup, races
from durabench.report.blocks import Bullets, Line, Section
from durabench.report.labels import row_name
from durabench.report.load.results import Results
from durabench.report.wording import duration, listed

#: The middle half of the rounds may span this share of their median before they count as noisy.
_NOISE = 0.25
#: Beyond any one drive, and most arrays.
_IMPOSSIBLE_FLUSH_BYTES_PER_S = 30 * GIB
#: A flush of less could vanish into a drive's protected cache, and honestly so.
_TELLING_FLUSH_BYTES = 32 * MIB


def unfinished(results: Results) -> list[Line]:
    """Shown above all else."""
    return [
        Line(
            f"The run in {source.path.name} {'failed' if source.status == 'failed' else 'was cut short'}"
            ". What it had not finished counts as untested. Run it again to the end.",
            lead="Incomplete.",
            tone="unknown",
        )
        for source in results.sources
        if not source.complete
    ]


def recorded_notes(results: Results) -> list[Note]:
    """Return what the runs themselves noted."""
    return list(dict.fromkeys(note for source in results.sources for note in source.notes))


def cautions(results: Results) -> list[Note]:
    found = [note for race in races(results) for note in _of_race(results, race)]
    return list(dict.fromkeys([*recorded_notes(results), *found]))


def warnings_section(notes: list[Note]) -> list[Section]:
    lines = [Line(f"{note.message} {note.remedy}".strip()) for note in notes]
    return [Section("Warnings", [Bullets(lines)])] if lines else []


def _of_race(results: Results, race: TimingGroup) -> Iterator[Note]:
    where = f"{race.setting.target} at {race.setting.load}"
    if noisy := [row_name(speed.row) for speed in race.speeds if _is_noisy(speed)]:
        yield Note(
            message=f"Noise on {where}: the rounds of {listed(noisy, 3)} vary by over {_NOISE:.0%}.",
            remedy="Stop other work on the machine, and raise --rounds.",
        )
    if results.targets[race.setting.target].volatile:
        return
    if warm := [row_name(speed.row) for speed in race.speeds if speed.restore_warm]:
        yield Note(
            message=f"Warm read on {where}: the files of {listed(warm, 3)} were not confirmed to "
            "have left the page cache, so their restores may be too fast.",
            remedy="Use a bank larger than memory, or time the restore from another machine.",
        )
    flush_s = _flush_s(race)
    size_bytes = race.setting.size_bytes
    telling = flush_s is not None and size_bytes >= _TELLING_FLUSH_BYTES
    if telling and flush_s is not None and flush_s < size_bytes / _IMPOSSIBLE_FLUSH_BYTES_PER_S:
        yield Note(
            message=f"A flush too fast to be real on {where}: {duration(flush_s)}. Unless the "
            "storage writes through, something under it ignores fsync.",
            remedy="Check the mount options and any virtual disk's cache, or try `durabench plug`.",
        )


def _is_noisy(speed: StrategyTimings) -> bool:
    times_s = speed.samples("durable_s")
    if len(times_s) < 2:
        return False
    low_s, middle_s, high_s = quantiles(times_s, method="inclusive")
    return high_s - low_s > _NOISE * middle_s


def _flush_s(race: TimingGroup) -> float | None:
    """Of the buffered baseline alone: a direct write leaves little to flush."""
    times_s = [baseline.flush_s for baseline in race.baselines.get("buffered", [])]
    return median(times_s) if times_s else None
