"""Where a plan's candidates are tested, and the faults that those places add."""

from collections.abc import Sequence
from typing import NamedTuple

from durabench.records.errors import BadInputError
from durabench.records.verdicts import Fault
from durabench.runs.mounts import probed, with_client, with_mount_faults
from durabench.runs.request import Request
from durabench.runs.targets import images_on, served_on
from durabench.storage.directory import Directory
from durabench.storage.image import hide_mounts_of
from durabench.storage.storage import Storage


class Place(NamedTuple):
    """A storage on which something is tested, and those on which its power is cut."""

    storage: Storage
    cut_on: tuple[Storage, ...]

    @classmethod
    def alone(cls, storage: Storage) -> "Place":
        return cls(storage, (storage,))


def ready(
    places: Sequence[Place], faults: tuple[Fault, ...], request: Request
) -> tuple[list[Place], tuple[Fault, ...]]:
    """Return the places with their mounts probed, and the faults with those that mounts add."""
    faults = with_mount_faults(faults, request, [place.storage for place in places])
    found = []
    for storage, cut_on in places:
        known = probed(storage, faults)
        found.append(Place(known, tuple(known if cut is storage else cut for cut in cut_on)))
    return found, faults


def places_to_crash(
    command: str, request: Request, directory: Directory, faults: tuple[Fault, ...]
) -> tuple[list[Place], tuple[Fault, ...]]:
    """Return the places and faults of ``crash`` or ``audit``.

    An image takes the directory's place for power cuts alone, and a served mount for every fault.
    """
    images = tuple(images_on(directory, request.filesystems))
    if images and Fault.POWER_CUT not in faults:
        raise BadInputError(
            f"With {command}, --fs is for power cuts when it names an image. Add --fault power-cut, or "
            f"drop --fs {images[0].filesystem}."
        )
    places = [Place(directory, images)] if images else []
    places += map(Place.alone, served_on(directory, request.filesystems))
    hide_mounts_of(place.storage for place in places)
    return ready(places or [Place.alone(with_client(directory, request))], faults, request)
