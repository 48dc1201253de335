"""Reads a model that is split over several files, as Hugging Face's libraries save large ones.

An index, such as ``model.safetensors.index.json``, maps each tensor's name to its shard.
"""

import json
import re
from collections import defaultdict
from pathlib import Path

from durabench.banks.real.files import read_file
from durabench.banks.real.problems import listed, reading
from durabench.banks.real.stored import Contents
from durabench.records.errors import BadInputError

#: The numbers in a name such as ``model-00001-of-00004.safetensors``.
SHARD_NUMBERS = re.compile(r"-(\d{1,6})-of-(\d{1,6})(?=\.)")


def indexed_shards(index: Path) -> dict[Path, set[str]]:
    """Return the files that an index names, each with the tensors that it should hold."""
    with reading(index):
        try:
            table = json.loads(index.read_bytes())
        except ValueError as error:
            raise BadInputError(f"it is not JSON ({error})") from None
        if not (isinstance(table, dict) and isinstance(table.get("weight_map"), dict)):
            raise BadInputError("it has no weight_map, so it is not an index of shards")
        shards = defaultdict(set)
        for name, shard in table["weight_map"].items():
            shards[index.parent / shard].add(name)
    return dict(shards)


def numbered_shards(one: Path) -> dict[Path, set[str]]:
    """Return the files that the numbers in one shard's name imply. What they hold is not known."""
    numbers = SHARD_NUMBERS.search(one.name)
    assert numbers
    before, after = one.name[: numbers.start(1)], one.name[numbers.end(1) :]

    def shard(number: int) -> Path:
        return one.with_name(f"{before}{number:0{len(numbers[1])}}{after}")

    first = 0 if shard(0).exists() else 1
    return {shard(number): set() for number in range(first, first + int(numbers[2]))}


def read_shards(shards: dict[Path, set[str]], source: Path) -> Contents:
    """Read every shard. ``source`` is the file that says which ones there should be."""
    if missing := sorted(shard.name for shard in shards if not shard.exists()):
        raise BadInputError(
            f"Shards that {source} calls for are missing: {listed(missing)}. "
            "Finish the download or copy, or give one whole file."
        )
    contents = Contents()
    for shard in sorted(shards):
        found = read_file(shard)
        absent = shards[shard] - {tensor.name for tensor in found.tensors}
        # In a pickled shard, a weight that is tied to another is rightly absent from what we read.
        if absent and shard.suffix == ".safetensors":
            raise BadInputError(
                f"{source} lists tensors that {shard.name} does not hold: {listed(sorted(absent))}. "
                "Use the index and the shards of the same save."
            )
        contents.add(found)
    return contents
