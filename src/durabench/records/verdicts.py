"""The words for what went wrong, what made it go wrong, and what the loader got back."""

from collections.abc import Iterable
from enum import StrEnum


class Fault(StrEnum):
    """What goes wrong during a save. ``NONE`` is the control run, in which nothing does."""

    NONE = "none"
    KILL = "kill"
    IO_ERROR = "io-error"
    POWER_CUT = "power-cut"
    CLIENT_LOSS = "client-loss"
    LINK_LOSS = "link-loss"
    OVERLAP = "overlap"
    STALE = "stale"
    CLOCK = "clock"
    BIT_ROT = "bit-rot"

    @property
    def local_like(self) -> "Fault":
        """The fault whose scenarios it shares. A lost client stops a job, and a lost link fails calls."""
        return {Fault.CLIENT_LOSS: Fault.KILL, Fault.LINK_LOSS: Fault.IO_ERROR}.get(self, self)


#: The faults that run by default. A strategy is recommended only if it is safe under them all.
DEFAULT_FAULTS = (Fault.KILL, Fault.IO_ERROR, Fault.POWER_CUT)
#: On a network or object-store mount, these run by default too. No other storage can have them.
MOUNT_FAULTS = (Fault.CLIENT_LOSS, Fault.LINK_LOSS)
#: These run only when they are asked for, since a saver's contract does not promise to survive them.
NAMED_FAULTS = (Fault.OVERLAP, Fault.STALE, Fault.CLOCK, Fault.BIT_ROT)


class EngineName(StrEnum):
    """The engine that made a crash state, which tells what its verdict is worth."""

    LIVE = "live"
    BLOCK = "block"
    MODEL = "model"
    MOUNT = "mount"
    PLUG = "plug"

    @property
    def simulated(self) -> bool:
        """Whether its faults strike an image or a model of the target, and not the target itself."""
        return self in (EngineName.BLOCK, EngineName.MODEL)


class Verdict(StrEnum):
    """What the loader made of one crash state, in order from worst to best.

    A state that was not tested ranks below an intact one, so that passes can never hide it.
    """

    CORRUPT = "corrupt"
    LOST = "lost"
    FAILED = "failed"
    STUCK = "stuck"
    ROLLED_BACK = "rolled-back"
    UNSUPPORTED = "unsupported"
    UNTESTED = "untested"
    INTACT = "intact"

    @property
    def tested(self) -> bool:
        return self not in (Verdict.UNSUPPORTED, Verdict.UNTESTED)

    @property
    def unsafe(self) -> bool:
        return self.tested and self is not Verdict.INTACT


class Reason(StrEnum):
    """A fact about a crash state that its verdict alone does not tell."""

    #: A call was made to fail, and the writer acknowledged the step all the same.
    HID_ERROR = "hid-error"
    #: The power was cut in the save after one whose flush of a directory had failed.
    CUT_AFTER_ERROR = "cut-after-error"
    #: The fault struck inside one call, which the mount carries out as several requests.
    INSIDE_CALL = "inside-call"
    #: Unflushed files were emptied by hand, since the test could not tell whether they would be lost.
    LOSS_ASSUMED = "loss-assumed"
    #: The writer raised, died or hung when it should not have.
    WRITER_FAILED = "writer-failed"
    #: The loader returned the right tensors with wrong values in them.
    WRONG_VALUES = "wrong-values"
    #: The filesystem did not mount after the fault.
    UNMOUNTABLE = "unmountable"
    #: The target does not allow a call that the strategy needs.
    CALL_REFUSED = "call-refused"
    #: The target had no room left, and it was not the subject that had filled it.
    TARGET_FULL = "target-full"
    #: The machine kept the subject waiting past its time limit, or ran short of memory.
    MACHINE_TROUBLE = "machine-trouble"
    #: durabench itself failed, or its adapter for a library did.
    HARNESS_FAILED = "harness-failed"
    #: The run ended without the fault having struck.
    FAULT_MISSED = "fault-missed"
    #: The model was to check another engine's pass, and could not.
    NO_SECOND_OPINION = "no-second-opinion"
    #: An audit's check passed without being told where the crash state is.
    BLIND_CHECK = "blind-check"
    #: Two runs of a training script differ with no fault, so its last checkpoint was not compared.
    NOT_DETERMINISTIC = "not-deterministic"
    #: A training script goes wrong in this way even when it is stopped between saves.
    RESUMES_WRONGLY = "resumes-wrongly"
    #: The last three are given only to passes stored by the first release: see ``first_release``.
    FEW_STATES = "few-states"
    IMAGE_HAD_JOURNAL = "image-had-journal"
    CUT_NOT_CONFIRMED = "cut-not-confirmed"


_RANK = {verdict: rank for rank, verdict in enumerate(Verdict)}


def worst(verdicts: Iterable[Verdict]) -> Verdict:
    """Return the worst verdict. Having no verdict at all counts as untested."""
    return min(verdicts, key=_RANK.__getitem__, default=Verdict.UNTESTED)
