"""A verdict with its particulars, before it becomes a record."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from durabench.records.schema import Cell, Outcome
from durabench.records.verdicts import EngineName, Fault, Reason, Verdict


@dataclass(frozen=True)
class Judgement:
    """What the loader made of one crash state. ``Outcome`` explains the fields."""

    verdict: Verdict
    acked_step: int | None = None
    loaded_step: int | None = None
    detail: str = ""
    reason: Reason | None = None

    def outcome(self, cell: Cell, fault: Fault, engine: EngineName, **more: Any) -> Outcome:
        return Outcome(**cell.model_dump(), fault=fault, engine=engine, **vars(self), **more)


def without_path(text: str, directory: Path) -> str:
    """Replace the scratch directory's path, which means nothing to the reader of a shared result."""
    return text.replace(str(directory), "{dir}")
