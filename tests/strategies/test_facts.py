"""The facts that the planner and the report take from a strategy's spec."""

import pytest

from durabench.records.errors import BadInputError
from durabench.strategies.libraries import LIBRARIES
from durabench.strategies.registry import NAMED, resolve
from durabench.strategies.sharded import SHARED, over_ranks
from tests.strategies.test_recipes import RECIPES

OURS = {"durable", "durable+async", "saver", "model-loader", "snapshot"}


def having(fact, format_name="torch"):
    names = [*RECIPES, *(name for name in NAMED if name not in LIBRARIES), "save-file", "my:Own"]
    return {name for name in names if getattr(resolve(name, format_name).facts(), fact)}


def test_only_our_library_and_the_two_sound_recipes_are_proven():
    sound = {"rename+fsync+dirsync", "marker+fsync+dirsync"}
    assert having("proven") == OURS | sound | {f"{name}+async" for name in sound}


def test_new_file_exposes_unfinished_files():
    assert having("exposes_unfinished_files") == {n for n in RECIPES if n.startswith("new-file")}


def test_our_loaders_verify_and_so_does_numpys():
    for format_name in ("torch", "safetensors", "minidb"):
        assert having("loader_verifies", format_name) == OURS
    assert having("loader_verifies", "numpy") == OURS | set(RECIPES)


def test_each_kind_of_strategy_over_ranks():
    own = resolve("my:Own")
    assert over_ranks(own) is own
    assert SHARED in over_ranks(resolve("dcp+steps")).needs
    keeps = {"overwrite": 1, "rename+async": 2, "marker": 4, "durable+async": 2}
    assert {name: over_ranks(resolve(name)).keeps for name in keeps} == keeps
    with pytest.raises(BadInputError, match="saver runs in one process only"):
        over_ranks(resolve("saver"))
