"""Adapters for real libraries, each driven through its own public ways to save and to resume.

Importing this package imports none of the libraries. A name with a ``+word`` is another way to use
the same library. ``+fallback`` adds resuming code of our own, which passes over what does not load.
``+durable`` is the library with its one-line fix from ``durabench.integrations``.
"""

from typing import Any

#: For each name: its module under ``strategies``, and the arguments for that module's ``spec``.
LIBRARIES: dict[str, tuple[str, dict[str, Any]]] = {
    "dcp": ("libraries.dcp", {}),
    "dcp+durable": ("libraries.dcp", {"durable": True}),
    "dcp+async": ("libraries.dcp", {"background": True}),
    "dcp+steps": ("libraries.dcp", {"steps": True}),
    "dcp+steps+async": ("libraries.dcp", {"steps": True, "background": True}),
    "dcp+steps+fallback": ("libraries.dcp", {"steps": True, "fallback": True}),
    "save-file": ("libraries.save_file", {}),
    "save-file+durable": ("libraries.save_file", {"durable": True}),
    "safetensors": ("libraries.save_file", {}),
    "lightning": ("libraries.lightning", {}),
    "lightning+durable": ("libraries.lightning", {"durable": True}),
    "lightning+tmpdir": ("libraries.lightning", {"stage_beside": True}),
    "lightning+fallback": ("libraries.lightning", {"fallback": True}),
    "trainer": ("libraries.trainer", {}),
    "trainer+durable": ("libraries.trainer", {"durable": True}),
    "trainer+fallback": ("libraries.trainer", {"fallback": True}),
    "accelerate": ("libraries.accelerate", {}),
    "accelerate+durable": ("libraries.accelerate", {"durable": True}),
    "accelerate+fallback": ("libraries.accelerate", {"fallback": True}),
    "ignite": ("libraries.ignite", {}),
    "ignite+durable": ("libraries.ignite", {"durable": True}),
    "ignite+keep2": ("libraries.ignite", {"n_saved": 2}),
    "ignite+keep2+fallback": ("libraries.ignite", {"n_saved": 2, "fallback": True}),
    "ignite+include-self": ("libraries.ignite", {"include_self": True}),
}
