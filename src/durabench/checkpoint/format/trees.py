"""Finding and replacing the tensors in nested dicts, lists and tuples."""

from collections.abc import Hashable, Iterator, Mapping, MutableMapping
from typing import Any

import torch
from torch import Tensor

#: The keys and indices that lead to a tensor.
TreePath = tuple[Hashable, ...]


def leaves(
    tree: object, place: TreePath = (), above: tuple[int, ...] = ()
) -> Iterator[tuple[TreePath, object]]:
    if not isinstance(tree, Mapping | list | tuple):
        yield place, tree
    elif id(tree) not in above:
        for key, child in tree.items() if isinstance(tree, Mapping) else enumerate(tree):
            yield from leaves(child, (*place, key), (*above, id(tree)))


def tensors(tree: object) -> Iterator[tuple[TreePath, Tensor]]:
    return ((place, leaf) for place, leaf in leaves(tree) if isinstance(leaf, Tensor))


def replace(tree: Any, place: TreePath, tensor: Tensor) -> Any:
    """The tree with that tensor in that place. Dicts and lists are changed, and tuples rebuilt."""
    if not place:
        return tensor
    key: Any = place[0]
    child = replace(tree[key], place[1:], tensor)
    if child is tree[key]:
        return tree
    if isinstance(tree, MutableMapping | list):
        tree[key] = child
        return tree
    return getattr(tree, "_make", type(tree))((*tree[:key], child, *tree[key + 1 :]))


def name(place: TreePath) -> str:
    return "/".join(map(str, place)) or "the whole object"


def storage_identities(tensor: Tensor) -> list[int]:
    """Of the storages that hold its contents."""
    if tensor.layout is torch.strided:
        parts = [tensor]
    elif tensor.layout is torch.sparse_coo:
        parts = [tensor._indices(), tensor._values()]
    elif tensor.layout in (torch.sparse_csr, torch.sparse_bsr):
        parts = [tensor.crow_indices(), tensor.col_indices(), tensor.values()]
    elif tensor.layout in (torch.sparse_csc, torch.sparse_bsc):
        parts = [tensor.ccol_indices(), tensor.row_indices(), tensor.values()]
    else:
        parts = []
    return [part.untyped_storage()._cdata for part in parts]
