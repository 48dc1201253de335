"""What a pickle meets in the place of torch's names while it is rehearsed.

Each stand-in allows only the use that ``torch.save`` makes of the real thing, and raises for any other.
None has attributes that a pickle could set, and none can be a key. See ``plain_pickles``.
"""

import marshal
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import torch

from durabench.checkpoint.format.tensor_pickles import check_loadable, storage_classes

#: A pickle's module and name for a class, a function or a constant.
Name = tuple[str, str]

#: No real pickle has this name. It is put in the place of the instruction that makes a list.
LIST: Name = ("durabench", "list")
ORDERED_DICT: Name = ("collections", "OrderedDict")
PARAMETER: Name = ("torch._utils", "_rebuild_parameter")
TENSOR: Name = ("torch._utils", "_rebuild_tensor_v2")
#: This one is given the dtype, for those that have no storage class.
TENSOR_WITH_DTYPE: Name = ("torch._utils", "_rebuild_tensor_v3")

_TENSORS_BETWEEN_PAUSES = 256
#: Later versions spell a value differently if it is shared.
_MARSHAL_VERSION = 2


class NotPlainError(Exception):
    """The pickle does something that a plain one does not."""


class TensorFacts(NamedTuple):
    """What a pickle says about a dense tensor, apart from the key of its storage."""

    dtype: torch.dtype
    #: The dtype, the device and the size with which its storage was saved.
    stored_as: torch.dtype
    origin: str
    size_bytes: int
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    requires_grad: bool


@cache
def dtypes() -> dict[Name, torch.dtype]:
    known = {*storage_classes(), *torch.storage._new_dtypes()}
    names = {str(dtype).removeprefix("torch."): dtype for dtype in known}
    # Quantized tensors are not plain.
    return {("torch", name): dtype for name, dtype in names.items() if not name.startswith("q")}


@cache
def storage_dtypes() -> dict[Name, torch.dtype]:
    plain = dtypes().values()
    typed = {("torch", name): dtype for dtype, name in storage_classes().items() if dtype in plain}
    return {**typed, ("torch.storage", "UntypedStorage"): torch.uint8}


class _StandIn:
    __slots__ = ()
    __hash__ = None  # type: ignore[assignment]


class _StorageClass(_StandIn):
    __slots__ = ("dtype",)

    def __init__(self, dtype: torch.dtype) -> None:
        self.dtype = dtype


class Storage(_StandIn):
    """Stands for the storage that a persistent ID names."""

    __slots__ = ("count", "dtype", "key", "origin")

    def __init__(self, reference: Any) -> None:
        word, kind, self.key, self.origin, self.count = reference
        kinds = (type(reference), type(kind), type(self.key))
        if word != "storage" or kinds != (tuple, _StorageClass, str):
            raise NotPlainError
        self.dtype = kind.dtype


class _Tensor(_StandIn):
    __slots__ = ()


class _List(list[Any]):
    """A list that can only be appended to."""

    __slots__ = ()
    __setitem__ = None  # type: ignore[assignment]


class _OrderedDict(dict[Any, Any]):
    """An ordered dict whose only attribute is the one that ``Module.state_dict`` gives it."""

    __slots__ = ("metadata",)

    def __setstate__(self, state: dict[str, Any]) -> None:
        if list(state) != ["_metadata"]:
            raise NotPlainError
        self.metadata = state["_metadata"]


class _Function(_StandIn):
    """Calls a function, and hides its attributes from the pickle."""

    __slots__ = ("__call__",)

    def __init__(self, function: Callable[..., object]) -> None:
        self.__call__ = function


_A_TENSOR = _Tensor()
_LEAVES = frozenset({str, int, float, bool, type(None), torch.dtype, _Tensor})


class Rehearsal:
    """The stand-ins for one pickle, and the tensors that it has asked them for."""

    def __init__(self, pause: Callable[[], object]) -> None:
        #: The storage's key and the facts of each tensor, in the order in which they were made.
        self.keys: list[str] = []
        self.tensors: list[TensorFacts] = []
        self._known: dict[tuple[torch.dtype, bytes], TensorFacts] = {}
        self._pause = pause

    def names(self) -> dict[Name, object]:
        return {
            **dtypes(),
            **{name: _StorageClass(dtype) for name, dtype in storage_dtypes().items()},
            LIST: _Function(lambda: _List()),
            ORDERED_DICT: _Function(lambda: _OrderedDict()),
            PARAMETER: _Function(_parameter),
            TENSOR: _Function(self._tensor),
            TENSOR_WITH_DTYPE: _Function(self._tensor_with_dtype),
        }

    def _tensor(
        self, storage: Storage, offset: Any, shape: Any, strides: Any, grad: Any, hooks: Any
    ) -> _Tensor:
        if hooks or type(hooks) is not _OrderedDict:
            raise NotPlainError
        said = (storage.origin, storage.count, offset, shape, strides, grad)
        # Most tensors repeat another's facts. As a key, the tuple itself would take True for 1.
        key = (storage.dtype, marshal.dumps(said, _MARSHAL_VERSION))
        if not (facts := self._known.get(key)):
            facts = self._known[key] = _facts(storage.dtype, storage.dtype, *said)
        self.keys.append(storage.key)
        self.tensors.append(facts)
        if not len(self.keys) % _TENSORS_BETWEEN_PAUSES:
            self._pause()
        return _A_TENSOR

    def _tensor_with_dtype(self, storage: Storage, *arguments: Any) -> _Tensor:
        offset, shape, strides, grad, hooks, dtype = arguments
        view = (offset, shape, strides, grad)
        self._tensor(storage, *view, hooks)
        self.tensors[-1] = _facts(dtype, storage.dtype, storage.origin, storage.count, *view)
        return _A_TENSOR


def _facts(dtype: Any, stored_as: torch.dtype, origin: Any, count: Any, *view: Any) -> TensorFacts:
    """Return the facts of a tensor that lies wholly within its storage, or raise."""
    offset, shape, strides, grad = view
    kinds = tuple(map(type, (dtype, origin, shape, strides, grad)))
    if kinds != (torch.dtype, str, tuple, tuple, bool):
        raise NotPlainError
    if not all(type(each) is int and each >= 0 for each in (count, offset, *shape, *strides)):
        raise NotPlainError
    size_bytes = count * stored_as.itemsize
    check_loadable(dtype, size_bytes, offset, shape, strides)
    return TensorFacts(dtype, stored_as, origin, size_bytes, *view)


def _parameter(tensor: object, grad: Any, hooks: Any) -> _Tensor:
    if (
        tensor is not _A_TENSOR
        or type(grad) is not bool
        or type(hooks) is not _OrderedDict
        or hooks
    ):
        raise NotPlainError
    return _A_TENSOR


def holds_only_values(outline: object) -> bool:
    """Return whether a rehearsal's result is free of classes, functions and bare storages."""
    waiting, seen = [outline], set()
    while waiting:
        each = waiting.pop()
        if type(each) in _LEAVES or id(each) in seen:
            continue
        seen.add(id(each))
        if isinstance(each, dict):
            waiting += each.values()
            waiting.append(getattr(each, "metadata", None))
        elif isinstance(each, list | tuple):
            waiting += each
        else:
            return False
    return True
