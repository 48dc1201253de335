"""The line that makes each library's checkpoints durable, for a report to print.

The strategy ``NAME+durable`` is that library with this line.
"""

_LINES = {
    "accelerate": "from durabench.integrations.accelerate import Accelerator",
    "dcp": "from durabench.integrations.dcp import FileSystemWriter"
    "  # Pass one as storage_writer=.",
    "ignite": "from durabench.integrations.ignite import DiskSaver  # Resume from its latest().",
    "lightning": "from durabench.integrations.lightning import ModelCheckpoint",
    "save-file": "from durabench import save_safetensors as save_file",
    "trainer": "from durabench.integrations.trainer import Trainer",
}


def one_line(library: str) -> str:
    """Return the import that takes the place of the library's own."""
    return _LINES[library]
