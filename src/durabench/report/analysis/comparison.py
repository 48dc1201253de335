"""Two results side by side: ratios with their intervals, verdicts that moved, and what else differed."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from durabench.records.cells import CellResult, Level, Row
from durabench.records.errors import BadInputError
from durabench.records.safety import Safety
from durabench.records.targets import why_not_durable
from durabench.records.verdicts import EngineName, Fault, Verdict, worst
from durabench.report.analysis.intervals import Ratio, ratio
from durabench.report.analysis.timings import Measure, TimingGroup, races
from durabench.report.labels import row_name
from durabench.report.load.results import Results
from durabench.report.wording import listed

MEASURES: dict[Measure, str] = {"stall_s": "stall", "durable_s": "durable", "restore_s": "restore"}


@dataclass(frozen=True)
class TimeChange:
    name: str
    load: str
    measure: str
    old_s: list[float]
    new_s: list[float]
    #: Why the two cannot be ranked, whatever the figures.
    unlike: str = ""
    #: A raw write tells of the storage alone, so it explains a slowdown and never fails a check.
    raw: bool = False

    @property
    def ratio(self) -> Ratio:
        return ratio(self.new_s, self.old_s)


@dataclass(frozen=True)
class VerdictChange:
    old: CellResult
    new: CellResult

    @property
    def direction(self) -> str:
        """Engine by engine too, lest a worse verdict of one hide behind that of another."""
        shared = {s.engine for s in self.old.searches} & {s.engine for s in self.new.searches}
        pairs = [(_by(self.old, engine), _by(self.new, engine)) for engine in shared]
        pairs.append((self.old.verdict, self.new.verdict))
        if any(new.unsafe and new is not old and worst((old, new)) is new for old, new in pairs):
            return "worse" if self.old.searches else "new, and unsafe"
        old, new = pairs[-1]
        now_unknown = self.old.level is Level.SAFE and self.new.level is Level.UNKNOWN
        if now_unknown or (old.tested and not new.tested):
            return "no longer tested"
        if old is new or not new.tested:
            return "same"
        return "better" if old.tested else "newly tested"

    @property
    def regressed(self) -> bool:
        return self.direction in ("worse", "new, and unsafe")


def _by(finding: CellResult, engine: EngineName) -> Verdict:
    return worst(search.verdict for search in finding.searches if search.engine is engine)


@dataclass(frozen=True)
class Pair:
    """A target of each result, and all that can be compared between the two."""

    old_target: str
    new_target: str
    times: list[TimeChange]
    verdicts: list[VerdictChange]


@dataclass(frozen=True)
class Comparison:
    old: Results
    new: Results
    pairs: list[Pair]
    #: What was timed in one result alone.
    only_old: list[str]
    only_new: list[str]
    #: The old result's targets that have verdicts and no counterpart.
    dropped_targets: list[str]

    @property
    def no_longer_durable(self) -> list[str]:
        """Worse than any verdict, and yet a move to a tmpfs changes none."""
        return [
            f"{pair.new_target} is not durable, as {pair.old_target} was. {why}"
            for pair in self.pairs
            if (why := why_not_durable(self.new.targets[pair.new_target]))
            and not why_not_durable(self.old.targets[pair.old_target])
        ]


def compare(old: Results, new: Results) -> Comparison:
    old_races, new_races, old_grid, new_grid = races(old), races(new), old.safety, new.safety
    targets = _paired_targets(old, new)
    pairs = [
        Pair(
            first,
            second,
            [
                _qualified(change, (old, first), (new, second))
                for change in _time_changes(_on(first, old_races), _on(second, new_races))
            ],
            _verdict_changes(old_grid, first, new_grid, second),
        )
        for first, second in targets
    ]
    if not any(
        p.times or any(c.old.searches and c.new.searches for c in p.verdicts) for p in pairs
    ):
        raise BadInputError(
            f"The two results have nothing in common. The first has {_contents(old)}; the second has "
            f"{_contents(new)}. Run the same workload for both, and name targets alike (NAME=DIR)."
        )
    return Comparison(
        old,
        new,
        pairs,
        _unmatched(old_races, new_races, targets),
        _unmatched(new_races, old_races, [(second, first) for first, second in targets]),
        list(dict.fromkeys(r.target for r in old_grid.rows if r.target not in dict(targets))),
    )


def _contents(results: Results) -> str:
    timed = races(results)
    rows = [speed.row for race in timed for speed in race.speeds] + results.safety.rows
    loads = listed(race.setting.load for race in timed)
    names = listed(map(row_name, rows)) or "nothing"
    where = f"{names} on {listed(results.targets) or 'no target'}"
    return f"{where} at {loads}" if loads else where


def _paired_targets(old: Results, new: Results) -> list[tuple[str, str]]:
    """By recorded name, then by filesystem, then the last of a kind with whatever is left of it."""
    olds, news = dict(old.targets), dict(new.targets)
    if len(olds) == len(news) == 1:
        return list(zip(olds, news, strict=True))
    pairs: list[tuple[str, str]] = []
    for fields in (
        ("name",),
        ("filesystem", "image", "volatile"),
        ("image", "volatile"),
        ("image",),
    ):
        old_keys, new_keys = (
            {name: [getattr(target, f) for f in fields] for name, target in side.items()}
            for side in (olds, news)
        )
        for key in old_keys.values():
            firsts = [name for name in olds if old_keys[name] == key]
            seconds = [name for name in news if new_keys[name] == key]
            if min(len(firsts), len(seconds)) == 1:
                pairs += [(first, second) for first in firsts for second in seconds]
                olds = {name: olds[name] for name in olds if name not in firsts}
                news = {name: news[name] for name in news if name not in seconds}
    return pairs


def _on(target: str, all_races: list[TimingGroup]) -> dict[tuple[int, int], TimingGroup]:
    return {race.setting[1:]: race for race in all_races if race.setting.target == target}


def _time_changes(
    olds: dict[tuple[int, int], TimingGroup], news: dict[tuple[int, int], TimingGroup]
) -> Iterator[TimeChange]:
    for old, new in ((olds[key], news[key]) for key in olds if key in news):
        load = old.setting.load
        speeds = {speed.row[1:]: speed for speed in new.speeds}
        for first in old.speeds:
            second = speeds.get(first.row[1:])
            for measure, word in MEASURES.items():
                if second and first.samples(measure) and second.samples(measure):
                    mixed = measure == "restore_s" and first.restore_warm != second.restore_warm
                    samples_s = first.samples(measure), second.samples(measure)
                    name = row_name(first.row._replace(ranks=1))
                    yield TimeChange(name, load, word, *samples_s, "warm against cold" * mixed)
        for mode in sorted(old.baselines.keys() & new.baselines.keys()):
            samples_s = old.raw_samples(mode), new.raw_samples(mode)
            yield TimeChange("raw write", load, mode, *samples_s, raw=True)


def _qualified(change: TimeChange, *sides: tuple[Results, str]) -> TimeChange:
    """Storage that forgets is never called durable, and banks of two shapes are never ranked."""
    if change.measure == "durable" and any(why_not_durable(r.targets[name]) for r, name in sides):
        change = replace(change, measure="written")
    shapes = {s.run.bank.shape for results, _ in sides for s in results.sources if s.run.bank}
    if len(shapes) > 1 and not change.raw:
        change = replace(change, unlike="another bank shape")
    return change


def _verdict_changes(old: Safety, first: str, new: Safety, second: str) -> list[VerdictChange]:
    rows = [row for row in old.rows if row.target == first]
    rows += [row._replace(target=first) for row in new.rows if row.target == second]
    changes = (
        VerdictChange(old.cell(row, fault), new.cell(row._replace(target=second), fault))
        for row in dict.fromkeys(rows)
        for fault in Fault
    )
    return [change for change in changes if change.old.searches or change.new.searches]


def _unmatched(
    ours: list[TimingGroup], theirs: list[TimingGroup], targets: list[tuple[str, str]]
) -> list[str]:
    present = {(speed.row, speed.size_bytes) for race in theirs for speed in race.speeds}

    def matched(row: Row, size_bytes: int) -> bool:
        others = (other for own, other in targets if own == row.target)
        return any((row._replace(target=other), size_bytes) in present for other in others)

    return [
        f"{row_name(speed.row._replace(ranks=1))} on {speed.row.target} at {race.setting.load}"
        for race in ours
        for speed in race.speeds
        if not matched(speed.row, speed.size_bytes)
    ]
