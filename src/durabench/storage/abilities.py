"""Finds out which file operations a target refuses, and which it accepts without doing them."""

import fcntl
import tempfile
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from durabench.storage import probes
from durabench.system.scratch.folders import remove_tree


@dataclass(frozen=True)
class Finding:
    """What one probe found. With neither field set, the operation worked."""

    #: The system's reason for refusing it.
    refusal: str = ""
    #: What was wrong, although it succeeded.
    flaw: str = ""


@dataclass(frozen=True)
class Ability:
    """One operation that a saver may rely on."""

    label: str
    #: The name under which ``refused_calls`` lists it.
    call: str
    probe: Callable[[Path], str | None]
    #: What can be said if the probe finds nothing wrong.
    success: str = "works"

    def try_in(self, scratch: Path) -> Finding:
        """Run the probe. ``scratch`` is left as it was."""
        folder = Path(tempfile.mkdtemp(prefix="calls-", dir=scratch))
        try:
            (existing := folder / "existing").write_bytes(probes.CONTENTS)
            try:
                return Finding(flaw=self.probe(existing) or "")
            except OSError as error:
                return Finding(refusal=error.strerror or str(error))
        finally:
            remove_tree(folder)


_EXCLUDES = "keeps out a second process on this machine"
ABILITIES = (
    Ability("rename", "rename", probes.rename),
    Ability("rename over", "rename", probes.replace, "replaces an existing file"),
    Ability("rename folder", "folder rename", probes.rename_folder),
    Ability("hard link", "link", probes.link),
    Ability("symbolic link", "symlink", probes.symlink),
    Ability("chmod", "chmod", probes.chmod),
    Ability("fsync", "fsync", probes.fsync, "is accepted"),
    Ability("folder flush", "dirsync", probes.flush_directory, "is accepted"),
    Ability("direct I/O", "direct", probes.direct, "is accepted"),
    Ability("overwrite", "overwrite", probes.overwrite),
    Ability("seek", "seek", probes.seek),
    Ability("append", "append", probes.append),
    Ability("grow a file", "truncate", probes.grow, "works, with ftruncate"),
    Ability("shrink a file", "truncate", probes.shrink, "works, with ftruncate"),
    Ability("truncate path", "truncate by name", probes.truncate_by_name),
    Ability("flock", "lock", partial(probes.excludes, fcntl.flock), _EXCLUDES),
    Ability("POSIX lock", "lock", partial(probes.excludes, fcntl.lockf), _EXCLUDES),
)
#: A call that is a special case of another is not listed if that other is refused too.
_SPECIAL_CASES = {"folder rename": "rename", "truncate by name": "truncate"}


def is_refused(call: str, refused: Mapping[str, str]) -> bool:
    return call in refused or _SPECIAL_CASES.get(call) in refused


def refusals_among(findings: dict[Ability, Finding]) -> dict[str, str]:
    """Return the system's reason for each call that was refused."""
    refused = {ability.call: found.refusal for ability, found in findings.items() if found.refusal}
    return {call: why for call, why in refused.items() if _SPECIAL_CASES.get(call) not in refused}


def refused_calls(scratch: Path) -> dict[str, str]:
    """Return the system's reason for each call that it refuses. ``scratch`` is left as it was."""
    return refusals_among({ability: ability.try_in(scratch) for ability in ABILITIES})
