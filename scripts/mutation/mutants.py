"""Makes mutants: copies of a correct saver, in each of which one statement of ``save`` is changed.

Each flush, rename and delete is dropped, moved and misdirected. Each statement that changes the disk
also has its error swallowed. No mutant is chosen or left out by what it does.
"""

import ast
import copy
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

SAVERS_FOLDER = Path(__file__).parent / "savers"
SAVERS = ("one_file", "pointer", "folder", "cautious")
_MUTATED_CALLS = ("flush", "rename", "delete")
_CHANGING_CALLS = ("write", "mkdir", *_MUTATED_CALLS)
#: A call is misdirected at this many of the paths that the saver named last.
_WRONG_PATHS = 2


@dataclass(frozen=True)
class Mutant:
    """The source of one saver, and how it differs from the correct one."""

    saver: str
    #: ``unchanged``, ``drop``, ``move``, ``misdirect`` or ``swallow``.
    kind: str
    change: str
    source: str

    def __str__(self) -> str:
        return f"{self.saver}: {self.kind} {self.change}".rstrip()


def mutants_of(saver: str) -> list[Mutant]:
    """Return the unchanged saver, and then its mutants. Changes that give the same code count once."""
    module = ast.parse((SAVERS_FOLDER / f"{saver}.py").read_text())
    save = next(n for n in ast.walk(module) if isinstance(n, ast.FunctionDef) and n.name == "save")
    steps = [statement for statement in save.body if _call_in(statement)]
    opening = [statement for statement in save.body if statement not in steps]
    by_source: dict[str, Mutant] = {}
    for kind, change, changed in [("unchanged", "", steps), *_changes(steps)]:
        save.body = [*opening, *changed]
        source = ast.unparse(module)
        by_source.setdefault(source, Mutant(saver, kind, change, source))
    return list(by_source.values())


def _call_in(statement: ast.stmt) -> ast.Call | None:
    """Return the call by which a statement changes the disk, if it does."""
    calls = (node for node in ast.walk(statement) if isinstance(node, ast.Call))
    return next((call for call in calls if _name_of(call) in _CHANGING_CALLS), None)


def _name_of(call: ast.Call) -> str:
    return ast.unparse(call.func).removeprefix("disk.")


def _changes(steps: list[ast.stmt]) -> Iterator[tuple[str, str, list[ast.stmt]]]:
    for index, step in enumerate(steps):
        call, before, after = _call_in(step), steps[:index], steps[index + 1 :]
        named = f"{index + 1}. {_name_of(call)}"
        swallowing = ast.parse("try: pass\nexcept OSError: pass").body[0]
        swallowing.body = [step]
        yield "swallow", named, [*before, swallowing, *after]
        if _name_of(call) not in _MUTATED_CALLS:
            continue
        rest = [*before, *after]
        yield "drop", named, rest
        for place in (index - 1, index + 1, 0, len(rest)):
            if 0 <= place <= len(rest):
                yield "move", f"{named} to place {place + 1}", [*rest[:place], step, *rest[place:]]
        for path in _other_paths(call, [*reversed(before), *after])[:_WRONG_PATHS]:
            misdirected = copy.deepcopy(step)
            _call_in(misdirected).args[-1] = ast.Name(path)
            yield "misdirect", f"{named} at {path}", [*before, misdirected, *after]


def _other_paths(call: ast.Call, nearest_first: list[ast.stmt]) -> list[str]:
    """Return the paths that other statements name and this call does not."""
    paths: list[str] = []
    for other in map(_call_in, nearest_first):
        arguments = other.args[:1] if _name_of(other) == "write" else reversed(other.args)
        paths += [argument.id for argument in arguments if isinstance(argument, ast.Name)]
    own = {ast.unparse(argument) for argument in call.args}
    # Deleting the whole directory, or renaming over it, is no slip that a saver makes.
    if _name_of(call) != "flush":
        own.add("directory")
    return [path for path in dict.fromkeys(paths) if path not in own]
