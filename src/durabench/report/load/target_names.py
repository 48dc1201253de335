"""Finds the target that a user means, who need not type all of "ext4 image on /mnt/nvme"."""

import os

from durabench.records.errors import BadInputError
from durabench.records.names import hint, quoted
from durabench.records.results import ResultFile


def find_target(file: ResultFile, text: str) -> str:
    """Return the key in ``file.targets`` of the one target that ``text`` fits best."""
    path, word = os.path.normpath(os.path.expanduser(text)), text.strip().lower()
    targets = file.targets.items()
    # An image comes before a directory of the same filesystem, because `--fs` named it by that word.
    for found in (
        [key for key, t in targets if t.name == text],
        [key for key, t in targets if t.image and t.filesystem.lower() == word],
        [key for key, t in targets if not t.image and t.directory in (path, os.path.abspath(path))],
        [key for key, t in targets if t.filesystem.lower() == word],
        [key for key, t in targets if word and word in t.name.lower()],
    ):
        if len(found) == 1:
            return found[0]
        if found:
            names = ", ".join(file.targets[key].name for key in found)
            raise BadInputError(
                f"{quoted(text)} fits several targets of {file.path}. Choose from: {names}."
            )
    known = (target.name for target in file.targets.values())
    raise BadInputError(f"{file.path} has no target {quoted(text)}. {hint(text, known)}")
