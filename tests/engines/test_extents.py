from hypothesis import given, settings
from hypothesis import strategies as st

from durabench.engines.extents import Extent, ExtentMap

SIZE = 40
RANGES = st.tuples(st.integers(0, SIZE - 1), st.integers(1, SIZE)).map(
    lambda pair: (pair[0], min(SIZE, sum(pair)))
)


@settings(derandomize=True, max_examples=200, deadline=None, database=None)
@given(st.lists(st.tuples(RANGES, st.sampled_from([None, 0, 1]), st.integers(0, 3))), RANGES)
def test_it_reads_like_a_flat_disk(changes, asked):
    extents, flat = ExtentMap(), [None] * SIZE
    for (start, end), log, shift in changes:
        if log is None:
            extents.clear(start, end)
        else:
            extents.put(Extent(start, end, log, start + shift))
        flat[start:end] = [None if log is None else (log, at + shift) for at in range(start, end)]
    read = [
        (at, (part.log, part.log_offset + at - part.start))
        for part in extents.within(*asked)
        for at in range(part.start, part.end)
    ]
    assert read == [(at, flat[at]) for at in range(*asked) if flat[at]]


def test_a_long_sequential_write_takes_one_extent():
    extents = ExtentMap()
    for block in range(1000):
        extents.put(Extent(block * 8, block * 8 + 8, 0, 64 + block * 8))
    assert len(extents) == 1


def test_equal_mappings_have_equal_extents_whatever_the_order_of_the_writes():
    extents = ExtentMap()
    for start in (16, 0, 8):
        extents.put(Extent(start, start + 8, 0, 64 + start))
    assert list(extents) == [Extent(0, 24, 0, 64)]


def test_a_copy_is_independent():
    extents = ExtentMap()
    extents.put(Extent(0, 8, 0, 0))
    extents.copy().clear(0, 4)
    assert list(extents.within(0, 8)) == [Extent(0, 8, 0, 0)]
