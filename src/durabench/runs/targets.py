"""From the directories and ``--fs`` flags that the user typed, to storage."""

import sys
from collections.abc import Sequence
from pathlib import Path

from durabench.records.errors import BadInputError, UntestableError
from durabench.records.names import quoted
from durabench.storage.abilities import refused_calls
from durabench.storage.directory import Directory
from durabench.storage.facts import check_directory, describe_target
from durabench.storage.filesystems import check_mountable, parse_filesystem
from durabench.storage.image import Image
from durabench.storage.images import check_options
from durabench.system.scratch.folders import clear_leftovers, scratch_folder


def find_directories(texts: Sequence[str], asked: bool = True) -> list[Directory]:
    """Check and describe each ``DIR`` or ``NAME=DIR``. With none, the working directory is taken.

    ``asked`` is false if the user wants a verdict on a saver, and not on this storage.
    """
    directories: dict[str, Directory] = {}
    for text in texts or ["."]:
        given_name, path = _name_and_path(text)
        typed = str(path.absolute() if text == "." else path)
        name = given_name or typed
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
        facts = {"asked": asked, "directory": typed if asked and not given_name else ""}
        target = describe_target(path, name).model_copy(update=facts)
        directories[name] = Directory(path.resolve(), target, refused)
    return list(directories.values())


def images_on(directory: Directory, filesystems: Sequence[str]) -> list[Image]:
    return [Image.on(directory, spec) for spec in dict.fromkeys(map(parse_filesystem, filesystems))]


def can_mount(image: Image) -> bool:
    """Whether this machine can mount the image. Options that the kernel refuses are bad input."""
    try:
        check_mountable(image.filesystem)
        check_options(image.filesystem, image.directory)
    except UntestableError:
        return False
    return True


def _name_and_path(text: str) -> tuple[str, Path]:
    """Split ``NAME=DIR``, unless the whole of it is a path."""
    name, equals, rest = text.partition("=")
    if equals and name and rest and "/" not in name and not Path(text).exists():
        return name, Path(rest).expanduser()
    if not text:
        raise BadInputError("A directory's name is empty. Give a path, or . for this directory.")
    return "", Path(text).expanduser()
