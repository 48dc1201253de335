"""The parts of a checkpoint. A part is one file, or all the files that an index or metadata lists."""

import re
from dataclasses import dataclass
from pathlib import Path

from durabench.banks.real.distributed import DATA_SUFFIX, METADATA, is_metadata, read_distributed
from durabench.banks.real.files import is_foreign, read_file
from durabench.banks.real.shards import SHARD_NUMBERS, indexed_shards, numbered_shards, read_shards
from durabench.banks.real.stored import Contents
from durabench.records.errors import BadInputError

_SUFFIXES = (".safetensors", ".pt", ".pth", ".bin", ".ckpt", ".pth.tar", ".pt.tar")
_INDEX = re.compile(r"\.(safetensors|bin|pt|pth)\.index(\.\w+)?\.json$")
#: What Trainer, Accelerate, DeepSpeed and Lightning call the files and folders beside the weights.
_TRAINING_STATE = re.compile(
    r"^(optim|optimizer|scheduler|scaler|sampler|rng_state|random_states|training_args"
    r"|dl_state_dict|custom_checkpoint)(?![a-z])|_optim_states|^global_step\d+$|^meta\.pt$"
    r"|\.optim(izer)?\.|(?<![a-z])ema\.\w+$"
)


def is_training_state(path: Path) -> bool:
    """Say whether a file or folder is named as state that goes with the weights, such as Adam's."""
    return bool(_TRAINING_STATE.search(path.name.lower()))


@dataclass(frozen=True)
class Part:
    """One file of tensors, an index, the first of some numbered shards, or a ``.metadata``."""

    path: Path
    #: Whether a numbered shard stands only for itself, as it does when the user names it.
    alone: bool = False

    @property
    def is_index(self) -> bool:
        return self.path.suffix.lower() == ".json"

    @property
    def is_shard(self) -> bool:
        return bool(SHARD_NUMBERS.search(self.path.name))

    @property
    def is_safetensors(self) -> bool:
        return ".safetensors" in self.path.name.lower()

    @property
    def words(self) -> set[str]:
        """The pieces of its name between the dots, without any shard numbers."""
        return set(SHARD_NUMBERS.sub("", self.path.name).split("."))

    def read(self) -> Contents:
        if is_metadata(self.path):
            return read_distributed(self.path)
        if self.path.suffix == DATA_SUFFIX:
            return read_distributed(self.path.with_name(METADATA))
        if self.is_index:
            return read_shards(indexed_shards(self.path), self.path)
        if self.is_shard and not self.alone:
            return read_shards(numbered_shards(self.path), self.path)
        return read_file(self.path)


def _holds_tensors(path: Path) -> bool:
    name = path.name.lower()
    if is_metadata(path):
        return True
    if name.startswith("."):
        return False
    # Tokenizers, data sets and plain pickles use these suffixes too. A model's own file may be damaged.
    if name.endswith((".bin", ".pkl")) and "model" not in name and is_foreign(path):
        return False
    # Most .pkl files are plain pickles, but Accelerate gives that suffix to some of torch's.
    pickled_state = name.endswith(".pkl") and is_training_state(path)
    return name.endswith(_SUFFIXES) or pickled_state or bool(_INDEX.search(name))


def unknown_among(files: list[Path]) -> list[Path]:
    """Return the files whose names do not say that they hold tensors."""
    return [file for file in files if not _holds_tensors(file) and file.suffix != DATA_SUFFIX]


def parts_among(files: list[Path]) -> list[Part]:
    """Return the parts that the files of one folder make. No file is in two of them."""
    data = next((file for file in files if file.suffix == DATA_SUFFIX), None)
    if data and not any(map(is_metadata, files)):
        raise BadInputError(
            f"{data.parent} has {DATA_SUFFIX} files and no {METADATA}, so its save or copy did not "
            "finish. Give a complete checkpoint."
        )
    found = [Part(file) for file in files if _holds_tensors(file)]
    parts = [part for part in found if part.is_index]
    taken = {shard.resolve() for index in parts for shard in indexed_shards(index.path)}
    for part in found:
        # Resolving makes a link such as last.ckpt count as the file that it points to.
        if part.is_index or part.path.resolve() in taken:
            continue
        parts.append(part)
        shards = numbered_shards(part.path) if part.is_shard else {}
        taken.update(file.resolve() for file in [part.path, *shards])
    return sorted(parts, key=lambda part: part.path)
