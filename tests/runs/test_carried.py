"""A timed save replaces full checkpoints, whether its own turn made them or an earlier one did."""

import os
from dataclasses import replace
from functools import partial

import pytest

from durabench.records.schema import Timing
from durabench.runs.turns import Turn, TurnTaker
from durabench.runs.watcher import Watcher
from durabench.system.processes.teams import Team
from tests.runs.test_adaptive import planned


class Logged:
    """Notes each full save's step, and the bytes that it finds. It drops the save of one step."""

    def __init__(self, build, whole, log, dropped, directory, layout):
        self.inner, self.directory, self.full = build(directory, layout), directory, layout == whole
        self.log, self.dropped, self.load = log, dropped, self.inner.load

    def save(self, state, step):
        if not self.full:
            return self.inner.save(state, step)
        found = sum(path.stat().st_size for path in self.directory.rglob("*") if path.is_file())
        with self.log.open("a") as log:
            log.write(f"{step} {found}\n")
        return None if step == self.dropped else self.inner.save(state, step)


def in_turn(folder, *names, dropped=None, **flags):
    """Return the records, and for each full save its step and how many checkpoints it found."""
    different = list(dict.fromkeys(names))
    plan = planned(folder, *different, rounds=3, size="2MiB", **flags)
    log, records, bank = folder / "log", [], plan.timing.bank

    def logged(candidate):
        build = partial(Logged, candidate.strategy.build, bank.layout, log, dropped)
        return replace(candidate, strategy=replace(candidate.strategy, build=build))

    plan = replace(plan, candidates=tuple(map(logged, plan.candidates)))
    with TurnTaker(plan, Team(), records.append, Watcher()) as taker:
        taker.take("Timing", [Turn(different.index(name), n) for n, name in enumerate(names, 1)])
    assert os.listdir(folder / "target") == []
    saves = (map(int, line.split()) for line in log.read_text().splitlines())
    return records, [(step, found // bank.size_bytes) for step, found in saves]


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        (["rename", "overwrite", "durable"], [(0, 0), (1, 1), (2, 1), (3, 1)]),
        (["marker", "rename", "new-file"], [(0, 0), (1, 1), (2, 2), (3, 1), (4, 2)]),
        # One old checkpoint is too few for a strategy that keeps two.
        (["rename", "marker"], [(0, 0), (1, 1), (0, 0), (1, 1), (2, 2)]),
        # This one names its own files, and remembers them.
        (["marker", "saver"], [(0, 0), (1, 1), (2, 2), (0, 0), (1, 1), (2, 2)]),
        # A background saver has to warm up its memory, but others can use its files.
        (["rename+async", "rename", "rename+async"], [(0, 0), (1, 1), (2, 1), (0, 0), (1, 1)]),
    ],
)
def test_every_timed_save_finds_as_many_checkpoints_as_it_keeps(tmp_path, names, expected):
    records, saves = in_turn(tmp_path, *names)
    assert [type(record) for record in records] == len(names) * [Timing]
    assert saves == expected


def test_another_format_makes_its_own_old_checkpoints(tmp_path):
    assert in_turn(tmp_path, "rename", "rename", formats=["numpy"])[1] == 2 * [(0, 0), (1, 1)]


@pytest.mark.parametrize("name", ["overwrite", "marker"])
def test_an_old_checkpoint_never_passes_for_the_new_one(tmp_path, name):
    (first, second), saves = in_turn(tmp_path, "new-file", name, dropped=3)
    assert saves[-1][0] == 3
    assert (type(first), second.verdict) == (Timing, "rolled-back")
