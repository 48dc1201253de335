"""The recipes as strategies. Their code is in ``snippets/templates/recipe.py.jinja``."""

from collections.abc import Callable

from durabench.records.errors import BadInputError
from durabench.snippets.formats import FORMATS
from durabench.snippets.recipes import Placement, Recipe
from durabench.snippets.snippet import KEPT, Snippet
from durabench.strategies.contract import Layout, RankSupport, StrategySpec
from durabench.strategies.snippet_strategy import builder, execute


def recipe_spec(recipe: Recipe, format_name: str) -> StrategySpec:
    snippet = Snippet.of_recipe(recipe, format_name)
    calls = {
        "rename": recipe.placement is Placement.RENAME,
        "fsync": recipe.fsync,
        "dirsync": recipe.dirsync,
    }
    hides_unfinished_files = recipe.placement in (Placement.RENAME, Placement.MARKER)
    return StrategySpec(
        str(recipe),
        format_name,
        builder(snippet),
        keeps=KEPT if recipe.numbered else 1,
        in_place=recipe.placement is Placement.OVERWRITE,
        copies=1 if recipe.background else 0,
        needs=frozenset(call for call, needed in calls.items() if needed),
        check=_layout_check(snippet),
        stateless=True,
        torch_files=format_name == "torch",
        rank_support=RankSupport.SHARDED,
        snippet=snippet,
        proven=hides_unfinished_files and recipe.fsync and recipe.dirsync,
        exposes_unfinished_files=recipe.placement is Placement.NEW_FILE,
        loader_verifies=FORMATS[format_name].loader_verifies,
        source=snippet.source,
    )


def _layout_check(snippet: Snippet) -> Callable[[Layout], None]:
    """Return a function that refuses tensors which the snippet's format cannot hold.

    A format with such limits lists its ``DTYPES``, or defines ``check_layout``, in its template.
    """
    names = execute(snippet)

    def check(layout: Layout) -> None:
        if "check_layout" in names:
            names["check_layout"](layout)
        for name, (dtype, _) in layout.items():
            if "DTYPES" in names and dtype not in names["DTYPES"]:
                raise BadInputError(
                    f"The {snippet.format} format cannot hold {name}, which is {dtype}. "
                    "Try --format torch."
                )

    return check
