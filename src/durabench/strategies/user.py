"""The user's own class as a strategy, named as ``module:Class``.

The module is imported only in child processes, where a time limit applies to it.
"""

import functools
import importlib
import inspect
import os
import sys
from collections.abc import Callable
from pathlib import Path

from durabench.records.errors import BadInputError
from durabench.records.names import hint, quoted
from durabench.strategies.contract import Layout, RankSupport, Strategy, StrategySpec
from durabench.system.processes.source_lines import follow_users_code

_CONTRACT = "It needs __init__(directory), save(state, step) and load()."


def _import_class(name: str, working_directory: str) -> Callable[[Path], Strategy]:
    module_name, _, class_name = name.partition(":")
    if working_directory not in sys.path:
        sys.path.insert(0, working_directory)
    try:
        module = importlib.import_module(module_name)
    except (Exception, SystemExit) as error:
        raise BadInputError(
            f"Cannot import {quoted(module_name)} for the strategy {quoted(name)}: "
            f"{type(error).__name__}: {error}. Name a module, without .py, that imports from the "
            "working directory or PYTHONPATH."
        ) from None
    try:
        found: Callable[[Path], Strategy] = functools.reduce(getattr, class_name.split("."), module)  # type: ignore[assignment]
    except AttributeError:
        classes = [key for key, value in vars(module).items() if hasattr(value, "save")]
        advice = hint(class_name, classes) if classes else _CONTRACT
        raise BadInputError(f"{module_name} has no class {quoted(class_name)}. {advice}") from None
    return found


def check_class(name: str) -> None:
    """Raise ``BadInputError`` unless the class has the right methods. Call this in a child process."""
    found = _import_class(name, os.getcwd())
    if missing := [m for m in ("save", "load") if not callable(getattr(found, m, None))]:
        raise BadInputError(f"{name} has no {' or '.join(missing)} method. {_CONTRACT}")
    try:
        inspect.signature(found).bind(Path())
    except TypeError as error:
        raise BadInputError(
            f"{name} cannot be made from a directory: {error}. {_CONTRACT}"
        ) from None


def class_spec(name: str, make: Callable[[Path], Strategy]) -> StrategySpec:
    def build(directory: Path, _: Layout) -> Strategy:
        follow_users_code(name.partition(":")[0])
        return make(directory)

    # These are guesses: that it takes one snapshot, and keeps two checkpoints. Planning then
    # measures how many it really keeps.
    return StrategySpec(
        name,
        "own",
        build,
        keeps=2,
        copies=1,
        users_own=True,
        rank_support=RankSupport.COLLECTIVE,
    )


def user_spec(name: str) -> StrategySpec:
    working_directory = os.getcwd()
    return class_spec(name, lambda directory: _import_class(name, working_directory)(directory))
