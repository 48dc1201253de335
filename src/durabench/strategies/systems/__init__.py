"""Three existing checkpoint systems, each as two strategies.

One is durabench's version of the system. The other, named ``-original``, does what the original system
does, in the same order, and so has its weaknesses.
"""

from typing import Any

#: For each name: its module under ``strategies``, and the arguments for that module's ``spec``.
SYSTEMS: dict[str, tuple[str, dict[str, Any]]] = {
    "saver": ("systems.ours", {"name": "saver"}),
    "saver-original": ("systems.saver_original", {}),
    "model-loader": ("systems.ours", {"name": "model-loader", "copies": 1}),
    "model-loader-original": ("systems.model_loader_original", {}),
    "snapshot": (
        "systems.ours",
        {"name": "snapshot", "format_name": "minidb", "serializer": "protobuf"},
    ),
    "snapshot-original": ("systems.snapshot_original", {}),
}
