"""What a target's medium and mount options say about durability."""

import re

from durabench.records.schema import Target

_WITHOUT_FLUSHES = {
    "barrier=0",
    "barrier=none",
    "nobarrier",
    "nostrictsync",
    "volatile",
    "fsync=volatile",
}
_CHANGES_RECOVERY = re.compile(
    r"data=(writeback|journal)|noauto_da_alloc|auto_da_alloc=0|nodelalloc|journal_async_commit"
    r"|nodatacow|nodatasum|dax(=always)?|notreelog|flushoncommit|wsync|sync|dirsync"
)


def _options(filesystem: str, mount_options: str) -> set[str]:
    return {*filesystem.partition(":")[2].split(","), *mount_options.split(",")}


def option_without_flushes(filesystem: str, mount_options: str) -> str:
    """The option, if any, under which fsync never reaches the medium."""
    return min(_options(filesystem, mount_options) & _WITHOUT_FLUSHES, default="")


def why_not_durable(target: Target) -> str:
    """Why nothing on this target is durable, if that is so."""
    if target.volatile:
        return "It lives in memory, so a power cut or a reboot loses everything on it."
    if option := option_without_flushes(target.filesystem, target.mount_options):
        return f"It is mounted with {option}, so no flush reaches the medium."
    return ""


def recovers_alike(first: Target, second: Target) -> bool:
    """Whether a power cut tells the same of both: one filesystem type, mounted to the same effect."""

    def traits(target: Target) -> tuple[str, set[str]]:
        options = _options(target.filesystem, target.mount_options)
        telling = {o for o in options if o in _WITHOUT_FLUSHES or _CHANGES_RECOVERY.fullmatch(o)}
        return target.filesystem.partition(":")[0], telling

    return traits(first) == traits(second)
