"""The records of a result file, one per line.

Files outlive releases: a field is never renamed, removed or given a new meaning, and a new one has a
default. Anything else takes a new ``FORMAT_VERSION`` and a migration.
"""

from typing import Annotated, Final, Literal

from pydantic import BaseModel, ConfigDict, Field, JsonValue, ValidationInfo, field_validator

from durabench.phases import FORMER_NAMES
from durabench.records.host_load import HostLoad
from durabench.records.verdicts import EngineName, Fault, Reason, Verdict

FORMAT_NAME: Final = "durabench"
FORMAT_VERSION: Final = 1
WRITE_BACK_LABEL: Final = "forced write-back"
#: The device of a bank that is in the host's memory.
HOST: Final = "cpu"

#: ``open`` opens a file to change it. ``read`` reads a file, or opens one without the right to write.
Action = Literal[
    "open", "write", "resize", "flush", "close", "rename", "link", "mkdir", "delete", "read"
]
Seconds = Annotated[float, Field(ge=0, allow_inf_nan=False)]
Count = Annotated[int, Field(ge=0, lt=2**63)]


class _Model(BaseModel):
    """The base of every record and of its parts, which never change once they are made."""

    model_config = ConfigDict(frozen=True)


class Machine(_Model):
    """The host that a run was made on."""

    system: str = ""
    kernel: str = ""
    cpu: str = ""
    cores: Count = 0
    memory_bytes: Count = 0
    #: The kernel's ``vm.dirty_*`` settings, by name.
    dirty_pages: dict[str, str] = {}
    #: Versions of Python, durabench and the libraries that took part, by name.
    libraries: dict[str, str] = {}


class BankFacts(_Model):
    """The bank, which is the test checkpoint that a run saved."""

    #: A shape's name, or the name of the checkpoint that the tensors came from.
    shape: str
    size_bytes: Count
    tensors: Count
    #: This bank's size over that of the real model that it stands for, if it stands for one.
    scale: float | None = None
    #: Where the tensors were during the timed saves. A search always has them on the host.
    device: str = HOST

    @property
    def kind(self) -> str:
        """The shape and the device. Times can be ranked only among banks of one kind."""
        return self.shape if self.device == HOST else f"{self.shape} on {self.device}"


class StrategyFacts(_Model):
    """What is known of a strategy before it runs."""

    name: str
    format: str
    #: It is built in, flushes all that it must, and durabench's own tests hold it to the model.
    proven: bool = False
    #: Its loader may open a file that is still being written, because no rename or marker hides it.
    exposes_unfinished_files: bool = False
    #: Its loader checks the data against checksums, and so notices a block that never arrived.
    loader_verifies: bool = False
    #: The Python code that was timed and crashed, for the user to paste. Empty if there is none.
    source: str = ""
    #: For a library as it comes, the line that makes it durable. Empty for any other strategy.
    fix: str = ""


class Wanted(_Model):
    """A strategy and a fault that a run set out to test on a target."""

    target: str
    strategy: str
    format: str
    ranks: Count = 1
    fault: Fault


class Run(_Model):
    """The first record of every file."""

    kind: Literal["run"] = "run"
    format: Literal["durabench"] = FORMAT_NAME
    version: int = FORMAT_VERSION
    #: ``run``, ``crash``, ``audit``, ``train``, ``plug`` or ``bench``.
    command: str
    #: ISO 8601, in UTC.
    started_at: str
    label: str = ""
    workload: str = ""
    seed: int = 0
    #: The rounds of every strategy. An adaptive run gives some of them more, up to ``most_rounds``,
    #: which is 0 in any other run.
    rounds: Count = 0
    most_rounds: Count = 0
    bank: BankFacts | None = None
    #: The flags that give this bank and these searches again. A word in capitals stands for a path.
    flags: list[str] = []
    machine: Machine = Machine()
    strategies: list[StrategyFacts] = []
    #: What it set out to test, so that a search which never ran is missed. The first release did not
    #: record this, and ``None`` marks its files.
    wanted: list[Wanted] | None = None


