"""What can be tested on this machine, and how to get the rest. Each answer comes from trying it."""

import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

from durabench.engines.block import engine as block
from durabench.engines.model import engine as model
from durabench.records.errors import UntestableError
from durabench.records.sizes import format_size
from durabench.storage.abilities import refused_calls
from durabench.storage.facts import (
    UNLIMITED_BYTES,
    check_directory,
    describe_target,
    free_bytes,
    warnings,
)
from durabench.storage.filesystems import FILESYSTEMS, parse_filesystem
from durabench.system.linux.cache import evict_tree, flush_tree
from durabench.system.machine import available_memory_bytes, describe_machine
from durabench.system.processes.children import ChildError, call_forked
from durabench.system.scratch.folders import clear_leftovers, scratch_folder
from durabench.system.syscalls import notify

_PROBE_WAIT_S = 60
_LABEL_COLUMNS = 14


def examine(directories: list[Path]) -> Iterator[str]:
    """The findings, a line at a time, so that what was cleared is said even if a directory is bad."""
    # First, because leftovers may be what fills a directory.
    places = dict.fromkeys([*directories, Path(tempfile.gettempdir())])
    for place in places:
        yield from clear_leftovers(place)
    for directory in directories:
        check_directory(directory)
    yield from _machine()
    for directory in dict.fromkeys(directory.resolve() for directory in directories):
        yield from _target(directory)
    yield from _engines()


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


def _target(directory: Path) -> Iterator[str]:
    target = describe_target(directory, str(directory))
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
    for note in warnings(target):
        yield _row("warning", note.message)
        yield _row("", note.remedy)


def _probe(scratch: Path) -> tuple[dict[str, str], bool]:
    refused = refused_calls(scratch)
    (scratch / "cached").write_bytes(b"probe")
    flush_tree(scratch)
    return refused, evict_tree(scratch)


def _engines() -> Iterator[str]:
    yield ""
    yield "Engines"
    yield from _engine("live", "kills and I/O errors on a target, at full size", _check_live)
    for name in FILESYSTEMS:
        check = partial(block.check_available, parse_filesystem(name))
        yield from _engine(f"block {name}", f"power cuts under a real {name}, in an image", check)
    yield from _engine(
        "model", "power cuts as any filesystem may leave them", model.check_available
    )
    yield _row("plug", "by hand: durabench plug write DIR, then cut the power, to test the drive")


def _engine(name: str, shows: str, check: Callable[[], object]) -> Iterator[str]:
    try:
        check()
    except UntestableError as error:
        yield _row(name, f"unavailable: {error.reason}")
        yield _row("", error.remedy)
    else:
        yield _row(name, f"ready: {shows}")


def _check_live() -> None:
    """In a child, since a filter can never be taken off again."""
    try:
        call_forked(notify.install, _PROBE_WAIT_S)
    except ChildError as error:
        raise UntestableError(
            f"A process that tried to stop its own system calls {error}.",
            "Run outside the sandbox, or with a seccomp profile that allows seccomp itself.",
        ) from None
