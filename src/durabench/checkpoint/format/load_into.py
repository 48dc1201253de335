"""Loads a checkpoint into tensors that already exist, for ``load(..., into=...)``."""

import inspect
from collections.abc import Iterator, Mapping, MappingView
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from durabench.checkpoint.format import trees
from durabench.checkpoint.format.trees import TreePath


class LoadTargets:
    """The tensors of ``into``, each matched with the tensor at the same position in a checkpoint."""

    def __init__(self, into: object, saved: object, records: Mapping[int, str]) -> None:
        """Check that the tensors match. The tensors of ``saved`` need not have been read yet.

        ``records`` gives the record name of each storage in ``saved``, by the storage's identity.
        """
        optimizers: set[TreePath] = set()
        for place, leaf in trees.leaves(into):
            # Skipping a module or an optimizer would silently leave it unrestored.
            if hasattr(leaf, "state_dict"):
                raise ValueError(f"In `into`, replace {trees.name(place)} with its state_dict().")
            if inspect.isroutine(leaf) or isinstance(leaf, Iterator | MappingView):
                raise ValueError(
                    f"In `into`, {trees.name(place)} is a {type(leaf).__name__}. Give a dict, list or "
                    "tuple of tensors, such as model.state_dict()."
                )
            # An optimizer's state dict has leaves at param_groups/N/params/M.
            if place[-2:-1] == ("params",) and place[-4:-3] == ("param_groups",):
                optimizers.add(place[:-4])
        self._tensors = dict(trees.tensors(into))
        sources = dict(trees.tensors(saved))
        _check(self._tensors, sources)
        for place in sources.keys() - self._tensors.keys():
            if any(place[: len(above)] == above for above in optimizers):
                raise ValueError(
                    f"The optimizer in `into` has no tensor for {trees.name(place)}, as is so before "
                    "its first step. Leave it out, and restore it with load_state_dict()."
                )
        #: The storages that a record can be read straight into, by the record's name.
        self.storages: dict[str, UntypedStorage] = {}
        #: The names of all records that a target needs. These are not moved to the device that they
        #: were saved from, since they end up in the target.
        self.records: set[str] = set()
        claimed: set[int] = set()
        for place, target in self._tensors.items():
            source = sources[place]
            names = [records[each] for each in trees.storage_identities(source) if each in records]
            self.records.update(names)
            if names and names[0] not in self.storages and _same_bytes(source, target):
                storage = target.untyped_storage()
                if storage._cdata not in claimed:
                    claimed.add(storage._cdata)
                    self.storages[names[0]] = storage

    def fill(self, loaded: Any) -> Any:
        """Copy what was not read in place, and return ``loaded`` with the targets in it."""
        sources = dict(trees.tensors(loaded))
        for place, target in self._tensors.items():
            source = sources[place]
            if not (_same_bytes(source, target) and _same_memory(source, target)):
                with torch.inference_mode(target.is_inference()), torch.no_grad():
                    target.copy_(source)
            elif not target.is_inference():
                # Tell autograd of the change, as any other in-place operation would.
                torch.autograd.graph.increment_version(target)
            loaded = trees.replace(loaded, place, target)
        return loaded


def _check(targets: dict[TreePath, Tensor], sources: dict[TreePath, Tensor]) -> None:
    problems = []
    for place, target in targets.items():
        source = sources.get(place)
        if source is None:
            problems.append(f"{trees.name(place)} is not in the checkpoint")
        elif target.is_meta:
            problems.append(f"{trees.name(place)} is on the meta device, and has no memory")
        elif (source.dtype, source.shape) != (target.dtype, target.shape):
            problems.append(
                f"{trees.name(place)} was saved as {source.dtype} {list(source.shape)}, "
                f"not {target.dtype} {list(target.shape)}"
            )
    if problems:
        more = f"; and {len(problems) - 5} more" if len(problems) > 5 else ""
        raise ValueError(f"Nothing was loaded into the tensors: {'; '.join(problems[:5])}{more}.")


def _same_bytes(source: Tensor, target: Tensor) -> bool:
    """Return whether copying one storage over the other copies the tensor, and nothing else."""
    return (
        _is_its_storage(source) and _is_its_storage(target) and source.stride() == target.stride()
    )


def _same_memory(source: Tensor, target: Tensor) -> bool:
    return bool(source.untyped_storage()._cdata == target.untyped_storage()._cdata)


def _is_its_storage(tensor: Tensor) -> bool:
    return (
        type(tensor) in (Tensor, torch.nn.Parameter)
        and tensor.layout is torch.strided
        and not (tensor.is_quantized or tensor.is_nested or tensor.is_conj() or tensor.is_neg())
        and tensor.is_contiguous()
        and tensor.nbytes == tensor.untyped_storage().nbytes()
    )
