"""Names each record of a pickle after the keys and attributes that lead to it."""

import re
from collections.abc import Iterable, Iterator
from typing import Any

from durabench.banks.real.inert import Inert, origin_of

#: Leaving out these attributes of ``nn.Module`` gives its tensors the names of its ``state_dict``.
_MODULE_ATTRIBUTES = ("_modules", "_parameters", "_buffers")
_TENSOR_OR_ARRAY = re.compile(r"torch\..*_rebuild_|numpy\..*(_reconstruct|_frombuffer|dtype)$")

_Children = list[tuple[str, Any]]


def _keyed(entries: Iterable[tuple[Any, Any]]) -> _Children:
    # Every process must come to the same names, and the text of other keys can hold an address.
    return [
        (str(key if isinstance(key, str | int | float) else position), value)
        for position, (key, value) in enumerate(entries)
    ]


def _children(value: object) -> _Children:
    """Return what a value holds, each with its part of the name, which may be empty."""
    if isinstance(value, dict):
        return _keyed(value.items())
    if isinstance(value, list | tuple):
        return _keyed(enumerate(value))
    if not isinstance(value, Inert):
        return []
    if value.origin == "collections.OrderedDict" and value.arguments:
        # This is how Python 2 pickled it.
        return _keyed(value.arguments[0])
    attributes = [("", value.state)]
    if isinstance(value.state, dict):
        named = _keyed(value.state.items())
        attributes = [("" if key in _MODULE_ATTRIBUTES else key, held) for key, held in named]
    arguments = [("", argument) for argument in value.arguments]
    return arguments + _keyed(value.keywords.items()) + _keyed(value.entries) + attributes


def named_records(root: object, made: list[Inert]) -> Iterator[tuple[str, Inert]]:
    """Yield every record once. Those that no name leads to, such as a set's members, come last."""
    seen: set[int] = set()
    pending: _Children = [("", record) for record in reversed(made)] + [("", root)]
    while pending:
        name, value = pending.pop()
        if not isinstance(value, dict | list | tuple | Inert) or id(value) in seen:
            continue
        seen.add(id(value))
        if isinstance(value, Inert):
            yield name or "tensor", value
        for key, child in reversed(_children(value)):
            pending.append((_joined(name, key), child))


def named_plain_values(root: object, prefix: str = "") -> Iterator[tuple[str, object]]:
    """Yield each number and string that is not part of a tensor or an array.

    A list or tuple of numbers is one value, as the state of Python's random generator is.
    """
    seen: set[int] = set()
    pending: _Children = [(prefix, root)]
    while pending:
        name, value = pending.pop()
        if isinstance(value, int | float | str | bytes):
            yield name, value
        elif isinstance(value, list | tuple) and all(isinstance(v, int | float) for v in value):
            yield name, tuple(value)
        elif id(value) not in seen and not _TENSOR_OR_ARRAY.match(origin_of(value)):
            seen.add(id(value))
            for key, child in reversed(_children(value)):
                pending.append((_joined(name, key), child))


def _joined(name: str, key: str) -> str:
    return f"{name}.{key}" if name and key else name or key
