"""The places in which a run saves: directories, and scratch filesystems on them."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from pathlib import Path

from durabench.records.errors import BadInputError
from durabench.records.names import quoted
from durabench.records.schema import Cell, Target
from durabench.storage.abilities import refused_calls
from durabench.storage.facts import check_directory, describe_target
from durabench.storage.filesystems import FilesystemSpec
from durabench.storage.images import evict_image, image_target
from durabench.strategies.contract import StrategySpec
from durabench.strategies.sharded import SHARED
from durabench.system.linux.cache import evict_tree, flush_tree
from durabench.system.processes.teams import Team
from durabench.system.scratch.folders import scratch_folder


@dataclass(frozen=True)
class Place:
    directory: Path
    target: Target
    #: Set for a scratch filesystem, whose image is kept in ``directory``.
    filesystem: FilesystemSpec | None = None
    #: The calls that it does not allow, each with the system's reason.
    refused: dict[str, str] = field(default_factory=dict, compare=False)
    #: For each rank, the lowest rank that sees the same directory as it does.
    hosts: tuple[int, ...] = (0,)

    def cell(self, strategy: StrategySpec, size_bytes: int) -> Cell:
        return Cell(
            target=self.target.name,
            filesystem=self.target.filesystem,
            strategy=strategy.name,
            format=strategy.format,
            size_bytes=size_bytes,
            ranks=len(self.hosts),
        )

    @contextmanager
    def fresh(self, room_bytes: int) -> Iterator[Path]:
        """An empty directory here, or on a newly made image: no measurement inherits from another."""
        with scratch_folder(self.directory) as scratch:
            # This commits the deletion of the last one's files, which would else be timed with ours.
            flush_tree(scratch)
            if self.filesystem is None:
                yield scratch
                return
            with image_target(scratch, self.filesystem, room_bytes) as mounted:
                yield mounted

    @contextmanager
    def fresh_for(self, team: Team, room_bytes: int) -> Iterator[Path]:
        """As ``fresh``, but made once for all the ranks that share this directory."""
        maker = self.hosts[team.rank]
        with self.fresh(room_bytes) if team.rank == maker else nullcontext() as made:
            names = team.gather(made and made.relative_to(self.directory))
            yield self.directory / str(names[maker])
            team.gather("no rank is using it any more")

    def evict(self, directory: Path) -> bool:
        """Whether the files in a ``fresh`` directory are now out of every cache that we can see."""
        cold = evict_tree(directory)
        return cold and evict_image(directory) if self.filesystem else cold

    def image(self, filesystem: FilesystemSpec) -> "Place":
        target = Target(
            name=f"{filesystem} image on {self.target.name}",
            filesystem=str(filesystem),
            mount_options=",".join(filesystem.options),
            volatile=self.target.volatile,
            image=True,
        )
        return Place(self.directory, target, filesystem, hosts=self.hosts)


def _named(text: str) -> tuple[str, Path]:
    """``NAME=DIR``, unless the whole of it is a path."""
    name, equals, rest = text.partition("=")
    if equals and name and rest and "/" not in name and not Path(text).exists():
        return name, Path(rest).expanduser()
    if not text:
        raise BadInputError("A directory's name is empty. Give a path, or . for this directory.")
    path = Path(text).expanduser()
    return str(path.absolute() if text == "." else path), path


def find_places(texts: Sequence[str]) -> list[Place]:
    places: dict[str, Place] = {}
    for text in texts or ["."]:
        name, directory = _named(text)
        check_directory(directory)
        if name in places:
            raise BadInputError(
                f"The target {quoted(name)} is given twice. To compare a directory with itself, "
                "name each: first=DIR second=DIR."
            )
        with scratch_folder(directory) as scratch:
            refused = refused_calls(scratch)
        places[name] = Place(directory.resolve(), describe_target(directory, name), None, refused)
    return list(places.values())


def as_seen_by(team: Team, place: Place, ranks: int) -> Place:
    """Finds out which ranks share the directory, by having each look for the others' folders."""
    if team.size == 1:
        return replace(place, hosts=(0,) * ranks)
    with scratch_folder(place.directory) as mine:
        names = team.gather(mine.relative_to(place.directory))
        first = next(n for n, name in enumerate(names) if (place.directory / name).exists())
        found = team.gather((first, place.refused))
    hosts = tuple(first for first, _ in found)
    refused = {call: reason for _, theirs in found for call, reason in theirs.items()}
    if len(set(hosts)) > 1:
        refused[SHARED] = "each host has its own"
    return replace(place, hosts=hosts, refused=refused)


def directories_of(texts: Sequence[str]) -> list[Path]:
    return [_named(text)[1] for text in texts or ["."]]
