"""Gives a new file or directory the owner, permissions and extended attributes of the one it replaces.

A rename puts a new inode under the old name, so whatever was set on the old inode would be lost.
Linux keeps access control lists (ACLs) as extended attributes too.

Only attributes that belong to the name are passed on. Those that describe the old contents, grant a
privilege, or hold a filesystem's own bookkeeping would be false or harmful on the new file.
"""

import errno
import os
import stat
import struct
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from durabench.checkpoint.files import NOT_OFFERED
from durabench.checkpoint.io import filesystems

_ACCESS_ACL = "system.posix_acl_access"
_POSIX_ACLS = (_ACCESS_ACL, "system.posix_acl_default")
_ACLS = (*_POSIX_ACLS, "system.nfs4_acl")
#: Outside ``user.`` and ``trusted.``, only these are passed on. That leaves out
#: ``security.capability``, and the signatures in ``security.ima`` and ``security.evm``.
_KEPT = {*_ACLS, "security.selinux", "security.SMACK64", "security.NTACL", "btrfs.compression"}
#: The starts of names that hold a checksum of the old contents, or a filesystem's bookkeeping.
_DROPPED = (
    "user.checksum.",
    "user.shatag.",
    "user.overlay.",
    "user.fuseoverlayfs.",
    "trusted.overlay.",
    "trusted.SGI_",
)
#: Another process has just removed the old file, or one of its attributes.
_GONE = {errno.ENOENT, errno.ESTALE, errno.ENODATA}

#: A POSIX ACL is a version number, and then entries of a tag, permissions and a user or group.
_ACL_VERSION_BYTES = 4
_ACL_ENTRY = struct.Struct("<HHI")
_OWNING_GROUP_TAG = 4
_GROUP_SHIFT = 3


def inherit(descriptor: int, old_path: Path) -> None:
    """Give an open file or directory the old one's group, owner, mode, ACLs and extended attributes.

    Call it before the flush. What is not permitted or not supported is passed over, and so is an
    ``old_path`` that does not exist. Any other error is raised.
    """
    try:
        old = os.stat(old_path)
    except FileNotFoundError:
        return
    new = os.fstat(descriptor)
    wanted, present = _attributes_of(old_path), _attributes_of(descriptor)
    missing = {name: value for name, value in wanted.items() if present.get(name) != value}

    # The new file may have got an ACL from its directory's default, which the old one did not have.
    for name in _POSIX_ACLS:
        if name in present and present[name] != wanted.get(name):
            _remove(descriptor, name)

    mode = stat.S_IMODE(new.st_mode)
    if plain := [name for name in missing if name not in _ACLS]:
        # Even the owner needs the right to write a file in order to set its attributes.
        if not mode & stat.S_IWUSR:
            mode |= stat.S_IWUSR
            _change_mode(descriptor, mode)
        for name in plain:
            _set(descriptor, name, missing[name])

    # A change of owner clears the set-ID bits, so the mode comes after it.
    _change_owner(descriptor, new, old)
    if mode != stat.S_IMODE(old.st_mode):
        _change_mode(descriptor, stat.S_IMODE(old.st_mode))

    # A change of mode rewrites an ACL, so the ACLs come last.
    for name in _ACLS:
        if name in missing and not _set(descriptor, name, missing[name]) and name == _ACCESS_ACL:
            _change_mode(descriptor, _mode_without_acl(old.st_mode, missing[name]))


def _attributes_of(file: Path | int) -> dict[str, bytes]:
    """Return the attributes that may be passed on and can be read. Most files take one call."""
    attributes: dict[str, bytes] = {}
    if sys.platform == "linux":
        with _if_possible():
            for name in os.listxattr(file):
                if _is_passed_on(name, file):
                    with _if_possible():
                        attributes[name] = os.getxattr(file, name)
    return attributes


def _is_passed_on(name: str, file: Path | int) -> bool:
    if name.startswith(_DROPPED):
        return False
    if name.startswith("trusted."):
        # Lustre and GlusterFS keep a file's identity and the places of its data there.
        return filesystems.is_local(file)
    return name.startswith("user.") or name in _KEPT


def _mode_without_acl(mode: int, acl: bytes) -> int:
    """Return a mode that gives the owning group no more than the ACL did.

    On a file with an ACL, the mode's group bits are the most that any named user or group may do.
    Without the ACL, the owning group would get all of that.
    """
    entries = _ACL_ENTRY.iter_unpack(acl[_ACL_VERSION_BYTES:])
    allowed: int = next((bits for tag, bits, _ in entries if tag == _OWNING_GROUP_TAG), 0)
    return stat.S_IMODE(mode) & (~stat.S_IRWXG | allowed << _GROUP_SHIFT)


def _change_owner(descriptor: int, new: os.stat_result, old: os.stat_result) -> None:
    # These are two calls because a user who may not give a file away may still change its group.
    if new.st_gid != old.st_gid:
        with _if_possible():
            os.fchown(descriptor, -1, old.st_gid)
    if new.st_uid != old.st_uid:
        with _if_possible():
            os.fchown(descriptor, old.st_uid, -1)


def _change_mode(descriptor: int, mode: int) -> None:
    with _if_possible():
        os.fchmod(descriptor, mode)


def _set(descriptor: int, name: str, value: bytes) -> bool:
    """Set an attribute, and return whether that was possible."""
    with _if_possible():
        os.setxattr(descriptor, name, value)
        return True
    return False


def _remove(descriptor: int, name: str) -> None:
    with _if_possible():
        os.removexattr(descriptor, name)


@contextmanager
def _if_possible() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if not isinstance(error, PermissionError) and error.errno not in NOT_OFFERED | _GONE:
            raise
