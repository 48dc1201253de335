"""Code to paste: what a user writes to save as a strategy does."""

from textwrap import indent

from durabench.report.analysis.grid import Row
from durabench.report.blocks import Code
from durabench.snippets.recipes import PLACEMENTS

_LIBRARY = {
    "durable": """\
import durabench
durabench.save(state, path)  # torch.load reads the file.""",
    "durable+async": """\
import durabench
saver = durabench.BackgroundSaver()  # Once, before the training loop.
saver.save(state, path)  # Returns as soon as the tensors are copied.
saver.wait()  # Once, before exiting.""",
    "saver": """\
import durabench
saver = durabench.Saver(directory, max_to_keep=5)
saver.save(state, step)
state = saver.restore()""",
    "model-loader": """\
import durabench
loader = durabench.FileModelLoader(model, directory, ttl=None)
loader.start()
loader.save(print)  # Calls back once the file is durable.
loader.shutdown()""",
    "snapshot": """\
from durabench.snapshot import MultiNodeSnapshotManager
manager = MultiNodeSnapshotManager(directory, "minidb", max_to_keep=2)
manager.save(step, {"node0": state})  # A state for each node.
step, states = manager.load_latest()""",
}

#: For each format: its imports, the suffix, the line that writes, and the expression that reads.
_FORMATS = {
    "torch": ("import torch", "pt", "torch.save(state, file)", "torch.load(path)"),
    "safetensors": (
        "import safetensors.torch, torch",
        "safetensors",
        "file.write(safetensors.torch.save(state))  # Holds the whole file in memory.",
        "safetensors.torch.load_file(path)",
    ),
    "numpy": (
        "import numpy, torch",
        "npz",
        "numpy.savez(file, **state)  # For bfloat16, save tensor.view(torch.int16).",
        "{name: torch.from_numpy(array) for name, array in numpy.load(path).items()}",
    ),
}

_FLUSH_DIRECTORY = """\
def flush(directory):
    descriptor = os.open(directory, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)"""

_IN_BACKGROUND = """\
pool, pending = ThreadPoolExecutor(1), []

def save_in_background(state, directory, step):
    while pending:
        pending.pop().result()  # Raises the last save's error.
    snapshot = {name: tensor.detach().to("cpu", copy=True) for name, tensor in state.items()}
    pending.append(pool.submit(save, snapshot, directory, step))
    return pending[0]  # Call result() on the last one before exiting."""

#: The protocol of ``strategies/sharded.py``, which is what a row of several ranks was tested with.
_OVER_RANKS = """\
# Every rank runs all of this, after init_process_group, and saves its own shard.
# A group of its own keeps these calls apart from those of training.
group = dist.new_group(backend="gloo")

def commits(directory):
    return sorted(Path(directory).glob("commit-*")) if dist.get_rank() == 0 else []

def committed_slot(directory):
    found = commits(directory)
    slot = torch.tensor(int(found[-1].name[-1]) if found else -1)
    dist.broadcast(slot, 0, group)
    return int(slot)

def save(state, directory, step):
    slot = (committed_slot(directory) + 1) % 2  # Never the one that a resume would read.
    folder = Path(directory, f"rank-{dist.get_rank()}", f"slot-{slot}")
    folder.mkdir(parents=True, exist_ok=True)
    flush(folder.parent)
    flush(directory)
    save_shard(state, folder, step)
    dist.barrier(group)  # Commit only once every shard is durable.
    if dist.get_rank() == 0:
        commit = Path(directory, f"commit-{step:012d}-{slot}")
        commit.write_bytes(b"")
        flush(directory)
        for old in commits(directory):
            if old != commit:
                old.unlink()
    dist.barrier(group)

def load(directory):
    slot = committed_slot(directory)
    folder = Path(directory, f"rank-{dist.get_rank()}", f"slot-{slot}")
    return load_shard(folder) if slot >= 0 else None"""


def snippet(row: Row) -> Code | None:
    """``None`` where we have none: a library's adapter, the user's own class, a recipe in minidb."""
    first, *options = row.strategy.split("+")
    sharded, background = row.ranks > 1, "async" in options
    if row.strategy in _LIBRARY and not sharded:
        return Code(_LIBRARY[row.strategy], title=row.name)
    if first == "durable":
        library = "import durabench, torch"
        save = ['durabench.save(state, Path(directory, "checkpoint.pt"))']
        load = ['return durabench.load(Path(directory, "checkpoint.pt"))']
    elif first in PLACEMENTS and row.format in _FORMATS:
        library = _FORMATS[row.format][0]
        save, load = _save(first, options, row.format), _load(first, row.format)
    else:
        return None
    imports = [
        "import os",
        *["from concurrent.futures import ThreadPoolExecutor"] * background,
        "from pathlib import Path",
        library,
        *["import torch.distributed as dist"] * sharded,
    ]
    suffix = "_shard" * sharded
    parts = [
        "\n".join(imports),
        *[_FLUSH_DIRECTORY] * (sharded or "dirsync" in options),
        f"def save{suffix}(state, directory, step):\n" + indent("\n".join(save), "    "),
        f"def load{suffix}(directory):\n" + indent("\n".join(load), "    "),
        *[_OVER_RANKS] * sharded,
        *[_IN_BACKGROUND] * background,
    ]
    return Code("\n\n".join(parts), title=row.name)


def _save(placement: str, options: list[str], format: str) -> list[str]:
    _, suffix, write, _ = _FORMATS[format]
    numbered, marked = placement in ("new-file", "marker"), placement == "marker"
    fsync = ["    file.flush()", "    os.fsync(file.fileno())"] * ("fsync" in options)
    dirsync = ["flush(directory)"] * ("dirsync" in options)
    name = f'f"step-{{step:012d}}.{suffix}"' if numbered else f'"checkpoint.{suffix}"'
    staged = 'path.with_suffix(".tmp")' if placement == "rename" else "path"
    marker = 'path.with_suffix(".done")'
    lines = [f"path = Path(directory, {name})"]
    if marked:
        lines += [f"{marker}.unlink(missing_ok=True)", *dirsync]
    lines += [f'with open({staged}, "wb") as file:', f"    {write}", *fsync]
    lines += [f"os.replace({staged}, path)"] * (placement == "rename") + dirsync
    if marked:
        lines += [f'with open({marker}, "wb") as file:', *(fsync[1:] or ["    pass"]), *dirsync]
    if numbered:
        steps = f'sorted(p for p in Path(directory).glob("step-*.{suffix}") if p <= path)'
        lines += [f"for old in {steps}[:-2]:"]
        lines += ['    old.with_suffix(".done").unlink(missing_ok=True)'] * marked
        lines += ["    old.unlink()"]
    return lines


def _load(placement: str, format: str) -> list[str]:
    _, suffix, _, read = _FORMATS[format]
    if placement in ("overwrite", "rename"):
        return [
            f'path = Path(directory, "checkpoint.{suffix}")',
            f"return {read} if path.exists() else None",
        ]
    marked = ' if p.with_suffix(".done").exists()' * (placement == "marker")
    return [
        f'paths = sorted(p for p in Path(directory).glob("step-*.{suffix}"){marked})',
        "for path in reversed(paths):",
        "    try:",
        f"        return {read}",
        "    except Exception:",
        "        if path == paths[0]:  # Otherwise the one before may be whole.",
        "            raise",
    ]