class MountFacts(_Model):
    """What a network mount did with one small file that was saved with every care.

    The file was written, flushed, closed and renamed, and its directory was flushed. What that save
    loses is not the saver's fault. ``None`` or an empty string means that it could not be tried.
    """

    #: Who runs the client: durabench (``--fs``), the user's commands (``--mount``), or the user, who
    #: has also given a second client (``--other-client``).
    access: Literal["served", "commands", "other-client"]
    #: The client and server of a served mount, in words.
    summary: str = ""
    survives_client_loss: bool | None = None
    survives_power_cut: bool | None = None
    #: Whether it survived that cut when the file was flushed once more, after the rename.
    survives_with_second_flush: bool | None = None
    #: What happened when the link dropped during the save: it arrived all the same, a call raised an
    #: error, every call succeeded although the file never arrived, or a call never returned.
    on_link_loss: Literal["", "arrives", "raises", "vanishes", "hangs"] = ""
    #: What to do about a loss that is the client's fault, and about one that is the server's.
    client_remedy: str = ""
    server_remedy: str = ""


class Target(_Model):
    """Storage under test. Other records refer to it by name, which is unique within a file."""

    kind: Literal["target"] = "target"
    name: str
    filesystem: str
    mount_options: str = ""
    device: str = ""
    #: ``write back``, ``write through``, or empty when unknown.
    write_cache: str = ""
    #: It lives in memory, so nothing on it is durable.
    volatile: bool = False
    #: A scratch filesystem in an image file, which proves nothing about a drive.
    image: bool = False
    #: Whether the filesystem keeps a journal, or ``None`` if that is unknown or does not apply.
    journal: bool | None = None
    #: False if the user asked about a saver alone, and this is only where the test happened to run.
    asked: bool = True
    #: The directory as the user typed it. It is empty if they gave the target a name instead.
    directory: str = ""
    #: For an image on a directory that the user asked about, that directory's own facts.
    host_name: str = ""
    host_filesystem: str = ""
    host_mount_options: str = ""
    #: It is set for a mount on which the loss of the client can be tested.
    mount: MountFacts | None = None


class Cell(_Model):
    """What was saved, how and where: one row of a comparison."""

    target: str
    filesystem: str
    strategy: str
    format: str
    size_bytes: Count
    ranks: Count = 1


class Timing(Cell):
    """One timed save, whose result was loaded and verified. Times count from the call to ``save``."""

    kind: Literal["timing"] = "timing"
    round: Count
    stall_s: Seconds
    ack_s: Seconds
    durable_s: Seconds
    #: On a network mount, until the server had the whole checkpoint. ``None`` if that is unknown.
    at_server_s: Seconds | None = None
    restore_s: Seconds | None = None
    #: Whether the files were confirmed to be out of the page cache before the restore.
    restore_cold: bool = False
    #: The most memory that saving took beyond the bank's own.
    extra_memory_bytes: Count | None = None
    restore_memory_bytes: Count | None = None
    #: The most disk that the strategy's directory held during the save.
    peak_disk_bytes: Count | None = None
    #: Seconds by the value of a ``Phase``. A user's own class may give any names.
    phases_s: dict[str, Seconds] = {}
    #: ``direct`` or ``buffered`` as really used, or empty when the strategy does not tell.
    io_mode: str = ""
    #: Set in a sustained run alone: when this save began, counted from the first.
    sustained_at_s: Seconds | None = None
    #: How busy the machine was with other work meanwhile, or ``None`` if that is unknown.
    load: HostLoad | None = None

    @field_validator("phases_s")
    @classmethod
    def _rename_old_phases(
        cls, phases_s: dict[str, float], so_far: ValidationInfo
    ) -> dict[str, float]:
        """The first release stored the durable writer's two flushes under other names."""
        if so_far.data.get("format") == "own":
            return phases_s
        return {FORMER_NAMES.get(name, name): time_s for name, time_s in phases_s.items()}


class Baseline(_Model):
    """The same number of bytes written and flushed with no serializer."""

    kind: Literal["baseline"] = "baseline"
    target: str
    filesystem: str
    size_bytes: Count
    ranks: Count = 1
    round: Count
    write_s: Seconds
    flush_s: Seconds
    #: ``direct`` or ``buffered``, as really used.
    io_mode: str
    load: HostLoad | None = None


