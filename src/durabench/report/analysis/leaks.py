"""Words the warning for each leak: what grows, by how much, and how to stop it."""

from collections import defaultdict
from collections.abc import Iterable

from durabench.records.cells import Row
from durabench.records.schema import Leak, Note
from durabench.records.sizes import format_size
from durabench.report.labels import row_name
from durabench.report.wording import clipped, counted, listed

_MOST_EXAMPLES, _MOST_EXAMPLE_CHARACTERS = 3, 80
_CLOSE_FILES = (
    "Close every file that a save opens, in a `with` or `finally` block. Otherwise a long job fails "
    "with EMFILE."
)
_REMEDY_FOR_FILES = {
    "save": "Delete old checkpoints and temporary files once the new checkpoint is durable, or "
    "the disk will fill. If you keep them on purpose, there is nothing to do.",
    "crash": "Remove what an unfinished save left at the start of the next one, or give temporary "
    "files a fixed name.",
}


def leak_warnings(leaks: Iterable[Leak]) -> list[Note]:
    """Return a warning for each strategy and remedy. Files and their bytes grow together, so share one."""
    alike: dict[tuple[Row, str, bool], dict[str, Leak]] = defaultdict(dict)
    for leak in leaks:
        alike[Row.of(leak), leak.per, leak.what == "descriptors"].setdefault(leak.what, leak)
    return [_warning(list(by_what.values())) for by_what in alike.values()]


def _warning(leaks: list[Leak]) -> Note:
    first = leaks[0]
    # They may have been counted over different numbers of saves or crashes.
    amounts_by_time: dict[str, list[str]] = defaultdict(list)
    for leak in leaks:
        amounts_by_time[_repeats(leak)].append(_amount(leak))
    growth = ", and ".join(
        f"{listed(grown)} after {time}" for time, grown in amounts_by_time.items()
    )
    message = f"{row_name(Row.of(first))} on {first.target} has a leak: it left {growth}."
    examples = [clipped(path, _MOST_EXAMPLE_CHARACTERS) for one in leaks for path in one.examples]
    if examples:
        message += f" For example: {', '.join(list(dict.fromkeys(examples))[:_MOST_EXAMPLES])}."
    if first.deleted_bytes:
        message += f" They keep {format_size(first.deleted_bytes)} of deleted files on the disk."
    remedy = _CLOSE_FILES if first.what == "descriptors" else _REMEDY_FOR_FILES[first.per]
    return Note(message=message, remedy=f"{remedy} A leak changes no verdict.")


def _amount(leak: Leak) -> str:
    if leak.what == "bytes":
        return f"{format_size(leak.growth)} more"
    return counted(leak.growth, "more file" if leak.what == "files" else "more open descriptor")


def _repeats(leak: Leak) -> str:
    if leak.per == "crash" and leak.repeats != 1:
        return f"{leak.repeats:,} crashes"
    return counted(leak.repeats, leak.per)
