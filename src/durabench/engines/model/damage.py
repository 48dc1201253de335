"""The kinds of damage that a crash can do to one file whose changes have not been flushed."""

import random

from durabench.engines.model.persistence import History
from durabench.engines.model.states import (
    PAGE_BYTES,
    FileDamage,
    Patch,
    damage_for,
    emptied_version,
    page_patch,
    version,
)
from durabench.engines.model.trace import Write

#: Of more runs of writes than this, only the first, the longest and the last are singled out.
_FEW_RUNS = 4
#: Random damage gives up to so many ranges of a file another version.
_MOST_PATCHES = 2


def main_kinds(history: History, node: int, cut: int) -> dict[str, FileDamage]:
    """Return by name the file as it was, emptied, without one of its pages, and cut short."""
    pending = history.files[node].pending(cut)
    kinds = {"old": FileDamage(node, 0)}
    if emptied := emptied_version(history, pending):
        kinds["empty"] = FileDamage(node, emptied)
    if not (writes := _live_writes(history, pending)):
        return kinds
    kinds["page missing"] = damage_for(history, node, cut, "holed")
    least_bytes = version(history, node, cut, emptied).size_bytes
    size_bytes = version(history, node, cut, cut).size_bytes
    if least_bytes < size_bytes:
        kinds["cut short"] = FileDamage(node, cut, (least_bytes + size_bytes) // 2)
    else:
        # The file did not grow, so it is the new data that stops half way.
        whole = _pages_of(list(writes.values()), 0)
        middle = page_patch((whole.start_bytes + whole.end_bytes) // 2, 0).start_bytes
        kinds["cut short"] = FileDamage(node, cut, None, (Patch(middle, whole.end_bytes, 0),))
    return kinds


def fine_kinds(history: History, node: int, cut: int) -> dict[str, FileDamage]:
    """Return by name the damage that shows a mistake in the order of the writes to one file."""
    pending = history.files[node].pending(cut)
    if not (writes := _live_writes(history, pending)):
        return {}
    first, last = min(writes), max(writes)
    first_page = page_patch(writes[first].offset_bytes, first)
    last_page = page_patch(writes[last].end_bytes - 1, last)
    kinds = {
        "zeroed": damage_for(history, node, cut, "zeroed"),
        "first page missing": FileDamage(node, cut, None, (first_page,)),
        "last page missing": FileDamage(node, cut, None, (last_page,)),
    }
    runs = _runs(writes)
    if len(runs) > _FEW_RUNS:
        longest = max(runs, key=lambda run: sum(writes[index].size_bytes for index in run))
        runs = [runs[0], longest, runs[-1]]
    for number, run in enumerate(runs if len(runs) > 1 else ()):
        members = [writes[index] for index in run]
        size_bytes = version(history, node, cut, run[-1] + 1).size_bytes
        lost, kept = _pages_of(members, run[0]), _pages_of(members, run[-1] + 1)
        kinds[f"run {number} lost"] = FileDamage(node, cut, None, (lost,))
        kinds[f"run {number} kept"] = FileDamage(node, 0, size_bytes, (kept,))
    return kinds


def torn(history: History, cut: int, chance: random.Random | None = None) -> FileDamage | None:
    """Return the last operation stopped at a page boundary, if it is a write that has one inside it.

    It stops in the middle, or anywhere if ``chance`` is given.
    """
    write = history.trace.steps[cut - 1].change
    if cut <= history.trace.start or not isinstance(write, Write) or write.source_bytes is None:
        return None
    stops = range(page_patch(write.offset_bytes, 0).end_bytes, write.end_bytes, PAGE_BYTES)
    if not stops:
        return None
    stop_bytes = chance.choice(stops) if chance else stops[len(stops) // 2]
    size_bytes = max(history.sizes_before[cut - 1], stop_bytes)
    return FileDamage(write.node, cut, size_bytes, (Patch(stop_bytes, write.end_bytes, cut - 1),))


def drawn(history: History, node: int, cut: int, chance: random.Random) -> FileDamage:
    """Draw any version of a file, at a size between two that it has had, with pages from others."""
    versions = [*history.files[node].pending(cut), cut]
    sizes = [version(history, node, cut, chance.choice(versions)).size_bytes for _ in range(2)]
    size_bytes = chance.choice([*sizes, chance.randint(min(sizes), max(sizes))])
    patches = []
    for _ in range(chance.randrange(_MOST_PATCHES + 1) if size_bytes else 0):
        first, last = sorted(
            page_patch(chance.randrange(size_bytes), 0).start_bytes for _ in range(2)
        )
        patches.append(Patch(first, last + PAGE_BYTES, chance.choice(versions)))
    return FileDamage(node, chance.choice(versions), size_bytes, tuple(patches))


def _live_writes(history: History, pending: list[int]) -> dict[int, Write]:
    """Return the writes among a file's pending edits, less those from before it was last emptied."""
    emptied, steps = emptied_version(history, pending), history.trace.steps
    return {i: w for i in pending if i >= emptied and isinstance(w := steps[i].change, Write)}


def _runs(writes: dict[int, Write]) -> list[list[int]]:
    """Divide writes into runs, in which each begins where the one before it ended."""
    runs: list[list[int]] = []
    for index, write in writes.items():
        if not runs or writes[runs[-1][-1]].end_bytes != write.offset_bytes:
            runs.append([])
        runs[-1].append(index)
    return runs


def _pages_of(writes: list[Write], number: int) -> Patch:
    """Return a patch that gives version ``number`` to all the pages that these writes span."""
    first = page_patch(min(write.offset_bytes for write in writes), number)
    last = page_patch(max(write.end_bytes for write in writes) - 1, number)
    return Patch(first.start_bytes, last.end_bytes, number)
