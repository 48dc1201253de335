"""Reads from ``/proc`` which files a traced process has mapped for sharing, and at which addresses."""

import os
from collections.abc import Iterable
from contextlib import suppress
from typing import NamedTuple

#: A file's device and inode as the kernel lists them. On an overlay, ``stat`` may give other numbers.
Listed = tuple[bytes, bytes]


class Region(NamedTuple):
    """A range of addresses that shows a part of a file, and whose stores change that file."""

    start: int
    end: int
    offset_bytes: int
    writable: bool
    file: Listed
    name: bytes


def shared_regions(thread_id: int) -> list[Region]:
    with open(f"/proc/{thread_id}/maps", "rb") as maps:
        lines = maps.read().split(b"\n")
    regions = []
    for line in lines:
        if b"s " not in line:
            continue
        addresses, permissions, offset, device, number, *name = line.split(maxsplit=5)
        if permissions.endswith(b"s"):
            start, end = (int(address, 16) for address in addresses.split(b"-"))
            writable = b"w" in permissions
            listed = device, number
            regions.append(Region(start, end, int(offset, 16), writable, listed, b"".join(name)))
    return regions


def files_mapped_by(thread_ids: Iterable[int]) -> set[Listed]:
    """Return the files that any of these threads has mapped for sharing."""
    files: set[Listed] = set()
    read: set[int] = set()
    for thread_id in thread_ids:
        with suppress(FileNotFoundError, ProcessLookupError):
            if thread_id not in read and (regions := shared_regions(thread_id)):
                files.update(region.file for region in regions)
                # The threads of one process have the same mappings.
                read.update(map(int, os.listdir(f"/proc/{thread_id}/task")))
    return files