class Outcome(Cell):
    """The verdict on one crash state, or the reason why there was none."""

    kind: Literal["outcome"] = "outcome"
    #: Unique within a file, which gives it out when the record is appended.
    id: str = ""
    fault: Fault
    engine: EngineName
    verdict: Verdict
    acked_step: int | None = None
    loaded_step: int | None = None
    #: What the loader did; for a state that never ran, the reason and the remedy.
    detail: str = ""
    reason: Reason | None = None
    #: Where the fault struck, in words.
    point: str = ""
    #: The ``Trial.id`` that this state belongs to, and its place on that trial's timeline: the
    #: events at this position or before it had happened.
    trial: str = ""
    position: Count | None = None
    #: What the engine needs to rebuild this state from its recording; ``None`` if it cannot.
    replay: dict[str, JsonValue] | None = None
    #: What the job was doing, if that was not an ordinary save: ``Trial.scenario`` explains it.
    scenario: str = ""
    #: The failure was shrunk, and no smaller crash state that was tried failed in the same way.
    smallest: bool = False


class SourceLine(_Model):
    """The line of the user's own code that made a call, directly or through a library."""

    #: The path is relative to the folder that the code was imported from.
    file: str
    line: Count
    function: str = ""
    text: str = ""
    #: The lines of the user's code that led to this one, the nearest first.
    callers: tuple["SourceLine", ...] = ()


class Event(_Model):
    """A mark on a trial's timeline. Positions give order alone, in the engine's own unit."""

    position: Count
    #: ``begin`` and ``ack`` bracket a save, a ``call`` is the writer's, a ``flush`` is of the disk's
    #: cache, and a ``commit`` is a journal commit or write-back that the engine forced.
    kind: Literal["begin", "ack", "call", "flush", "commit"]
    label: str
    #: For a call: what it did, and to which paths, relative to the directory (itself ``.``).
    action: Action | None = None
    paths: list[str] = []
    #: For ``begin`` and ``ack``: the step.
    step: int | None = None
    #: The name of the system call, or empty if the engine does not give it.
    call: str = ""
    #: The model engine alone gives the last two, for a write or a change of size: the file's number
    #: in the recording, and whether the call destroyed bytes that the file already had.
    file: Count | None = None
    overwrites: bool | None = None
    source: SourceLine | None = None

    @property
    def writes_back(self) -> bool:
        """Whether it is a commit that wrote out file data too. Files store that only as the label."""
        return self.kind == "commit" and self.label == WRITE_BACK_LABEL


class Trial(Cell):
    """One recorded run of the writer, and how much of what it could leave was judged."""

    kind: Literal["trial"] = "trial"
    id: str
    fault: Fault
    engine: EngineName
    #: What else the engine did meanwhile, such as forcing journal commits.
    schedule: str = ""
    states_tried: Count
    states_total: Count
    #: Of those, the states that cover every acknowledgement and flush. A pass needs them all.
    required_tried: Count = 0
    required_total: Count = 0
    events: list[Event] = []
    #: The search's bound, in words: which crash states count as required.
    bound: str = ""
    #: The states that are left out of the counts above, because each is the same as one in them.
    states_same: Count = 0
    #: What the job was doing, in words such as "in the first save". It is empty for ordinary saves.
    scenario: str = ""
    #: The search was set to end at its first failure, so a worse one may lie beyond it.
    ends_at_failure: bool = False


class Leak(Cell):
    """Something that a strategy leaves more of after each save or crash. It is only a warning."""

    kind: Literal["leak"] = "leak"
    what: Literal["files", "bytes", "descriptors"]
    per: Literal["save", "crash"]
    #: How much it grew in all, over so many saves or crashes.
    growth: Count
    repeats: Count
    #: A few of the files, relative to the directory.
    examples: list[str] = []
    #: For descriptors: the size of the deleted files whose space they keep from being freed.
    deleted_bytes: Count = 0


class Note(_Model):
    """Something that a reader must know to read the figures rightly."""

    kind: Literal["note"] = "note"
    message: str
    remedy: str = ""


class End(_Model):
    """The last record. A file without one was cut short."""

    kind: Literal["end"] = "end"
    status: Literal["complete", "interrupted", "failed"]
    elapsed_s: Seconds
    #: How many records came before this one, so that a lost line is noticed. Older files do not say.
    records_before: Count | None = None
    #: What the run expected ``elapsed_s`` to be, once it had measured its pace.
    estimated_s: Seconds | None = None


Record = Run | Target | Timing | Baseline | Outcome | Trial | Leak | Note | End
