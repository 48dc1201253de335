"""Reads any pickle without importing or calling anything that it names.

A pickle is a small program that names classes and functions, and calls them. Here every name, with
no exception, resolves to a subclass of ``Inert``, which only records what was done to it. The other
readers then look through those records for tensors.
"""

import pickle
from collections.abc import Iterable
from typing import Any, BinaryIO, ClassVar, Self

#: The ``origin`` of a persistent id, which is how torch's pickles refer to data outside themselves.
PERSISTENT_ID = "persistent id"


class Inert:
    """The record of one call in a pickle, and of what the pickle then put into the result."""

    #: The module and name of the class or function that was called.
    origin: ClassVar[str] = ""
    #: Every record of the same pickle, in the order in which they were made.
    made: ClassVar[list["Inert"]]

    arguments: tuple[Any, ...]
    keywords: dict[str, Any]
    state: Any
    #: Keys and values. An element of a list or a set has its position as its key.
    entries: list[tuple[Any, Any]]

    # A pickle can make an object without calling __init__, so the recording is done here.
    def __new__(cls, /, *arguments: Any, **keywords: Any) -> Self:
        record = super().__new__(cls)
        record.arguments, record.keywords = arguments, keywords
        record.state, record.entries = None, []
        cls.made.append(record)
        return record

    def __call__(self, /, *arguments: Any) -> "Inert":
        return _stand_in("", self.made)(self, *arguments)

    def __setstate__(self, state: object) -> None:
        self.state = state

    def __setitem__(self, key: object, value: object) -> None:
        self.entries.append((key, value))

    def add(self, value: object) -> None:
        self.entries.append((len(self.entries), value))

    def extend(self, values: Iterable[object]) -> None:
        for value in values:
            self.add(value)


def _stand_in(origin: str, made: list[Inert]) -> type[Inert]:
    return type("Inert", (Inert,), {"origin": origin, "made": made})


def origin_of(value: object) -> str:
    """Return the name that a record, or an uncalled class or function, had in the pickle."""
    return getattr(value, "origin", "")


class InertUnpickler(pickle.Unpickler):
    """Loads one pickle as plain containers and ``Inert`` records."""

    def __init__(self, file: BinaryIO) -> None:
        # Python 2 pickled bytes as text. Latin-1 is the encoding that keeps each of them as it is.
        super().__init__(file, encoding="latin1")
        self.made: list[Inert] = []
        self._persistent = _stand_in(PERSISTENT_ID, self.made)

    def find_class(self, module: str, name: str) -> type[Inert]:
        return _stand_in(f"{module}.{name}", self.made)

    def persistent_load(self, pid: Any) -> object:
        # The legacy format refers in this way to the class of each nn.Module, beside its source code.
        if pid[0] == "module":
            return pid[1]
        return self._persistent(*pid)
