"""The table of filesystems, and the description of one scratch filesystem to make."""

import re
from dataclasses import dataclass

from durabench.records.errors import BadInputError
from durabench.records.names import choose, quoted
from durabench.storage.filesystems.btrfs import BTRFS
from durabench.storage.filesystems.ext4 import EXT4
from durabench.storage.filesystems.row import FeatureValue, Filesystem
from durabench.storage.filesystems.xfs import XFS

FILESYSTEMS = {"ext4": EXT4, "xfs": XFS, "btrfs": BTRFS}

MOUNT_OPTION = re.compile(r"[\w-]{1,64}(=[\w.:+@-]{1,128})?", re.ASCII)
#: The mount options that are never passed to the kernel, under the reason why.
_REFUSED = {
    "would let a damaged scratch image halt this machine": r"\w*errors=panic",
    "names a device other than the scratch image": r"(source|logdev|rtdev|device|journal_(dev|path))=.*",
    "would leave nothing to write on, or skip the recovery under test": r"ro|norecovery|noload",
}


@dataclass(frozen=True)
class FilesystemSpec:
    """A scratch filesystem to make: its type, its mount options and its features."""

    name: str
    options: tuple[str, ...] = ()
    #: The features to ask mkfs for, as pairs of a name and a value. The rest get mkfs's defaults.
    features: tuple[tuple[str, FeatureValue], ...] = ()

    def __str__(self) -> str:
        """Return what ``parse_filesystem`` reads. A disk holds its own features, so they stay out."""
        return f"{self.name}:{','.join(self.options)}" if self.options else self.name

    @property
    def row(self) -> Filesystem:
        return FILESYSTEMS[self.name]

    @property
    def journal(self) -> bool:
        """Whether a journal, or copying on write, keeps its metadata consistent across a power cut."""
        return dict(self.features).get("has_journal") is not False

    @property
    def mount_options(self) -> tuple[str, ...]:
        return (*self.row.own_options, *self.options)


def parse_filesystem(text: str) -> FilesystemSpec:
    """Read ``ext4`` or ``ext4:data=writeback,commit=1``. The kernel may still refuse an option."""
    name, _, listed = text.partition(":")
    name = choose("filesystem", name, FILESYSTEMS)
    options = tuple(filter(None, (option.strip() for option in listed.split(","))))
    for option in options:
        for reason, pattern in _REFUSED.items():
            if re.fullmatch(pattern, option, re.IGNORECASE):
                raise BadInputError(f"The mount option {quoted(option)} {reason}. Leave it out.")
        if not MOUNT_OPTION.fullmatch(option):
            raise BadInputError(
                f"{quoted(option)} is not a mount option. Write them like ext4:data=writeback,commit=1."
            )
    return FilesystemSpec(name, options)
