"""What real filesystems do to each recipe, with torch's own writer and loader, five runs of five."""

import time

import pytest

from durabench.banks.shapes import bank_spec
from durabench.records.sizes import MIB
from durabench.records.verdicts import Verdict
from durabench.strategies.registry import resolve
from durabench.subjects.strategy import StrategySubject
from tests.engines.block.subjects import FILESYSTEMS, findings, left_behind
from tests.support.searches import outcomes, verdict

LOST, ROLLED_BACK, INTACT = Verdict.LOST, Verdict.ROLLED_BACK, Verdict.INTACT
TABLE = {
    "overwrite": (LOST, LOST, LOST),
    "overwrite+fsync": (LOST, LOST, LOST),
    "rename": (ROLLED_BACK, LOST, LOST),
    "rename+fsync": (ROLLED_BACK, ROLLED_BACK, ROLLED_BACK),
    "rename+fsync+dirsync": (INTACT, INTACT, INTACT),
}
CELLS = [
    (recipe, filesystem, expected)
    for recipe, row in TABLE.items()
    for filesystem, expected in zip(FILESYSTEMS, row, strict=True)
]
each_share_of_seeds = pytest.mark.parametrize(
    "seeds", [(0,), pytest.param((1, 2, 3, 4), marks=pytest.mark.long)], ids=str
)
#: Finding a loss within so few states also guards the order of the search.
STATES = {LOST: 6, ROLLED_BACK: 6, INTACT: 24}


def saving(recipe):
    return StrategySubject(resolve(recipe), bank_spec("mixed", 4 * MIB))


@each_share_of_seeds
@pytest.mark.parametrize(("recipe", "filesystem", "expected"), CELLS)
def test_each_recipe_gets_its_verdict_every_time(tmp_path, recipe, filesystem, expected, seeds):
    subject, until = saving(recipe), LOST if expected is LOST else None
    runs = [
        findings(subject, filesystem, tmp_path, until, states=STATES[expected], seed=seed)
        for seed in seeds
    ]
    assert [verdict(found) for found in runs] == [expected] * len(seeds)
    assert all(outcome.verdict.tested for found in runs for outcome in outcomes(found))


@each_share_of_seeds
@pytest.mark.parametrize("recipe", ["rename", "rename+fsync+dirsync"])
def test_nothing_is_safe_without_barriers(tmp_path, recipe, seeds):
    subject = saving(recipe)
    for seed in seeds:
        found = findings(subject, "ext4:barrier=0", tmp_path, ROLLED_BACK, states=6, seed=seed)
        assert verdict(found).unsafe


def test_a_loader_that_hangs_with_its_file_open_is_lost_and_holds_nothing(tmp_path, monkeypatch):
    class Impatient(StrategySubject):
        def judge(self, directory, output):
            self.timeout_s = 0.3
            return super().judge(directory, output)

    def hang(path, **options):
        with open(path, "rb"):
            time.sleep(60)

    monkeypatch.setattr("torch.load", hang)
    subject = Impatient(resolve("rename+fsync+dirsync"), bank_spec("mixed", MIB))
    found = outcomes(findings(subject, "ext4", tmp_path, states=2))
    assert [(o.verdict, o.detail) for o in found] == [(LOST, "load hung for 0.3 s")] * 2
    assert (list(tmp_path.iterdir()), left_behind(tmp_path)) == ([], [])
