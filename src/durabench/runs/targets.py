"""From the directories and ``--fs`` flags that the user typed, to storage."""

import sys
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from durabench.records.errors import BadInputError, UntestableError
from durabench.records.names import choose, quoted
from durabench.records.targets import is_remote
from durabench.storage.abilities import refused_calls
from durabench.storage.directory import Directory
from durabench.storage.facts import check_directory, describe_target
from durabench.storage.filesystems import FILESYSTEMS, check_mountable, parse_filesystem
from durabench.storage.image import Image
from durabench.storage.images import check_options
from durabench.storage.mounts.served import Served
from durabench.storage.mounts.table import SERVICES, parse_service
from durabench.system.scratch.folders import clear_leftovers, scratch_folder


def find_directories(texts: Sequence[str]) -> list[Directory]:
    """Check and describe each ``DIR`` or ``NAME=DIR``. With none, the working directory is taken."""
    directories: dict[str, Directory] = {}
    for text in texts or ["."]:
        path, names = typed_target(text)
        name = names["name"]
        # This comes first, since what a killed run left may be all that makes the directory full.
        for line in clear_leftovers(path):
            print(line, file=sys.stderr)
        check_directory(path)
        if name in directories:
            raise BadInputError(
                f"The target {quoted(name)} is given twice. To compare a directory with itself, "
                "name each: first=DIR second=DIR."
            )
        with scratch_folder(path) as scratch:
            refused = refused_calls(scratch)
        target = describe_target(path, name).model_copy(update=names)
        directories[name] = Directory(path.resolve(), target, refused)
    return list(directories.values())


def asked_or_scratch(texts: Sequence[str], scratch: Path = Path()) -> Directory:
    """Return the one directory that the user asked about, or else a place to judge a saver alone.

    That place is ``scratch``, unless it is a mount whose own limits could decide the verdict.
    """
    if texts:
        (asked,) = find_directories(texts)
        return asked
    if is_remote(describe_target(scratch, "")):
        scratch = Path(tempfile.gettempdir())
    (found,) = find_directories([str(scratch)])
    return replace(found, target=found.target.model_copy(update={"asked": False, "directory": ""}))


def images_on(directory: Directory, filesystems: Sequence[str]) -> list[Image]:
    """Return the images among the values of ``--fs``."""
    for text in filesystems:
        choose("filesystem", text.partition(":")[0], [*FILESYSTEMS, *SERVICES])
    specs = (parse_filesystem(text) for text in filesystems if not parse_service(text))
    return [Image.on(directory, spec) for spec in dict.fromkeys(specs)]


def served_on(directory: Directory, filesystems: Sequence[str]) -> list[Served]:
    """Return the network mounts among the values of ``--fs``."""
    specs = filter(None, map(parse_service, filesystems))
    return [Served.on(directory, spec) for spec in dict.fromkeys(specs)]


def can_mount(image: Image) -> bool:
    """Whether this machine can mount the image. Options that the kernel refuses are bad input."""
    try:
        check_mountable(image.filesystem)
        check_options(image.filesystem, image.directory)
    except UntestableError:
        return False
    return True


def typed_target(text: str) -> tuple[Path, dict[str, str]]:
    """Read ``DIR`` or ``NAME=DIR``. Return the path, and the fields of its ``Target`` that name it."""
    name, equals, rest = text.partition("=")
    if equals and name and rest and "/" not in name and not Path(text).exists():
        return Path(rest).expanduser(), {"name": name}
    if not text:
        raise BadInputError("A directory's name is empty. Give a path, or . for this directory.")
    path = Path(text).expanduser()
    shown = str(path.absolute() if text == "." else path)
    return path, {"name": shown, "directory": shown}
