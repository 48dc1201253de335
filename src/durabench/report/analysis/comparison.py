"""Compares two results: pairs each old target with a new one, and finds what has no counterpart."""

from dataclasses import dataclass

from durabench.records.cells import CellResult
from durabench.records.errors import BadInputError
from durabench.records.schema import Target
from durabench.records.targets import is_served, why_not_durable
from durabench.report.analysis.storage_rankings import kind_of
from durabench.report.analysis.time_changes import TimeChange, time_changes
from durabench.report.analysis.timings import timed_strategies, timing_groups
from durabench.report.analysis.verdict_changes import VerdictChange, verdict_changes
from durabench.report.labels import row_name, strategy_name
from durabench.report.load.results import Results, with_targets
from durabench.report.wording import listed

#: Targets are paired by each of these sets of ``Target`` fields in turn, from the strictest.
_PAIRING_FIELDS = (
    ("name",),
    ("filesystem", "image", "volatile"),
    ("image", "volatile"),
    ("image",),
)


@dataclass(frozen=True)
class TargetPair:
    """A target of each result, and all that can be compared between the two."""

    old_target: str
    new_target: str
    times: list[TimeChange]
    verdicts: list[VerdictChange]

    @property
    def has_common_ground(self) -> bool:
        """Whether anything was timed or searched on both targets."""
        return bool(self.times) or any(c.old.searches and c.new.searches for c in self.verdicts)


@dataclass(frozen=True)
class Comparison:
    """An old result and a new one, side by side."""

    old: Results
    new: Results
    pairs: list[TargetPair]

    @property
    def timed_only_in_old(self) -> list[str]:
        targets = [(pair.old_target, pair.new_target) for pair in self.pairs]
        return _timed_only_in(self.old, self.new, targets)

    @property
    def timed_only_in_new(self) -> list[str]:
        targets = [(pair.new_target, pair.old_target) for pair in self.pairs]
        return _timed_only_in(self.new, self.old, targets)

    @property
    def dropped_targets(self) -> list[str]:
        """The old result's targets that have verdicts, and no counterpart in the new one."""
        paired = {pair.old_target for pair in self.pairs}
        return list(dict.fromkeys(r.target for r in self.old.safety.rows if r.target not in paired))

    @property
    def cells_on_added_targets(self) -> list[CellResult]:
        """The new result's cells whose target has no counterpart in the old one."""
        paired = {pair.new_target for pair in self.pairs}
        return [cell for cell in self.new.safety.cells if cell.row.target not in paired]

    @property
    def no_longer_durable(self) -> list[str]:
        """A sentence for each target that moved to storage which loses everything in a power cut.

        A move to a tmpfs may change no verdict, so this is checked by itself.
        """
        return [
            f"{pair.new_target} is not durable, as {pair.old_target} was. {why}"
            for pair in self.pairs
            if (why := why_not_durable(self.new.targets[pair.new_target]))
            and not why_not_durable(self.old.targets[pair.old_target])
        ]


def compare(old: Results, new: Results) -> Comparison:
    """Set two results side by side. It is bad input if they have nothing in common."""
    return _compared(old, new, _paired_targets(old, new))


def compare_within(results: Results, old_target: str | None = None) -> Comparison:
    """Set one target of a single file against each of its peers.

    With none named, it is the first that has a peer of its own kind. Images, served mounts and
    directories are compared with each other only if there is nothing else to compare.
    """
    timed = [group.target for group in timing_groups(results)]
    names = list(dict.fromkeys(timed or results.targets))

    def peers(name: str) -> list[str]:
        kind = kind_of(results.targets[name])
        return [o for o in names if o != name and kind_of(results.targets[o]) == kind]

    if old_target is None:
        old_target = next(filter(peers, names), names[0] if names else "")
    others = [name for name in names if name != old_target]
    if not others:
        raise BadInputError(
            f"{results.sources[0].path} has no two targets to compare. Name a second result file."
        )
    others = peers(old_target) or others
    old, new = with_targets(results, [old_target]), with_targets(results, others)
    return _compared(old, new, [(old_target, name) for name in others])


def _compared(old: Results, new: Results, targets: list[tuple[str, str]]) -> Comparison:
    pairs = [
        TargetPair(
            old_target,
            new_target,
            time_changes(old, old_target, new, new_target),
            verdict_changes(old.safety, old_target, new.safety, new_target),
        )
        for old_target, new_target in targets
    ]
    if not any(pair.has_common_ground for pair in pairs):
        raise BadInputError(
            f"The two results have nothing in common. The first has {_contents(old)}; the second has "
            f"{_contents(new)}. Run the same workload for both, and name targets alike (NAME=DIR)."
        )
    return Comparison(old, new, pairs)


def _contents(results: Results) -> str:
    rows = [timings.row for timings in timed_strategies(results)] + results.safety.rows
    sizes = listed(group.size_label for group in timing_groups(results))
    names = listed(map(row_name, rows)) or "nothing"
    contents = f"{names} on {listed(results.targets) or 'no target'}"
    return f"{contents} at {sizes}" if sizes else contents


def _paired_targets(old: Results, new: Results) -> list[tuple[str, str]]:
    """Pair targets that agree in some fields, if one of the two sides has only one such target.

    That target may be paired with several. With several on both sides, the pairs would be a guess.
    """
    old_left, new_left = dict(old.targets), dict(new.targets)
    if len(old_left) == len(new_left) == 1:
        return list(zip(old_left, new_left, strict=True))
    pairs: list[tuple[str, str]] = []
    for fields in _PAIRING_FIELDS:
        old_keys, new_keys = (
            {name: _pairing_key(target, fields) for name, target in side.items()}
            for side in (old_left, new_left)
        )
        for key in old_keys.values():
            old_names = [name for name in old_left if old_keys[name] == key]
            new_names = [name for name in new_left if new_keys[name] == key]
            if min(len(old_names), len(new_names)) == 1:
                pairs += [(first, second) for first in old_names for second in new_names]
                old_left = {name: old_left[name] for name in old_left if name not in old_names}
                new_left = {name: new_left[name] for name in new_left if name not in new_names}
    return pairs


def _pairing_key(target: Target, fields: tuple[str, ...]) -> list[object]:
    """A served mount is paired only with one that has the same client and options."""
    served_as = target.filesystem if is_served(target) else ""
    return [served_as, *(getattr(target, field) for field in fields)]


def _timed_only_in(ours: Results, theirs: Results, targets: list[tuple[str, str]]) -> list[str]:
    """Name what ``ours`` timed and ``theirs`` did not. ``targets`` pairs our targets with theirs."""
    matched = {
        (timings.row._replace(target=our_target), timings.size_bytes)
        for timings in timed_strategies(theirs)
        for our_target, their_target in targets
        if timings.row.target == their_target
    }
    return [
        f"{strategy_name(timings.row)} on {group.target} at {group.size_label}"
        for group in timing_groups(ours)
        for timings in group.strategies
        if (timings.row, timings.size_bytes) not in matched
    ]
