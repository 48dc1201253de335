"""The mistakes that a report can name as the cause of an unsafe crash state."""

from dataclasses import dataclass
from enum import Enum, StrEnum, auto

from durabench.records.schema import Event


class CauseKind(Enum):
    """One well-known mistake. Of a search's states, the report shows one with the earliest kind here."""

    CHANGES_VALUES = auto()
    RESUMES_WRONGLY = auto()
    SORTS_AS_TEXT = auto()
    DELETES_NEEDED_FILE = auto()
    TRUNCATES_MAPPED_FILE = auto()
    HIDES_ERROR = auto()
    HIDES_ERROR_IN_LOAD = auto()
    NOT_RESET_AFTER_ERROR = auto()
    HANGS_AFTER_ERROR = auto()
    WRITES_IN_LOAD = auto()
    TRIPS_OVER_LEFTOVERS = auto()
    COPIES_INTO_PLACE = auto()
    COPIES_INSTEAD_OF_RENAMING = auto()
    OVERWRITES_IN_PLACE = auto()
    WRITES_AFTER_FLUSH = auto()
    RENAMES_BEFORE_FLUSH = auto()
    NEVER_FLUSHES_FILE = auto()
    REPLACES_IN_TWO_STEPS = auto()
    DELETES_EARLY = auto()
    NEVER_FLUSHES_DIRECTORY = auto()
    FLUSHES_DISABLED = auto()
    NO_JOURNAL = auto()
    MOVES_POINTER_EARLY = auto()
    REPLACES_FILES_SEPARATELY = auto()
    EXPOSES_INCOMPLETE_FILE = auto()
    COUNTS_ON_UNFLUSHED_NAME = auto()
    LOADS_TEMPORARY_FILE = auto()
    LETS_SAVES_OVERLAP = auto()
    PREFERS_HIGHEST_STEP = auto()
    ORDERS_BY_TIME = auto()
    TRUSTS_DAMAGED_DATA = auto()
    HIDES_DAMAGE = auto()
    MOUNT_KEEPS_DATA_ON_CLIENT = auto()
    MOUNT_HIDES_ERROR = auto()
    MOUNT_HANGS = auto()
    SERVER_LOSES_FLUSHED_DATA = auto()
    MOUNT_RENAMES_IN_STEPS = auto()
    MOUNT_DROPS_DIRECTORY_FLUSH = auto()


#: The mistakes that leave a file's data unflushed.
UNFLUSHED_DATA = (
    CauseKind.RENAMES_BEFORE_FLUSH,
    CauseKind.NEVER_FLUSHES_FILE,
    CauseKind.WRITES_AFTER_FLUSH,
)


class Party(StrEnum):
    """Who can be at fault. The mount is the client with its options, or else a local filesystem."""

    SAVER = "saver"
    MOUNT = "mount"
    SERVER = "server"


@dataclass(frozen=True)
class Cause:
    """Why a crash state was probably unsafe, and what to change."""

    kind: CauseKind
    #: The files that the mistake harmed in this state. It is empty if the fault is not in any file.
    paths: tuple[str, ...]
    explanation: str
    fix: str
    #: The other mistakes that fit the state as well. The paths and both texts cover them too.
    other_kinds: tuple[CauseKind, ...] = ()
    #: The call that shows the mistake, if the kind and the paths do not tell which it is.
    call: Event | None = None
    #: Who is at fault. There are two where each has a mistake of its own.
    at_fault: tuple[Party, ...] = (Party.SAVER,)
    #: It is false on a mount where the flush of a directory would have changed nothing.
    directory_flush_helps: bool = True
