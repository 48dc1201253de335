"""Describes a scratch filesystem that a power cut treats as it would treat the target.

Three things decide what a cut leaves: the features that mkfs fixed, the mount options, and the
attributes that the directory passes on to its files. All three are copied. What lies under the
filesystem (RAID, LVM, the drive) and how full or fragmented it is are not.
"""

import struct
import tempfile
from dataclasses import replace
from functools import partial
from pathlib import Path

from durabench.records.errors import BadInputError, UntestableError
from durabench.records.schema import Target
from durabench.records.targets import is_remote
from durabench.storage.filesystems.making import check_mountable, new_filesystem
from durabench.storage.filesystems.row import CannotCopyError, Features, Filesystem, query
from durabench.storage.filesystems.spec import FILESYSTEMS, MOUNT_OPTION, FilesystemSpec
from durabench.system.linux import loops, mounts
from durabench.system.scratch.folders import remove_tree, scratch_folder

_CARRIED_BY_ALL = "sync dirsync lazytime noatime discard nodiscard"
#: A target that halts its machine at an error also stops writing there. The image does only that.
_SAFER_OPTIONS = {"errors=panic": "errors=remount-ro"}
#: With these, a file's data bypasses the block layer, where the engine records it.
_DAX_OPTIONS = {"dax", "dax=always"}

# The request and the flags are those of linux/fs.h.
_FS_IOC_GETFLAGS = 0x80086601
_ATTRIBUTES = struct.Struct("=I4x")
_SYNC_FL, _ENCRYPT_FL, _DIRSYNC_FL, _DAX_FL = 0x8, 0x800, 0x10000, 0x2000000
_ATTRIBUTE_OPTIONS_OF_ALL = {_SYNC_FL: "sync", _DIRSYNC_FL: "dirsync"}


def no_image_of_a_mount(target: Target) -> UntestableError:
    return UntestableError(
        f"No image can be made of {target.filesystem}, since another program serves it.",
        "Test the mount itself with --other-client, or with --mount and --unmount. Only durabench plug "
        "can show what a power cut does to its server.",
    )


def like_target(directory: Path, target: Target) -> FilesystemSpec:
    """Return a spec whose image has the features and mount options of ``target`` at ``directory``.

    The spec is proved on a trial image, so this needs root and takes a fraction of a second. It
    raises ``UntestableError`` when no faithful image can be made.
    """
    names = ", ".join(FILESYSTEMS)
    if is_remote(target):
        raise no_image_of_a_mount(target)
    if target.filesystem not in FILESYSTEMS:
        raise UntestableError(
            f"No image can be made of {target.filesystem}.",
            f"--fs with one of {names} would test the saver on a real filesystem, but not this one.",
        )
    plain = FilesystemSpec(target.filesystem)
    check_mountable(plain)
    try:
        with scratch_folder(directory) as scratch:
            spec = replace(plain, options=_options(plain.row, target, scratch))
            return _with_features(spec, plain.row.read_features(scratch), scratch)
    except CannotCopyError as error:
        reason = f"The target {error}."
    except OSError as error:
        reason = f"The target's features cannot be read ({error.strerror})."
    except BadInputError as error:
        reason = str(error)
    raise UntestableError(
        f"No faithful image can be made of this {plain}. {reason}",
        f"To cut the power under a new {plain} with default features, add --fs {plain}.",
    )


def _options(row: Filesystem, target: Target, scratch: Path) -> tuple[str, ...]:
    """Return the mount options that make an image treat files as the target treats those in scratch."""
    in_effect = [*target.mount_options.split(","), *row.unlisted_options(scratch)]
    (attributes,) = _ATTRIBUTES.unpack(query(scratch, _FS_IOC_GETFLAGS, bytes(_ATTRIBUTES.size)))
    if attributes & _DAX_FL or _DAX_OPTIONS.intersection(in_effect):
        raise CannotCopyError("writes straight to persistent memory (DAX)")
    if attributes & _ENCRYPT_FL:
        raise CannotCopyError("is an encrypted directory")
    carried = f"{_CARRIED_BY_ALL} {row.carried}".split()
    options = [
        _SAFER_OPTIONS.get(option, option)
        for option in in_effect
        if MOUNT_OPTION.fullmatch(option) and option.partition("=")[0] in carried
    ]
    # These come last, because an attribute overrides a mount option, as a later option does.
    for attribute, option in {**_ATTRIBUTE_OPTIONS_OF_ALL, **row.attribute_options}.items():
        if attributes & attribute:
            options.append(option)
    return tuple(dict.fromkeys(options))


def _with_features(spec: FilesystemSpec, wanted: Features, scratch: Path) -> FilesystemSpec:
    """Return ``spec`` with the features to ask mkfs for, once a trial image has all that is wanted.

    Each version of mkfs has its own defaults, and rejects the name of a feature that it does not
    know, even to turn it off. So a feature is turned off only after a trial image turns out to have it.
    """
    asked = {name: value for name, value in wanted.items() if value is not False}
    while True:
        spec = replace(spec, features=tuple(asked.items()))
        made = mounts.call_with_private_mounts(partial(_features_of_image, spec, scratch))
        wrong = {name: value for name, value in wanted.items() if made.get(name) != value}
        if not wrong:
            return spec
        if wrong.keys() <= asked.keys():
            raise CannotCopyError(
                f"differs from what {spec.row.package} makes in {', '.join(wrong)}"
            )
        asked |= wrong


def _features_of_image(spec: FilesystemSpec, scratch: Path) -> Features:
    """Make and mount a small, sparse image of ``spec``, and read its features back."""
    folder = Path(tempfile.mkdtemp(prefix="trial-", dir=scratch))
    image, point = folder / "image", folder / "mount"
    try:
        point.mkdir()
        with image.open("xb") as file:
            file.truncate(spec.row.overhead_bytes)
        with loops.attached(image) as loop:
            try:
                with new_filesystem(spec, loop, point):
                    return spec.row.read_features(point)
            except UntestableError as error:
                raise UntestableError(
                    f"No image could be made with the features of this {spec.name}. {error.reason}",
                    f"Upgrade {spec.row.package}, or add --fs {spec.name} for default features.",
                ) from None
    finally:
        remove_tree(folder)
