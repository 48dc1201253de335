"""The flags that several commands share."""

from pathlib import Path
from typing import Annotated

import typer

_LARGEST_SEED = 2**62
_MOST_RANKS = 256
_STOPPED_EARLY = (
    "If this stops a search before it has finished its bound, and no loss was found, the result is "
    "unknown."
)

Strategies = Annotated[
    list[str] | None,
    typer.Option(
        "--strategy",
        metavar="S",
        help="A recipe (overwrite, new-file, rename or marker, then any of +fsync, +dirsync, +async), "
        "a name such as durable or lightning, or your own module:Class. Repeatable.",
    ),
]
Formats = Annotated[
    list[str] | None,
    typer.Option(
        "--format",
        metavar="F",
        help="For recipes: torch, safetensors, numpy or minidb. Repeatable.",
    ),
]
Filesystems = Annotated[
    list[str] | None,
    typer.Option(
        "--fs",
        metavar="FS[:OPTIONS]",
        help="A scratch ext4, xfs or btrfs, as in ext4:data=writeback. Or a network mount with a "
        "server of its own: sshfs, s3fs, rclone or nfs, as in nfs:async. Needs root. Repeatable.",
    ),
]
Mount = Annotated[
    str | None,
    typer.Option(
        metavar="CMD",
        help="A shell command that mounts your storage at DIR, which is {dir}. durabench kills what it "
        "starts, and runs it again. {cache} is a new folder for the client's cache.",
    ),
]
Unmount = Annotated[
    str | None,
    typer.Option(metavar="CMD", help="A shell command that unmounts what --mount mounted."),
]
OtherClient = Annotated[
    str | None,
    typer.Option(
        metavar="DIR",
        help="The same directory through a second mount. It shows what the loss of the first client "
        "would leave, and needs no root.",
    ),
]
Faults = Annotated[
    list[str] | None,
    typer.Option(
        "--fault",
        metavar="F",
        help="kill, io-error and power-cut are the default, and on a network mount client-loss and "
        "link-loss too. The others are overlap, stale, clock and bit-rot. Or give all, or none. "
        "Repeatable.",
    ),
]
Engine = Annotated[
    str | None,
    typer.Option(
        metavar="E",
        help="Use only live (kills and I/O errors), block (power cuts), model (kills and power "
        "cuts) or mount (the faults of network mounts).",
    ),
]
Seed = Annotated[
    int | None,
    typer.Option(
        min=0, max=_LARGEST_SEED, metavar="N", help="Seeds the bank, the order and the faults."
    ),
]
Budget = Annotated[
    str | None,
    typer.Option(
        metavar="TIME",
        help="The time for each search of crash states; 0 for no limit. By default a search "
        "finishes its bound, for up to 10 minutes. " + _STOPPED_EARLY,
    ),
]
MaxStates = Annotated[
    int | None,
    typer.Option(
        min=1, metavar="N", help="The most crash states in each search. " + _STOPPED_EARLY
    ),
]
Timeout = Annotated[
    str | None,
    typer.Option(
        metavar="TIME", help="When a save or load counts as hung: 20 s, and 1 s per 10 MB."
    ),
]
Ranks = Annotated[
    int | None,
    typer.Option(
        min=1, max=_MOST_RANKS, metavar="N", help="Shard the bank over N processes on this host."
    ),
]
Label = Annotated[str, typer.Option(metavar="TEXT", help="Names this run in reports.")]
FileLabels = Annotated[
    list[str] | None,
    typer.Option(
        "--label", metavar="TEXT", help="Your name for a file's storage. Give one for each file."
    ),
]
MarkdownFile = Annotated[Path | None, typer.Option(metavar="FILE", help="Write Markdown.")]
Out = Annotated[
    str | None,
    typer.Option(
        metavar="FILE|DIR/",
        help="The result file, or a directory for a new one; results/ by default. An earlier result "
        "of that name is moved aside.",
    ),
]
FailFast = Annotated[
    bool, typer.Option("--fail-fast", help="Stop at the first crash state that is not intact.")
]
Junit = Annotated[
    Path | None, typer.Option(metavar="FILE", help="Also write the verdicts as JUnit XML.")
]
DryRun = Annotated[bool, typer.Option("--dry-run", help="Show the plan and its needs, and stop.")]
