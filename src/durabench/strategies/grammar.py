"""Reads the name of a recipe as a user typed it."""

from durabench.records.errors import BadInputError
from durabench.records.names import choose, quoted
from durabench.snippets.recipes import OPTIONS, PLACEMENTS, Placement, Recipe


def parse_recipe(text: str) -> Recipe:
    """Return the recipe that ``text`` names. Its options may come in any order."""
    first, *rest = text.split("+")
    placement = Placement(choose("recipe", first, PLACEMENTS))
    options = [choose(f"option of {placement},", word, OPTIONS) for word in rest]
    if len(set(options)) < len(options):
        raise BadInputError(f"The strategy {quoted(text)} repeats an option. Give each once.")
    return Recipe(placement, *(option in options for option in OPTIONS))
