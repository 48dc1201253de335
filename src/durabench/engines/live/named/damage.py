"""Chooses the ways in which one file is damaged. Nothing here knows the format of the file."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

_BLOCK_BYTES = 4096
#: A file up to this size is a pointer, an index or a checksum, in which every byte may count.
_SMALL_BYTES = _BLOCK_BYTES
_FLIPS_IN_A_SMALL_FILE = 16
#: Tensors and names cannot be found in a compressed file, so these places stand for them.
_SHARES_OF_A_FILE = (0.25, 0.75)
#: The middle of a tensor tells it from others only if it has a few bytes.
_LEAST_SAMPLE_BYTES = 4
_OPTIONAL_FLIPS = 64


@dataclass(frozen=True)
class Damage:
    """One injury to a file."""

    kind: Literal["flip", "zeros", "cut"]
    offset_bytes: int
    #: What lies there, in words such as "its head".
    place: str
    required: bool = True

    def applied(self, data: bytes) -> bytes:
        start, end = self.span(len(data))
        if self.kind == "cut":
            return data[:start]
        # The lowest bit turns a digit into a digit, which a parser accepts.
        wrong = bytes([data[start] ^ 1]) if self.kind == "flip" else bytes(end - start)
        return b"".join((data[:start], wrong, data[end:]))

    def span(self, size_bytes: int) -> tuple[int, int]:
        if self.kind == "zeros":
            start = self.offset_bytes // _BLOCK_BYTES * _BLOCK_BYTES
            return start, min(start + _BLOCK_BYTES, size_bytes)
        return self.offset_bytes, size_bytes if self.kind == "cut" else self.offset_bytes + 1

    def described(self, name: str) -> str:
        done = {"flip": "a bit flipped in", "zeros": "a block zeroed in", "cut": "the tail cut off"}
        return f"with {done[self.kind]} {name}, at byte {self.offset_bytes:,} ({self.place})"


def damages_to(data: bytes, samples: Mapping[str, Sequence[bytes]]) -> list[Damage]:
    """Return the injuries to try. ``samples`` has some bytes of each tensor, at each step."""
    if not (size_bytes := len(data)):
        return []
    tensors, names = _tensors_in(data, samples), _names_in(data, samples)
    middle = (size_bytes // 2, "its middle")
    chief = [tensors[len(tensors) // 2] if tensors else middle, *names[:1]]
    chief += [(0, "its head"), (size_bytes - 1, "its tail")]
    damages = [Damage(kind, *place) for kind in ("flip", "zeros", "cut") for place in chief]
    # A checksum may cover only some of the tensors, or only one of two lists of names.
    damages += [Damage("flip", *place) for place in (*tensors, *names)]
    if size_bytes <= _SMALL_BYTES:
        damages += _spread(size_bytes, _FLIPS_IN_A_SMALL_FILE, required=True)
    elif not tensors:
        damages += [Damage("flip", int(s * size_bytes), "its body") for s in _SHARES_OF_A_FILE]
    damages += _spread(size_bytes, _OPTIONAL_FLIPS, required=False)
    different: dict[object, Damage] = {}
    for damage in damages:
        start, end = damage.span(size_bytes)
        if damage.kind != "zeros" or any(data[start:end]):
            different.setdefault((damage.kind, start), damage)
    return list(different.values())


def _spread(size_bytes: int, count: int, required: bool) -> Iterator[Damage]:
    for number in range(count):
        yield Damage("flip", size_bytes * number // count, "its body", required)


def _tensors_in(data: bytes, samples: Mapping[str, Sequence[bytes]]) -> list[tuple[int, str]]:
    places = []
    for name, at_each_step in samples.items():
        telling = (sample for sample in at_each_step if len(sample) >= _LEAST_SAMPLE_BYTES)
        offsets = (data.find(sample) for sample in telling if any(sample))
        places += [(offset, f"the values of {name}") for offset in offsets if offset >= 0]
    return sorted(places)


def _names_in(data: bytes, samples: Mapping[str, Sequence[bytes]]) -> list[tuple[int, str]]:
    """Return the first and the last place where a tensor's name is written."""
    names = [name.encode() for name in samples]
    found = sorted({at for name in names for at in (data.find(name), data.rfind(name)) if at >= 0})
    return [(offset, "a tensor's name") for offset in (*found[:1], *found[-1:])]
