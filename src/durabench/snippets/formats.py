"""The file formats of the recipes. A new one is a row here and a template of the same name.

The template defines ``write_tensors(state, file)`` and ``read_tensors(path)``. It writes into a file
that the recipe has opened, so a format can neither rename nor flush.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class FileFormat:
    """What durabench knows about one file format."""

    suffix: str
    #: Whether loading checks the data against checksums.
    loader_verifies: bool = False
    #: False if its code imports durabench's internal modules, which a user must not rely on.
    fit_to_paste: bool = True


FORMATS = {
    "torch": FileFormat(".pt"),
    "safetensors": FileFormat(".safetensors"),
    "numpy": FileFormat(".npz", loader_verifies=True),
    "minidb": FileFormat(".minidb", fit_to_paste=False),
}
