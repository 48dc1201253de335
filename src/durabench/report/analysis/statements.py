"""Reads a line of the user's code, to learn what it calls the files that it works on.

A suggested change can then use the user's own names. The line is parsed and never run. Whatever is
not plainly one of the well-known calls gives no answer.
"""

import ast
from collections.abc import Iterator

#: These take the old path and then the new one.
_RENAMES = ("os.rename", "os.replace", "os.link", "os.symlink")
#: For each function that makes a file or a folder, the place of the path among its arguments.
_PATH_ARGUMENTS = {"open": 0, "os.open": 0, "os.mkdir": 0, "torch.save": 1, "save_file": 1}
_PATH_METHODS = ("write_bytes", "write_text", "touch", "mkdir", "symlink_to", "hardlink_to")
#: An expression with no calls but these gives the same path when it is evaluated again.
_REPEATABLE = ("str", "Path", "join", "joinpath", "with_name", "with_suffix", "format", "fspath")


def renamed_paths(text: str) -> tuple[str, str] | None:
    """Return the expressions for the old and the new path of the line's one rename or link."""
    found = []
    for call in _calls(text):
        if ast.unparse(call.func) in _RENAMES and len(call.args) == len(("old", "new")):
            found.append((call.args[0], call.args[1]))
        elif (path := _receiver(call, "rename", "replace")) and len(call.args) == 1:
            found.append((path, call.args[0]))
    if len(found) != 1 or not all(map(_is_repeatable, found[0])):
        return None
    return ast.unparse(found[0][0]), ast.unparse(found[0][1])


def made_path(text: str) -> str | None:
    """Return the expression for the one file or folder that the line makes, opens or renames to."""
    if paths := renamed_paths(text):
        return paths[1]
    found = [path for call in _calls(text) if (path := _path_made_by(call))]
    return ast.unparse(found[0]) if len(found) == 1 and _is_repeatable(found[0]) else None


def opened_as(text: str) -> str | None:
    """Return ``file`` for a line such as ``with open(path, "wb") as file:``."""
    match _parsed(text):
        case ast.With(items=[ast.withitem(ast.Call() as call, ast.Name(id=name))]):
            return name if ast.unparse(call.func) == "open" or _opens_a_path(call) else None
    return None


def fsynced_file(text: str) -> str | None:
    """Return ``file`` for a line such as ``os.fsync(file.fileno())``."""
    files = [file for call in _calls(text) if (file := _receiver(call, "fileno"))]
    return ast.unparse(files[0]) if len(files) == 1 and _is_repeatable(files[0]) else None


def is_whole_statement(text: str) -> bool:
    """Whether code that is put after the line runs once the line is done."""
    return isinstance(_parsed(text), ast.Expr | ast.Assign | ast.AnnAssign)


def _parsed(text: str) -> ast.stmt | None:
    try:
        statements = ast.parse(f"{text} pass" if text.endswith(":") else text).body
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return None
    return statements[0] if len(statements) == 1 else None


def _calls(text: str) -> Iterator[ast.Call]:
    """Yield the line's calls, less those whose paths start from a descriptor or make several folders."""
    statement = _parsed(text)
    for node in ast.walk(statement) if statement else ():
        if isinstance(node, ast.Call):
            keywords = [keyword.arg or "" for keyword in node.keywords]
            if not any(name.endswith("dir_fd") or name == "parents" for name in keywords):
                yield node


def _receiver(call: ast.Call, *methods: str) -> ast.expr | None:
    function = call.func
    return (
        function.value if isinstance(function, ast.Attribute) and function.attr in methods else None
    )


def _opens_a_path(call: ast.Call) -> bool:
    """``path.open("wb")`` begins with the mode, where ``gzip.open`` begins with the path."""
    return bool(_receiver(call, "open") and call.args and isinstance(call.args[0], ast.Constant))


def _path_made_by(call: ast.Call) -> ast.expr | None:
    if (place := _PATH_ARGUMENTS.get(ast.unparse(call.func))) is not None:
        return call.args[place] if place < len(call.args) else None
    return _receiver(call, "open") if _opens_a_path(call) else _receiver(call, *_PATH_METHODS)


def _is_repeatable(expression: ast.expr) -> bool:
    calls = (node for node in ast.walk(expression) if isinstance(node, ast.Call))
    return all(ast.unparse(call.func).rpartition(".")[2] in _REPEATABLE for call in calls)
