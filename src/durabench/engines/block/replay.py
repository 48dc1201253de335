"""Mounts one crash state again, from its recording, which is only read."""

import struct
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from durabench.engines.block.disk import DIRECTORY, attached_disk
from durabench.engines.block.log import read_log, replayed
from durabench.engines.block.needs import check_available
from durabench.engines.block.recorder import DiskContents, recorder
from durabench.engines.block.stored import BASE, VERSION, CutLocator, Manifest, manifest_path
from durabench.engines.block.trace import BASE_LOG, BlockTrace
from durabench.engines.engine import Rebuilt
from durabench.records.errors import BadInputError, UntestableError
from durabench.records.schema import Outcome
from durabench.storage.filesystems import parse_filesystem
from durabench.system.linux.mounts import MountError
from durabench.system.scratch.folders import remove_tree


@contextmanager
def rebuilt(outcome: Outcome, recordings: Path, scratch: Path) -> Iterator[Rebuilt]:
    """Mount the state. If it left no directory or no filesystem, it is shown as empty."""
    with ExitStack() as stack:
        folder = Path(tempfile.mkdtemp(prefix="block-", dir=scratch)).resolve()
        stack.callback(remove_tree, folder)
        manifest, contents, operations = _read(outcome, recordings.absolute(), folder)
        filesystem = parse_filesystem(manifest.filesystem)
        try:
            check_available(filesystem)
        except UntestableError as error:
            remedy = (
                "Replay it as root, on a machine where durabench doctor finds the block engine."
            )
            raise UntestableError(error.reason, remedy) from None
        served = stack.enter_context(recorder(manifest.disk_bytes))
        disk = stack.enter_context(attached_disk(served, filesystem, folder))
        disk.load(contents)
        try:
            directory = stack.enter_context(disk.mounted("nosuid", "nodev")) / DIRECTORY
            missing = "" if _is_directory(directory) else "the directory itself is gone"
        except MountError as error:
            missing = f"the filesystem does not mount: {error.strerror}"
        served.check()
        if missing:
            operations.append(missing)
            directory = folder / "nothing"
            directory.mkdir()
        yield Rebuilt(directory, operations)
        served.check()


def _is_directory(path: Path) -> bool:
    try:
        return not path.is_symlink() and path.is_dir()
    except OSError:
        return False


def _read(
    outcome: Outcome, recordings: Path, folder: Path
) -> tuple[Manifest, DiskContents, list[str]]:
    try:
        locator = CutLocator.model_validate(outcome.replay)
        kept, cut = recordings / locator.recording, locator.cut
        manifest = Manifest.model_validate_json(manifest_path(kept, locator.schedule).read_bytes())
        logs = (kept / BASE, kept / locator.schedule)
        trace = BlockTrace(read_log(logs[1]), manifest.marks, manifest.start)
        in_order = cut.flushed <= cut.requests <= len(trace.requests)
        if not in_order or any(index >= cut.requests for index in cut.arrived()):
            raise ValueError("the cut lies outside the recording")
        extents = trace.disk(replayed(read_log(logs[0]), BASE_LOG), cut)
    except FileNotFoundError:
        raise BadInputError(
            f"The recording of state {outcome.id} is not in {recordings.name}. Keep that folder "
            "beside the result file. A large recording is kept only if one of its states was unsafe."
        ) from None
    except (OSError, ValueError, struct.error):
        raise BadInputError(
            f"The recording of state {outcome.id} is damaged, or newer than format {VERSION}. "
            "Upgrade durabench, or run the test again."
        ) from None
    return manifest, DiskContents(extents, logs, folder / "overlay", False), trace.operations(cut)
