"""What can be tested on this machine, and how to get the rest. Each answer comes from trying it."""

import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from durabench.engines.plug.engine import PlugEngine
from durabench.engines.table import ENGINES
from durabench.records.sizes import format_size
from durabench.records.verdicts import EngineName
from durabench.runs.targets import images_on
from durabench.storage.abilities import refused_calls
from durabench.storage.directory import Directory
from durabench.storage.facts import (
    UNLIMITED_BYTES,
    check_directory,
    describe_target,
    free_bytes,
    warnings,
)
from durabench.storage.filesystems import FILESYSTEMS
from durabench.storage.storage import Storage
from durabench.system.linux.cache import evict_tree, flush_tree
from durabench.system.machine import available_memory_bytes, describe_machine
from durabench.system.processes.children import ChildError, call_forked
from durabench.system.scratch.folders import clear_leftovers, scratch_folder

_PROBE_WAIT_S = 60
_LABEL_COLUMNS = 14


def examine(directories: list[Path]) -> Iterator[str]:
    """Yield the findings line by line, so that what was cleared is said even if a directory is bad."""
    # Leftovers go first, because they may be what fills a directory.
    places = dict.fromkeys([*directories, Path(tempfile.gettempdir())])
    for place in places:
        yield from clear_leftovers(place)
    for directory in directories:
        check_directory(directory)
    yield from _machine()
    paths = dict.fromkeys(directory.resolve() for directory in directories)
    storages = [Directory(path, describe_target(path, str(path))) for path in paths]
    for storage in storages:
        yield from _target(storage)
    yield from _engines(storages[0])


def _row(label: str, text: str) -> str:
    return f"  {label:<{_LABEL_COLUMNS}} {text}"


def _machine() -> Iterator[str]:
    machine = describe_machine()
    free, total = format_size(available_memory_bytes()), format_size(machine.memory_bytes)
    yield "Machine"
    yield _row("system", f"{machine.system}, kernel {machine.kernel}")
    yield _row("processor", f"{machine.cpu}, {machine.cores} cores")
    yield _row("memory", f"{free} free of {total}")
    if machine.dirty_pages:
        settings = (f"{name.removeprefix('dirty_')}={v}" for name, v in machine.dirty_pages.items())
        yield _row("dirty pages", " ".join(settings))
    yield _row("libraries", ", ".join(map(" ".join, machine.libraries.items())))


def _target(storage: Directory) -> Iterator[str]:
    directory, target = storage.directory, storage.target
    yield ""
    yield f"Target {directory}"
    yield _row("filesystem", f"{target.filesystem} ({target.mount_options})")
    if target.device:
        yield _row("device", f"{target.device}, cache: {target.write_cache or 'unknown'}")
    free = free_bytes(directory)
    yield _row("free space", "not reported" if free == UNLIMITED_BYTES else format_size(free))
    with scratch_folder(directory) as scratch:
        try:
            refused, cold = call_forked(partial(_probe, scratch), _PROBE_WAIT_S)
        except ChildError as error:
            yield _row("refused calls", f"unknown: the probe {error}")
        else:
            calls = ", ".join(f"{call} ({reason})" for call, reason in refused.items())
            yield _row("refused calls", calls or "none")
            yield _row("cold reads", "yes" if cold else "no: restores here are labelled warm")
    if obstacle := ENGINES[EngineName.BLOCK].obstacle(storage, 0):
        yield _row("like image", f"none: {obstacle.reason}")
    else:
        yield _row("like image", "yes: the power can be cut under an image with the same features")
    for note in warnings(target):
        yield _row("warning", note.message)
        yield _row("", note.remedy)


def _probe(scratch: Path) -> tuple[dict[str, str], bool]:
    refused = refused_calls(scratch)
    (scratch / "cached").write_bytes(b"probe")
    flush_tree(scratch)
    return refused, evict_tree(scratch)


def _engines(directory: Directory) -> Iterator[str]:
    yield ""
    yield "Engines"
    for engine in ENGINES.values():
        storages: dict[str, Storage] = {engine.name: directory}
        if engine.name is EngineName.BLOCK:
            images = images_on(directory, list(FILESYSTEMS))
            storages = {f"{engine.name} {image.filesystem}": image for image in images}
        for label, storage in storages.items():
            if obstacle := engine.obstacle(storage, 0):
                yield _row(label, f"unavailable: {obstacle.reason}")
                yield _row("", obstacle.remedy)
            else:
                yield _row(label, f"ready: {engine.summary}")
    yield _row(PlugEngine.name, PlugEngine.summary)
