"""Has the Python scripts of an audited program note their lines, as a user's class does.

Python imports ``sitecustomize`` as it starts, so one is put first on ``PYTHONPATH``. It takes itself off
``sys.path`` again, and imports the one that it hid. If anything goes wrong, the script just has no lines.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from durabench.system.processes import line_notes

#: Any version of Python may run this.
_SITECUSTOMIZE = """\
import os, sys

here = os.path.dirname(os.path.abspath(__file__))
sys.path[:] = [folder for folder in sys.path if folder != here]
ours = sys.modules.pop("sitecustomize")
try:
    import sitecustomize
except ImportError:
    pass
finally:
    sys.modules.setdefault("sitecustomize", ours)
try:
    notes = dict(__name__="durabench_line_notes", __file__={notes!a})
    with open(notes["__file__"], "rb") as file:
        exec(compile(file.read(), "<durabench>", "exec"), notes)
    notes["use_file"](os.path.join(here, "table"))
    if not sys.gettrace():
        notes["follow"]("")
except Exception:
    pass
"""


@contextmanager
def following_scripts(workspace: Path) -> Iterator[dict[str, str]]:
    """Yield the environment variables under which ``source_of`` knows a Python script's lines."""
    folder = workspace / "python"
    folder.mkdir()
    (folder / "sitecustomize.py").write_text(_SITECUSTOMIZE.format(notes=line_notes.__file__))
    # A sparse file would end the script with SIGBUS if the disk were full.
    (folder / "table").write_bytes(bytes(line_notes.TABLE_BYTES))
    with line_notes.using_file(str(folder / "table")):
        search_path = filter(None, [str(folder), os.environ.get("PYTHONPATH")])
        yield {"PYTHONPATH": os.pathsep.join(search_path)}
