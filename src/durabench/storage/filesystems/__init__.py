"""The filesystems that durabench can make in an image file.

To add one, write a module that defines its ``Filesystem``, and list it in ``spec.FILESYSTEMS``.
"""

from durabench.storage.filesystems.likeness import like_target
from durabench.storage.filesystems.making import check_mountable, make_filesystem, refused
from durabench.storage.filesystems.spec import FILESYSTEMS, FilesystemSpec, parse_filesystem

__all__ = [
    "FILESYSTEMS",
    "FilesystemSpec",
    "check_mountable",
    "like_target",
    "make_filesystem",
    "parse_filesystem",
    "refused",
]
