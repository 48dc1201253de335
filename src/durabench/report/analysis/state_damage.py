"""Says which of the unflushed changes a power cut really lost, as far as its outcome records that.

The model engine stores the choices that define a crash state, so that ``replay`` can rebuild it. They
name the files and the changes of name that were lost. The block engine's choices are about disk blocks,
and so any unflushed change may be among its losses.
"""

from dataclasses import dataclass

from pydantic import BaseModel, JsonValue, ValidationError

from durabench.records.schema import Outcome
from durabench.records.verdicts import EngineName


class _StoredFile(BaseModel):
    """What one file holds in a state of the model, as ``Outcome.replay`` stores it."""

    node: int
    version: int
    size_bytes: int | None = None
    patches: list[JsonValue] = []


class _StoredState(BaseModel):
    """A state of the model, as ``Outcome.replay`` stores it."""

    cut: int
    undone: list[int] = []
    fates: list[_StoredFile] = []
    others: str = "kept"


@dataclass(frozen=True)
class StateDamage:
    """The losses of one power cut. With no arguments, it stands for losses that are not known."""

    #: The positions of the events whose change of name was undone.
    undone: frozenset[int] | None = None
    #: The numbers of the files that were singled out, either to lose data or to keep all of it.
    damaged_files: frozenset[int] = frozenset()
    spared_files: frozenset[int] = frozenset()
    other_files_damaged: bool = True
    #: Those other files came back with zeros in them, and not merely with their earlier contents.
    other_files_garbled: bool = False

    @property
    def known(self) -> bool:
        return self.undone is not None

    def surely_undid(self, position: int) -> bool:
        return self.undone is not None and position in self.undone

    def may_have_undone(self, position: int) -> bool:
        return self.undone is None or position in self.undone

    def surely_damaged(self, number: int | None) -> bool:
        """Return whether a file that has unflushed data is known to have lost some of it."""
        return self.known and number is not None and self.may_have_damaged(number)

    def surely_garbled(self, number: int | None) -> bool:
        """Return whether a file that has unflushed data is known to hold no whole version."""
        singled_out = number in self.damaged_files or number in self.spared_files
        return self.other_files_garbled and number is not None and not singled_out

    def may_have_damaged(self, number: int | None) -> bool:
        """Return whether a file lost unflushed data. Earlier releases stored no numbers for files."""
        if number is None:
            return self.other_files_damaged or bool(self.damaged_files)
        if number in self.spared_files:
            return False
        return self.other_files_damaged or number in self.damaged_files


def damage_of(outcome: Outcome) -> StateDamage:
    if outcome.engine is not EngineName.MODEL or not outcome.replay or outcome.position is None:
        return StateDamage()
    try:
        state = _StoredState.model_validate(outcome.replay.get("state"))
    except ValidationError:
        return StateDamage()
    spared = {
        file.node
        for file in state.fates
        if file.version == state.cut and file.size_bytes is None and not file.patches
    }
    # The operation just before the cut has the state's own position.
    offset = outcome.position - (state.cut - 1)
    return StateDamage(
        undone=frozenset(index + offset for index in state.undone),
        damaged_files=frozenset({file.node for file in state.fates} - spared),
        spared_files=frozenset(spared),
        other_files_damaged=state.others != "kept",
        other_files_garbled=state.others in ("zeroed", "holed"),
    )
