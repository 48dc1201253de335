"""Puts a strategy's code together from the templates in ``templates/``.

The code is one Python module that defines ``save(state, directory, step)`` and ``load(directory)``.
It has up to three layers, outermost first:

    background    copies the tensors, and runs the next layer on a thread
    sharded       runs the next layer on every rank, and commits once all have finished
    the saver     a recipe with its file format, or calls into durabench's library

Each layer defines a ``save`` and a ``load``. Those of an inner layer get a suffix, as in ``save_shard``.

A template imports what it uses, and the imports are then gathered at the top. A comment that starts
in a template's first column is for maintainers, and is left out of the code.
"""

import re
import sys
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import jinja2

from durabench.snippets.formats import FORMATS
from durabench.snippets.recipes import RECIPES, Placement, Recipe

#: How many checkpoints a strategy with numbered files keeps. Two is the fewest that leaves an older
#: one to fall back on.
KEPT = 2

_IMPORT = re.compile(r"^(?:import|from) .*\n", re.MULTILINE)
_MAINTAINERS_COMMENT = re.compile(r"^#.*\n", re.MULTILINE)
_TEMPLATES = jinja2.Environment(
    loader=jinja2.FileSystemLoader([Path(__file__).with_name("templates"), Path(__file__).parent]),
    trim_blocks=True,
    lstrip_blocks=True,
    keep_trailing_newline=True,
    undefined=jinja2.StrictUndefined,
)


@dataclass(frozen=True)
class Snippet:
    """The choices that make up one strategy's code."""

    #: The template of the innermost layer.
    saver: str
    #: A recipe and its format, if that template is ``recipe``.
    recipe: Recipe | None = None
    format: str = "torch"
    background: bool = False
    sharded: bool = False
    #: macOS needs another call than fsync to flush the drive's cache.
    macos: bool = sys.platform == "darwin"

    @classmethod
    def of_recipe(cls, recipe: Recipe, format_name: str) -> "Snippet":
        return cls("recipe", recipe, format_name, recipe.background)

    @property
    def slots(self) -> int:
        """How many folders each rank's saves alternate between, when sharded.

        With two, a save never touches the committed shard. ``overwrite`` gets one, because reusing
        its file is what that recipe is there to show.
        """
        return 1 if self.recipe and self.recipe.placement is Placement.OVERWRITE else 2

    @property
    def source(self) -> str:
        """The code if a user can paste it, and otherwise the empty string."""
        return self.code if FORMATS[self.format].fit_to_paste else ""

    @cached_property
    def code(self) -> str:
        """The module's text."""
        parts, suffix = [], ""
        # In one process, the durable writer has a background saver of its own.
        if self.background and (self.recipe or self.sharded):
            parts.append(self._render("background", suffix))
            suffix = "_blocking"
        if self.sharded:
            parts.append(self._render("sharded", suffix))
            suffix = "_shard"
        parts += [self._render(self.saver, suffix), self._render("flushes")]
        if self.recipe:
            parts.append(self._render(self.format))
        return _with_imports_first(_MAINTAINERS_COMMENT.sub("", "\n".join(parts)))

    def _render(self, template: str, suffix: str = "") -> str:
        return _TEMPLATES.get_template(f"{template}.py.jinja").render(
            snippet=self,
            recipe=self.recipe,
            save=f"save{suffix}",
            load=f"load{suffix}",
            extension=FORMATS[self.format].suffix,
            kept=KEPT,
            fsync=self.recipe and self.recipe.fsync,
            dirsync=self.recipe.dirsync if self.recipe else self.sharded,
        )


def _with_imports_first(text: str) -> str:
    """Move every template's imports to the top, and leave one blank line between definitions."""

    def order(line: str) -> tuple[bool, bool, str]:
        keyword, module = line.split()[:2]
        return module.partition(".")[0] not in sys.stdlib_module_names, keyword == "from", line

    imports = "".join(sorted(set(_IMPORT.findall(text)), key=order))
    return re.sub(r"\n{3,}", "\n\n", f"{imports}\n{_IMPORT.sub('', text)}").strip()


#: The strategies that call durabench's own library, by name.
LIBRARY_SNIPPETS = {
    "durable": Snippet("durable"),
    "durable+async": Snippet("durable", background=True),
    "saver": Snippet("saver"),
    "model-loader": Snippet("model_loader"),
    "snapshot": Snippet("snapshot"),
}


def snippet_named(strategy: str, format_name: str) -> Snippet | None:
    """Return the snippet of the strategy that a result file calls by this name, if it has one."""
    if strategy in RECIPES and format_name in FORMATS:
        return Snippet.of_recipe(RECIPES[strategy], format_name)
    return LIBRARY_SNIPPETS.get(strategy)
