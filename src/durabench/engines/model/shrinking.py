"""Proposes simpler crash states than one that failed, so that a search can find the smallest case.

Each proposal loses fewer changes, or no more of them at an earlier cut. So shrinking always ends.
"""

from collections.abc import Hashable, Iterable, Iterator
from itertools import islice

from durabench.engines.model import damage
from durabench.engines.model.losses import Losses
from durabench.engines.model.persistence import History
from durabench.engines.model.plans import around
from durabench.engines.model.promises import Promises
from durabench.engines.model.states import FileDamage, ModelledState, damage_in, tree

#: A loss is the index of a directory change that is undone, or the damage to one file.
_Loss = int | FileDamage
#: Up to so many losses are tried one by one. More are first tried in halves.
_FEW_LOSSES = 4
#: So many similar cuts of earlier saves are proposed, and so many cuts shortly before the state's.
_EARLIER_SAVES, _EARLIER_CUTS = 2, 4


class Shrinker:
    """Finds the simpler states of one recorded run."""

    def __init__(self, history: History, promises: Promises, moments: Iterable[int]) -> None:
        self._history, self._promises = history, promises
        self._moments = sorted(set(moments))

    def kills(self, state: ModelledState) -> Iterator[ModelledState]:
        """Yield the same kill in an earlier save, and then earlier kills in the same save."""
        for cut in self._in_earlier_saves(state.cut):
            torn = damage.torn(self._history, cut) if state.fates else None
            yield ModelledState(cut, fates=(torn,) if torn else ())
        first_cut = self._promises.at(state.cut).first_cut
        yield from map(ModelledState, self._between(first_cut, state.cut))
        if state.fates:
            yield ModelledState(state.cut)

    def power_cuts(self, state: ModelledState) -> Iterator[ModelledState]:
        """Yield states that lose less at the same cut, and then the same losses at earlier cuts."""
        cut, losses = state.cut, self._losses_of(state)
        seen = set()
        for part in _parts(losses):
            smaller = self._losing(cut, part)
            if len(smaller.undone) + len(smaller.fates) < len(losses) and smaller not in seen:
                seen.add(smaller)
                yield smaller
        here = Losses(self._history, cut)
        for earlier in self._in_earlier_saves(cut):
            there = Losses(self._history, earlier)
            names = dict(zip(here.names, there.names, strict=True))
            files = dict(zip(here.files, there.files, strict=True))
            yield from self._moved(losses, cut, earlier, names, files)
        lost_from = max((self._first_cut_with(loss, cut) for loss in losses), default=0)
        for earlier in self._between(lost_from or self._promises.at(cut).first_cut, cut):
            there = Losses(self._history, earlier)
            names, files = {i: i for i in there.names}, {node: node for node in there.files}
            yield from self._moved(losses, cut, earlier, names, files)

    def _losses_of(self, state: ModelledState) -> list[_Loss]:
        """Return what a state loses. Damage to a file that has no name in it is no loss."""
        history, cut = self._history, state.cut
        nodes = dict.fromkeys(item.number for item in tree(history, state))
        damages = (damage_in(history, state, node) for node in nodes)
        return [*(d for d in damages if d != FileDamage(d.node, cut)), *reversed(state.undone)]

    def _losing(self, cut: int, losses: list[_Loss]) -> ModelledState:
        names = [loss for loss in losses if isinstance(loss, int)]
        undone = self._history.undoing(self._history.pending_names(cut), names)
        return ModelledState(cut, undone, tuple(d for d in losses if isinstance(d, FileDamage)))

    def _first_cut_with(self, loss: _Loss, cut: int) -> int:
        if isinstance(loss, int):
            return loss + 1
        return min(self._history.files[loss.node].pending(cut), default=cut) + 1

    def _moved(
        self, losses: list[_Loss], cut: int, to: int, names: dict[int, int], files: dict[int, int]
    ) -> Iterator[ModelledState]:
        """Yield the state with the matching losses at another cut, if each of them has a match."""
        moved: list[_Loss] = []
        for loss in losses:
            match: _Loss | None = None
            if isinstance(loss, int):
                match = names.get(loss)
            elif loss.node in files:
                kinds = {harm: name for name, harm in self._kinds(loss.node, cut).items()}
                match = self._kinds(files[loss.node], to).get(kinds.get(loss, "old"))
            if match is None:
                return
            moved.append(match)
        state = self._losing(to, moved)
        if len(state.undone) + len(state.fates) <= len(losses):
            yield state

    def _kinds(self, node: int, cut: int) -> dict[str, FileDamage]:
        history = self._history
        return damage.fine_kinds(history, node, cut) | damage.main_kinds(history, node, cut)

    def _in_earlier_saves(self, cut: int) -> Iterator[int]:
        """Yield the first moments that are similar to a cut, and come under an earlier promise."""
        calls, counts = self._calls_around(cut), self._pending_counts(cut)
        first_cut = self._promises.at(cut).first_cut
        similar = (
            earlier
            for earlier in self._moments
            if earlier < first_cut
            and self._calls_around(earlier) == calls
            and self._pending_counts(earlier) == counts
        )
        return islice(similar, _EARLIER_SAVES)

    def _between(self, least: int, cut: int) -> list[int]:
        """Return a few evenly spread moments, from the first at ``least`` to the last before a cut."""
        cuts = [earlier for earlier in self._moments if least <= earlier < cut]
        places = {(len(cuts) - 1) * part // (_EARLIER_CUTS - 1) for part in range(_EARLIER_CUTS)}
        return [cuts[place] for place in sorted(places)] if cuts else []

    def _calls_around(self, cut: int) -> Hashable:
        return tuple(operation and operation.call for operation in around(self._history.trace, cut))

    def _pending_counts(self, cut: int) -> tuple[int, int]:
        return len(self._history.pending_names(cut)), len(self._history.pending_edits(cut))


def _parts(losses: list[_Loss]) -> Iterator[list[_Loss]]:
    """Yield parts of a list: none of it, its halves if it is long, each item, and all but each."""
    yield []
    if len(losses) > _FEW_LOSSES:
        yield losses[: len(losses) // 2]
        yield losses[len(losses) // 2 :]
        # Neither half fails alone, so the failure needs several losses. A quarter at a time can go.
        quarter = len(losses) // 4
        for start in range(0, len(losses), quarter):
            yield losses[:start] + losses[start + quarter :]
        return
    yield from ([loss] for loss in losses)
    yield from (losses[:place] + losses[place + 1 :] for place in range(len(losses)))
