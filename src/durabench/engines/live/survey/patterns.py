"""Tells which saves differ from all those before them, by the order and the paths of their calls.

A save is reduced to a set of *features*, and it is *novel* if it has one that no earlier save had:

- its *outline*, which says what happened to each kind of file, following it through renames;
- each *succession*, which is a pair of calls that came one after the other on one rank;
- each way in which it changes a file of the newest checkpoint;
- each line of the user's code from which it makes a call.

None of these depends on how many like files or writes there were. Names are masked first, so that step
numbers, hashes and random names make no difference.
"""

import itertools
import re
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass

from durabench.engines.live.survey.observed import HARMLESS_ACTIONS, ObservedCall, ObservedSave

_WORD = re.compile(r"\w+")
_DIGITS = re.compile(r"[0-9]+")
_HEX = re.compile(r"[0-9a-fA-F]+")
_HASH = re.compile(r"[0-9a-fA-F]{8,}")
_MASKS_IN_A_ROW = re.compile(r"[-=+]*\*[-=+*]*")
_CREATING = ("open", "rename", "link", "mkdir")
#: A save that writes less than this share of the tensors' bytes relies on files of earlier saves.
_WHOLE_SHARE = 0.8

_Token = tuple[str, str, bool, tuple[str, ...]]
_EDGE: _Token = ("", "", False, ())


@dataclass(frozen=True)
class Features:
    """What matters about some saves' calls."""

    outlines: frozenset[Hashable] = frozenset()
    successions: frozenset[Hashable] = frozenset()

    def __or__(self, other: "Features") -> "Features":
        return Features(self.outlines | other.outlines, self.successions | other.successions)

    def __sub__(self, other: "Features") -> "Features":
        return Features(self.outlines - other.outlines, self.successions - other.successions)

    def __bool__(self) -> bool:
        return bool(self.outlines or self.successions)


def is_threaded(saves: Iterable[ObservedSave]) -> bool:
    """Return whether two threads of one rank made calls in some save, whose order is then chance."""
    for save in saves:
        threads = {(call.rank, call.thread_id) for call in save.calls}
        if len(threads) > len({rank for rank, _ in threads}):
            return True
    return False


class Patterns:
    """Gives the features of a strategy's saves."""

    def __init__(self, jobs: Sequence[Sequence[ObservedSave]]) -> None:
        """Learn which words in names are not random: two saves create them, and two jobs do."""
        saves: Counter[str] = Counter()
        in_jobs: Counter[str] = Counter()
        for job in jobs:
            created = Counter(word for save in job for word in _created_words(save))
            saves |= created
            in_jobs.update(created.keys())
        fewest_jobs = min(2, len(jobs))
        self._fixed = {w for w, count in saves.items() if count > 1 and in_jobs[w] >= fewest_jobs}
        self._masked: dict[str, str] = {}

    def features(self, save: ObservedSave, threaded: bool, size_bytes: int) -> Features:
        """``size_bytes`` is the size of the tensors that it saved."""
        histories = self._histories(save.calls)
        partial = save.written_bytes is not None and save.written_bytes < _WHOLE_SHARE * size_bytes
        # A deletion in the background falls into this save or the next by chance, so it counts alone.
        apart = {history for history in histories if threaded and _only_deletes(history)}
        by_rank: dict[int | None, list[_Token]] = defaultdict(list)
        for call in save.calls:
            by_rank[call.rank].append(self._token(call))
        successions = (pair for tokens in by_rank.values() for pair in _successions(tokens))
        outline = frozenset(histories - apart), partial
        lines = {call.line for call in save.calls if call.line}
        outlines = {outline, *apart, *self._changes_to_newest(save), *lines}
        return Features(frozenset(outlines), frozenset(successions))

    def _changes_to_newest(self, save: ObservedSave) -> Iterator[Hashable]:
        """Yield each call that changes a file of the newest checkpoint, and whether writes follow it.

        With its name masked, that file looks like an old one, which may safely be deleted or reused.
        """
        writes_follow = False
        for call in reversed(save.calls):
            newest = tuple(path in save.newest for path in call.paths)
            if any(newest) and call.action not in HARMLESS_ACTIONS:
                yield self._token(call), newest, writes_follow and call.action != "write"
            writes_follow |= call.action == "write"

    def _histories(self, calls: Sequence[ObservedCall]) -> set[frozenset[tuple[_Token, _Token]]]:
        """Return the successions of the calls on each file."""
        files: list[list[_Token]] = []
        by_path: dict[tuple[int | None, str], list[_Token]] = {}
        for call in calls:
            history = by_path.pop((call.rank, call.paths[0]), None)
            if history is None:
                files.append(history := [])
            history.append(self._token(call))
            by_path[call.rank, call.paths[-1 if call.action == "rename" else 0]] = history
        return {frozenset(_successions(history)) for history in files}

    def _token(self, call: ObservedCall) -> _Token:
        return call.action, str(call.variant), call.existed, tuple(map(self._mask, call.paths))

    def _mask(self, path: str) -> str:
        def mask(word: re.Match[str]) -> str:
            stem = _stem(word[0])
            return stem if stem in self._fixed else "*"

        if path not in self._masked:
            self._masked[path] = _MASKS_IN_A_ROW.sub("*", _WORD.sub(mask, path))
        return self._masked[path]


def _stem(word: str) -> str:
    """Return the word without its numbers and hashes."""
    return "*" if _HEX.fullmatch(word) else _DIGITS.sub("#", _HASH.sub("0", word))


def _created_words(save: ObservedSave) -> set[str]:
    paths = {call.paths[-1] for call in save.calls if call.action in _CREATING}
    return {_stem(word) for path in paths for word in _WORD.findall(path)}


def _successions(tokens: Iterable[_Token]) -> Iterable[tuple[_Token, _Token]]:
    ordered = [_EDGE]
    for action, group in itertools.groupby(tokens, key=lambda token: token[0]):
        if action == "write":
            ordered += [token for token, _ in itertools.groupby(group)]
        elif action == "delete":
            # A folder is emptied in the order of its listing, which is chance.
            ordered += sorted(group)
        else:
            ordered += group
    return itertools.pairwise([*ordered, _EDGE])


def _only_deletes(history: Iterable[tuple[_Token, _Token]]) -> bool:
    return all(token is _EDGE or token[0] == "delete" for token, _ in history)
