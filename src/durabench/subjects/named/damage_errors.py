"""Decides whether a loader's error names the damage in a checkpoint.

No wording can be demanded of a saver, so the question is turned around. An error names the damage
unless it is an *accident*: a slip of the loader's own code over a value that it never checked, such
as an index into an empty list. Its text would send the user looking for a bug, and not for a bad file.
"""

import dis
import sysconfig
from collections.abc import Iterator
from pathlib import Path

from durabench.subjects.named.variant import is_shortage

#: ``KeyError`` and ``ValueError`` are not here, since they show the field or the text that is wrong.
_SLIPS = (TypeError, AttributeError, IndexError, NameError, ZeroDivisionError)
#: An error at one of these instructions comes from ``raise`` or ``assert``, or from a parser in C.
_DELIBERATE = ("RAISE", "RERAISE", "CALL", "PRECALL")
_LIBRARY_FOLDERS = {sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")}


def names_damage(error: BaseException) -> bool:
    """Whether the error, or one that led to it, tells the user that the files are at fault."""
    return not is_shortage(error) and not all(map(_is_accident, _chain(error)))


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.__cause__ or error.__context__


def _is_accident(error: BaseException) -> bool:
    if not isinstance(error, _SLIPS) or (place := error.__traceback__) is None:
        return False
    while place.tb_next:
        place = place.tb_next
    code = place.tb_frame.f_code
    # A library's parser may trip in any way, and its traceback still shows what was being read.
    if any(Path(code.co_filename).is_relative_to(folder) for folder in _LIBRARY_FOLDERS):
        return False
    reached = [each for each in dis.get_instructions(code) if each.offset <= place.tb_lasti]
    return not reached[-1].opname.startswith(_DELIBERATE)
