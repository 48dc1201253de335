"""Finds and replaces the tensors in a tree, which is a nest of dicts, lists and tuples."""

from collections.abc import Hashable, Iterator, Mapping, MutableMapping
from typing import Any

import torch
from torch import Tensor

#: The keys and indices that lead from the root of a tree to one leaf.
TreePath = tuple[Hashable, ...]


def leaves(
    tree: object, place: TreePath = (), above: tuple[int, ...] = ()
) -> Iterator[tuple[TreePath, object]]:
    """Yield each leaf with its path. A container that holds itself is not entered again."""
    if not isinstance(tree, Mapping | list | tuple):
        yield place, tree
    elif id(tree) not in above:
        for key, child in tree.items() if isinstance(tree, Mapping) else enumerate(tree):
            yield from leaves(child, (*place, key), (*above, id(tree)))


def tensors(tree: object) -> Iterator[tuple[TreePath, Tensor]]:
    return ((place, leaf) for place, leaf in leaves(tree) if isinstance(leaf, Tensor))


def replace(tree: Any, place: TreePath, tensor: Tensor) -> Any:
    """Return the tree with the tensor at that path. Dicts and lists change, and tuples are rebuilt."""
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
    """Return the identity of each storage that holds part of the tensor. A sparse one has several."""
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
