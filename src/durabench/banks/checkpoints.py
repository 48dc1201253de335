"""Makes a bank from a real checkpoint. Its files are only read, and no code in its pickle is run."""

import os
from collections import Counter
from dataclasses import replace
from pathlib import Path

from durabench.banks.real.folders import Choice, choose, read_chosen
from durabench.banks.real.parts import Part
from durabench.banks.real.problems import WAY_OUT, listed
from durabench.banks.real.stored import Contents, StoredTensor
from durabench.banks.spec import BankSpec, TensorSpec
from durabench.records.errors import BadInputError
from durabench.records.schema import Note
from durabench.records.sizes import MIB, format_size

#: Files may outweigh their tensors by this share, or by this many bytes, before the user is told.
_USUAL_OVERHEAD, _USUAL_OVERHEAD_BYTES = 0.05, MIB


def _uniquely_named(contents: Contents) -> dict[str, StoredTensor]:
    named: dict[str, StoredTensor] = {}
    repeats: Counter[str] = Counter()
    for tensor in contents.tensors:
        name = tensor.name
        while name in named:
            repeats[tensor.name] += 1
            name = f"{tensor.name}_{repeats[tensor.name] + 1}"
        named[name] = tensor
    return named


def read_tensors(path: Path) -> dict[str, StoredTensor]:
    """Return the checkpoint's tensors, by the names that they have in its bank."""
    return _uniquely_named(read_chosen(choose(path)))


def _name_of(part: Part, folder: Path) -> str:
    name = str(part.path.relative_to(folder))
    return f"{name} with its other shards" if part.is_shard and not part.is_index else name


def _notes(path: Path, choice: Choice, contents: Contents, size_bytes: int) -> tuple[Note, ...]:
    """Return what the user needs to know to trust the bank's size."""
    notes = []
    usual_bytes = max(_USUAL_OVERHEAD * size_bytes, _USUAL_OVERHEAD_BYTES)
    large = [
        file for file in choice.unknown if file.is_file() and file.stat().st_size > usual_bytes
    ]
    left_out = choice.left_out + large
    if len(choice.parts) > 1 or left_out:
        taken = listed(_name_of(part, path) for part, _ in choice.parts)
        message = f"The bank holds the tensors of {taken}."
        if left_out:
            others = listed(str(other.relative_to(path)) for other in left_out)
            message += f" It leaves out {others}."
        notes.append(Note(message=message, remedy="To choose otherwise, give one file or folder."))
    if any(part.alone and part.is_shard for part, _ in choice.parts):
        message = f"The bank holds only {path.name}, which is one shard of a model."
        notes.append(Note(message=message, remedy="For the whole model, give its folder or index."))
    if contents.meta_tensors:
        message = "Tensors on the meta device have no data, and the bank leaves them out"
        notes.append(Note(message=f"{message}: {contents.meta_tensors} in all."))
    if contents.file_bytes - size_bytes > usual_bytes:
        message = (
            f"The checkpoint's files take {format_size(contents.file_bytes)}, and the bank holds "
            f"only their {format_size(size_bytes)} of tensors."
        )
        notes.append(Note(message=message, remedy="To time the whole size, give --size instead."))
    return tuple(notes)


def checkpoint_spec(path: Path, seed: int = 0) -> BankSpec:
    if not os.path.lexists(path):
        raise BadInputError(f"The checkpoint {path} does not exist. {WAY_OUT}")
    choice = choose(path)
    contents = read_chosen(choice)
    tensors = [TensorSpec(name, t.dtype, t.shape) for name, t in _uniquely_named(contents).items()]
    spec = BankSpec(path.absolute().name, seed, tuple(tensors), source=path.absolute())
    if spec.size_bytes:
        return replace(spec, notes=_notes(path, choice, contents, spec.size_bytes))
    if contents.meta_tensors:
        raise BadInputError(
            f"The tensors in {path} are on the meta device, so they have no data. "
            "Give a checkpoint that was saved with its weights, or use --size."
        )
    raise BadInputError(
        f"There are no tensors in {path} that torch or safetensors wrote. {WAY_OUT}"
    )
