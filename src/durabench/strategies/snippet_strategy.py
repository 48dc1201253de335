"""Runs a snippet as a strategy, so that the code in a report is the code that was tested.

The text runs unchanged. To split a save into phases, a timer is put around each of the snippet's
helper functions, and the durable writer's own receipt is read afterwards.
"""

import linecache
from collections import Counter
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import replace
from functools import cache
from pathlib import Path
from types import CodeType
from typing import Any

from durabench.checkpoint.writer import Receipt, last_receipt
from durabench.phases import Phase, timed
from durabench.snippets.snippet import Snippet
from durabench.strategies.contract import Layout, State, Strategy

#: The phase that each helper function in the templates belongs to.
_PHASES = {
    "take_snapshot": Phase.SNAPSHOT,
    "write_file": Phase.WRITE,
    "write_marker": Phase.WRITE,
    "flush_file": Phase.FILE_FLUSH,
    "rename_into_place": Phase.RENAME,
    "flush_directory": Phase.DIRECTORY_FLUSH,
    "delete_marker": Phase.DELETE,
    "delete_old": Phase.DELETE,
}


class SnippetStrategy:
    """A strategy that calls a snippet's ``save`` and ``load`` on one directory."""

    def __init__(self, snippet: Snippet, directory: Path) -> None:
        self._directory = directory
        self._phases_s: dict[str, float] = {}
        self._earlier_receipt = last_receipt()
        self.globals = execute(snippet)
        for name in _PHASES.keys() & self.globals.keys():
            self.globals[name] = timed(self._phases_s, _PHASES[name])(self.globals[name])

    def save(self, state: State, step: int) -> Future[Any] | None:
        self._phases_s.clear()
        self._earlier_receipt = last_receipt()
        returned: Future[Any] | None = self.globals["save"](state, self._directory, step)
        return returned

    def load(self) -> State | None:
        state: State | None = self.globals["load"](self._directory)
        return state

    @property
    def phases_s(self) -> dict[str, float]:
        phases_s = Counter[str](self._receipt().phases_s)
        phases_s.update(self._phases_s)
        return dict(phases_s)

    @property
    def io_mode(self) -> str:
        return self._receipt().io_mode

    def _receipt(self) -> Receipt:
        """Return the durable writer's receipt if the last save used that writer."""
        receipt = last_receipt()
        if receipt is None or receipt is self._earlier_receipt:
            return Receipt("buffered", {})
        return receipt


def builder(snippet: Snippet) -> Callable[[Path, Layout], Strategy]:
    """Return the ``build`` of a ``StrategySpec`` that runs the snippet."""
    # Compile and import here, or every forked child would do so again. The sharded layer itself
    # can run only in a child, which has a process group.
    _compiled(snippet.code)
    execute(replace(snippet, sharded=False))
    return lambda directory, layout: SnippetStrategy(snippet, directory)


def execute(snippet: Snippet) -> dict[str, Any]:
    """Run the snippet as a new module, and return that module's globals."""
    names: dict[str, Any] = {"__name__": "snippet"}
    exec(_compiled(snippet.code), names)
    return names


@cache
def _compiled(code: str) -> CodeType:
    file_name = f"<snippet {hash(code):x}>"
    # This lets a traceback show the snippet's lines.
    linecache.cache[file_name] = (len(code), None, code.splitlines(keepends=True), file_name)
    return compile(code, file_name, "exec")
