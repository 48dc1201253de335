"""Finds the strategy that a user named. A new adapter is a module and a row in ``NAMED``."""

import importlib
from contextlib import suppress
from typing import Any

from durabench.records.errors import BadInputError
from durabench.records.names import choose, hint, quoted
from durabench.snippets.formats import FORMATS
from durabench.snippets.recipes import PLACEMENTS
from durabench.strategies.contract import StrategySpec
from durabench.strategies.grammar import parse_recipe
from durabench.strategies.libraries import LIBRARIES
from durabench.strategies.recipes import recipe_spec
from durabench.strategies.systems import SYSTEMS
from durabench.strategies.user import user_spec

# torch.save and torch.load import this on first use, which would be anew in every forked child.
# Torch 2.6 does not have it.
with suppress(ImportError):
    importlib.import_module("torch.utils.serialization")

#: For each name: its module in this package, and the arguments for that module's ``spec``.
NAMED: dict[str, tuple[str, dict[str, Any]]] = {
    "durable": ("durable", {"background": False}),
    "durable+async": ("durable", {"background": True}),
    **LIBRARIES,
    **SYSTEMS,
}


def resolve(name: str, format_name: str = "torch") -> StrategySpec:
    """Return the strategy of that name. Only recipes use ``format_name``: the others have their own."""
    format_name = choose("format", format_name, FORMATS)
    if ":" in name:
        return user_spec(name.strip())
    plain = "".join(name.lower().replace("_", "-").split())
    if plain in NAMED:
        module, arguments = NAMED[plain]
        spec: StrategySpec = importlib.import_module(f"{__package__}.{module}").spec(**arguments)
        return spec
    first, plus, options = plain.partition("+")
    if first in PLACEMENTS:
        return recipe_spec(parse_recipe(plain), format_name)
    recipes = [placement + plus + options[:40] for placement in PLACEMENTS]
    raise BadInputError(
        f"Unknown strategy {quoted(name)}. {hint(plain, [*recipes, *NAMED])} "
        "The first four take +fsync, +dirsync and +async; your own is module:Class."
    )
