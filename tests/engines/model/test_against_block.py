"""The model is at least as harsh as ext4, XFS and btrfs on their default mounts.

Each case takes one of the three. ``DURABENCH_CROSS_CHECK=N`` takes all three, with every recipe and N
sequences.
"""

import itertools
import os

import pytest

from durabench.banks.shapes import bank_spec
from durabench.engines.budget import Budget
from durabench.engines.model.runs import recorded
from durabench.records.sizes import KIB
from durabench.records.verdicts import Verdict
from durabench.snippets.recipes import PLACEMENTS
from durabench.strategies.registry import resolve
from durabench.subjects.strategy import StrategySubject
from tests.engines.block.subjects import FILESYSTEMS
from tests.engines.block.subjects import findings as block_findings
from tests.engines.model.sequences import Sequence, shown, witness
from tests.engines.model.subjects import findings
from tests.support.searches import outcomes, verdict

FULL = int(os.environ.get("DURABENCH_CROSS_CHECK", "0"))
OPTIONS = itertools.product(("", "+fsync"), ("", "+dirsync"), ("", "+async") if FULL else ("",))
RECIPES = [placement + "".join(options) for options in OPTIONS for placement in PLACEMENTS]
SAFE = ["durable", "rename+fsync+dirsync", "marker+fsync+dirsync"]


def spread(cases):
    return [
        (case, FILESYSTEMS if FULL else (name,))
        for case, name in zip(cases, itertools.cycle(FILESYSTEMS))
    ]


def real_cuts(subject, name, scratch, states, seed=0):
    found = outcomes(block_findings(subject, name, scratch, states=states, seed=seed))
    assert found
    assert all(outcome.verdict.tested for outcome in found), found[-1].detail
    return found


def recipe_case(recipe, filesystems):
    """The recipes that flush only the directory are slow to search, and are in the long suite."""
    slow = "+dirsync" in recipe and "+fsync" not in recipe and not FULL
    return pytest.param(recipe, filesystems, marks=pytest.mark.long if slow else ())


@pytest.mark.parametrize(
    ("recipe", "filesystems"), [recipe_case(*case) for case in spread([*RECIPES, "durable"])]
)
def test_no_verdict_of_a_real_filesystem_is_missed(tmp_path, recipe, filesystems):
    subject = StrategySubject(resolve(recipe), bank_spec("mixed", 256 * KIB))
    real = [
        o for name in filesystems for o in real_cuts(subject, name, tmp_path, 24 if FULL else 8)
    ]
    missed = {outcome.verdict for outcome in real} - {Verdict.INTACT}
    if recipe.removesuffix("+async") in SAFE:
        assert not missed
    for expected in missed:
        assert expected in {
            o.verdict for o in outcomes(findings(subject, tmp_path, until=expected))
        }


@pytest.mark.parametrize(("seed", "filesystems"), spread(range(FULL or 6)))
def test_every_directory_that_a_real_filesystem_leaves_is_allowed(tmp_path, seed, filesystems):
    sequence = Sequence(seed)
    real = [o for name in filesystems for o in real_cuts(sequence, name, tmp_path, 50, seed)]
    assert verdict(real) is Verdict.INTACT, "a crash state did not mount"
    with recorded(sequence, tmp_path) as run:
        for outcome in {(o.acked_step, o.detail): o for o in real}.values():
            assert witness(run, outcome.acked_step, shown(outcome)), (outcome.point, outcome.detail)


def test_a_filesystem_that_ignores_flushes_leaves_what_the_model_forbids(tmp_path):
    sequence = Sequence(seed=0)
    real = real_cuts(sequence, "ext4:barrier=0", tmp_path, 30)
    with recorded(sequence, tmp_path) as run:
        mounted = [outcome for outcome in real if outcome.verdict is Verdict.INTACT]
        assert not all(witness(run, outcome.acked_step, shown(outcome)) for outcome in mounted)


def test_the_witness_accepts_the_models_own_states(tmp_path):
    sequence = Sequence(seed=1)
    own = outcomes(findings(sequence, tmp_path, budget=Budget(states=60)))
    with recorded(sequence, tmp_path) as run:
        assert all(witness(run, outcome.acked_step, shown(outcome)) for outcome in own)
