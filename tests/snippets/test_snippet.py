"""Every way in which the templates can be put together gives code fit to paste."""

import ast
import builtins
import fcntl
import itertools
import os
import symtable
from dataclasses import replace

import pytest

from durabench.snippets.formats import FORMATS
from durabench.snippets.recipes import RECIPES
from durabench.snippets.snippet import LIBRARY_SNIPPETS, Snippet, snippet_named
from durabench.strategies.snippet_strategy import execute


def every_snippet():
    recipes = itertools.starmap(Snippet.of_recipe, itertools.product(RECIPES.values(), FORMATS))
    for snippet in (*recipes, *LIBRARY_SNIPPETS.values()):
        yield snippet
        yield replace(snippet, sharded=True, macos=True)


def globals_used(table):
    used = {s.get_name() for s in table.get_symbols() if s.is_global() and s.is_referenced()}
    return used.union(*map(globals_used, table.get_children()))


def test_every_name_that_is_used_is_defined_and_every_other_is_an_entry_point():
    for snippet in every_snippet():
        table = symtable.symtable(snippet.code, "snippet", "exec")
        defined = {s.get_name() for s in table.get_symbols() if s.is_assigned() or s.is_imported()}
        used = globals_used(table)
        assert used - defined <= vars(builtins).keys(), snippet
        assert defined - used - {"check_layout"} == {"save", "load"}, snippet


def test_code_to_paste_imports_only_public_names_and_fits_a_page():
    for snippet in every_snippet():
        imports = (n for n in ast.walk(ast.parse(snippet.source)) if isinstance(n, ast.ImportFrom))
        ours = {node.module for node in imports if node.module.startswith("durabench")}
        assert ours <= {"durabench", "durabench.snapshot"}, snippet
        assert max(map(len, snippet.code.splitlines())) <= 100, snippet


@pytest.mark.parametrize("offered", [True, False])
def test_on_macos_a_flush_asks_for_the_drives_cache_too(tmp_path, monkeypatch, offered):
    """A harmless command stands in for the one that Linux lacks, and an invalid one for a refusal."""
    flushed = []
    monkeypatch.setattr(fcntl, "F_FULLFSYNC", fcntl.F_GETFD if offered else 9999, raising=False)
    monkeypatch.setattr(os, "fsync", flushed.append)
    snippet = replace(snippet_named("rename+fsync+dirsync", "torch"), macos=True)
    execute(snippet)["save"]({}, tmp_path, 0)
    assert len(flushed) == (0 if offered else 2)
