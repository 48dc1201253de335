"""Lists the crash states that a power cut can leave at one cut, each with a cost that ranks it."""

import itertools
import math
import random
from collections.abc import Iterable, Iterator
from functools import cached_property

from durabench.engines.model import damage
from durabench.engines.model.persistence import History
from durabench.engines.model.states import FileDamage, ModelledState
from durabench.engines.model.trace import Flush

Costed = Iterator[tuple[float, ModelledState]]

#: The costs of losses. A blunt one hits everything at once, and so shows most bugs. A single one hits
#: one name or file, which shows a bug in their order. A fine one hits a part of one file.
_BLUNT, _SINGLE, _FINE, _COMBINED = 0.0, 1.0, 2.0, 2.5
#: Each state of a kind costs this much more than the one before, so that the kinds take turns.
_NEXT_BLUNT, _NEXT_SINGLE, _NEXT_DRAW = 0.1, 0.125, 0.5
#: Pending changes are *few* if they have no more combinations than this.
_MOST_COMBINATIONS = 64
#: So many random mixtures are drawn. Each damages up to so many files, and undoes this share of names.
_DRAWS, _DRAWN_FILES, _CHANCE_UNDONE = 6, 6, 0.3


class Losses:
    """The changes that are pending at one cut, and the ways to lose them."""

    def __init__(self, history: History, cut: int) -> None:
        self._history, self._cut = history, cut
        self.names = history.pending_names(cut)
        edits = history.pending_edits(cut)
        #: The nodes with pending edits. The one that was edited last comes last.
        self.files = sorted(edits, key=lambda node: edits[node][-1])

    def in_order(self) -> Costed:
        """Yield the states in which every name survives, and all files fare alike."""
        yield _BLUNT, ModelledState(self._cut, others="holed")
        yield _BLUNT + 2 * _NEXT_BLUNT, ModelledState(self._cut, others="missing")
        yield _SINGLE, ModelledState(self._cut)

    def required(self) -> Costed:
        """Yield the states that a search must try at a decisive cut."""
        yield from self.in_order()
        yield _BLUNT + _NEXT_BLUNT, ModelledState(self._cut, tuple(self.names), others="missing")
        # A state that keeps all that the next flush covers can also be left after that flush. So other
        # changes can be singled out later, and a save of many shards takes a few states for each.
        flushed = self._node_about_to_be_flushed()
        covered = [node for node in self.files if flushed in (None, node)]
        if flushed in self._named_by and not self._few:
            names = [i for i in self.names if self._history.durable_at[i] == self._cut + 1]
            yield from self._singles(names, covered)
        else:
            yield from self._reordered()
            yield from self._singles(self.names, self.files)
            yield from self._combinations()
        # The order of its writes matters most in a file that is not new, which a loader is sure to find.
        yield from self._fine(n for n in covered if self._few or n not in self._named_by)

    def optional(self, chance: random.Random) -> Costed:
        """Yield the states that a search may try at any cut, among them some random mixtures."""
        history, cut = self._history, self._cut
        yield from self.required()
        yield _SINGLE, ModelledState(cut, others="zeroed")
        yield from self._fine(self.files[-_DRAWN_FILES:])
        if self.files and (torn := damage.torn(history, cut, chance)) and torn.node in self.files:
            # A power cut tears a write as a kill does, unless the write has been flushed.
            yield _FINE, ModelledState(cut, fates=(torn,))
        for draw in range(_DRAWS if self.names or self.files else 0):
            lost = [index for index in self.names if chance.random() < _CHANCE_UNDONE]
            nodes = chance.sample(self.files, min(len(self.files), _DRAWN_FILES))
            damages = tuple(damage.drawn(history, node, cut, chance) for node in nodes)
            state = ModelledState(cut, history.undoing(self.names, lost), damages)
            yield _COMBINED + draw * _NEXT_DRAW, state

    @cached_property
    def _few(self) -> bool:
        if 2 ** (len(self.names) + len(self.files)) > _MOST_COMBINATIONS:
            return False
        return math.prod(map(len, self._choices)) << len(self.names) <= _MOST_COMBINATIONS

    @cached_property
    def _choices(self) -> list[list[FileDamage | None]]:
        """For each file, no damage and each main kind of it."""
        return [
            [None, *damage.main_kinds(self._history, node, self._cut).values()]
            for node in self.files
        ]

    @cached_property
    def _named_by(self) -> dict[int, tuple[int, int]]:
        """For each node, the last pending change that named it, and the directory of that name."""
        return {
            entry.node: (index, entry.directory)
            for index in self.names
            for entry in self._history.directory_changes[index].entries
            if entry.node is not None
        }

    def _node_about_to_be_flushed(self) -> int | None:
        steps = self._history.trace.steps
        flush = steps[self._cut].change if self._cut < len(steps) else None
        return flush.node if isinstance(flush, Flush) else None

    def _reordered(self) -> Costed:
        changes, cut = self._history.directory_changes, self._cut
        removals = [i for i in self.names if all(e.node is None for e in changes[i].entries)]
        # The newest name is often a pointer, which may survive without the names that it points to.
        newest = sorted(set(self.names) - set(removals))[-1:]
        yield _BLUNT + 3 * _NEXT_BLUNT, ModelledState(cut, self._keeping(removals))
        yield _BLUNT + 4 * _NEXT_BLUNT, ModelledState(cut, self._keeping(newest))
        yield _SINGLE, ModelledState(cut, tuple(self.names))

    def _singles(self, names: list[int], files: list[int]) -> Costed:
        """Yield the states in which one change is lost alone or kept alone, the latest first."""
        history, cut = self._history, self._cut
        for place, index in enumerate(reversed(names)):
            cost, all_others = _SINGLE + place * _NEXT_SINGLE, self._keeping([index])
            yield cost, ModelledState(cut, history.undoing(self.names, [index]))
            yield cost, ModelledState(cut, all_others)
            if self.files:
                yield cost + _SINGLE, ModelledState(cut, all_others, others="missing")
        for place, node in enumerate(reversed(files)):
            cost = _SINGLE + place * _NEXT_SINGLE
            for harm in damage.main_kinds(history, node, cut).values():
                yield cost, ModelledState(cut, fates=(harm,))
            yield cost, ModelledState(cut, fates=(FileDamage(node, cut),), others="missing")

    def _fine(self, files: Iterable[int]) -> Costed:
        for node in files:
            for harm in damage.fine_kinds(self._history, node, self._cut).values():
                yield _FINE, ModelledState(self._cut, fates=(harm,))

    def _combinations(self) -> Costed:
        for count in range(len(self.names) + 1 if self._few else 0):
            for lost in itertools.combinations(self.names, count):
                undone = self._history.undoing(self.names, lost)
                for damages in itertools.product(*self._choices):
                    yield _COMBINED, ModelledState(self._cut, undone, tuple(filter(None, damages)))

    def _keeping(self, indexes: Iterable[int]) -> tuple[int, ...]:
        """Return what to undo so that only these changes survive, in directories that can be seen."""
        kept = set(indexes)
        changes = self._history.directory_changes
        directories = [entry.directory for index in kept for entry in changes[index].entries]
        for directory in directories:
            index, parent = self._named_by.get(directory, (None, directory))
            if index is not None and index not in kept:
                kept.add(index)
                directories.append(parent)
        return self._history.keeping(self.names, kept)
