"""The crash states of made-up traces: all are possible, none repeats, and the needed ones are there."""

from hypothesis import given, settings
from hypothesis import strategies as st

from durabench.engines.block.cuts import BLOCK_BYTES, plan
from durabench.engines.block.log import DiskRequest, Kind
from durabench.engines.block.trace import BlockTrace, Mark
from durabench.engines.extents import ExtentMap


def trace_of(text):
    """``w`` writes a block, ``W`` three, ``F`` flushes, ``p`` prints a byte and ``c`` is a call."""
    requests, marks, output, at = [], [], b"", 0
    for letter in text:
        if letter in "wW":
            length = BLOCK_BYTES * (3 if letter == "W" else 1)
            requests.append(DiskRequest(Kind.WRITE, at, at + length, at))
            at += length
        elif letter == "F":
            requests.append(DiskRequest(Kind.FLUSH, 0, 0, at))
        else:
            output += b"." * (letter == "p")
            kind, action = ("output", None) if letter == "p" else ("call", "write")
            marks.append(
                Mark(
                    requests=len(requests),
                    output_bytes=len(output),
                    kind=kind,
                    label=letter,
                    action=action,
                )
            )
    return BlockTrace(requests, marks, 0, output)


def states(text, quiet=True, seed="0", journal=True, only_required=False):
    """The blocks on the disk, and the bytes printed."""
    trace = trace_of(text)
    return [
        (
            frozenset(
                at // BLOCK_BYTES
                for part in trace.disk(ExtentMap(), cut).within(0, 2**40)
                for at in range(part.start, part.end, BLOCK_BYTES)
            ),
            len(trace.output_after(cut.marks)),
        )
        for cut, required in plan(trace, len, seed, quiet, journal)
        if required or not only_required
    ]


@settings(derandomize=True, max_examples=200, deadline=None, database=None)
@given(st.text("wWFpc", max_size=16), st.booleans())
def test_every_state_could_happen_and_none_repeats(text, quiet):
    found = states(text, quiet)
    assert len(set(found)) == len(found)

    def blocks(part):
        return set(range(part.count("w") + 3 * part.count("W")))

    moments = [text[:end] for end in range(len(text) + 1)]
    for kept, printed in found:
        assert any(
            moment.count("p") == printed
            and blocks(moment.rpartition("F")[0]) <= kept <= blocks(moment)
            for moment in moments
        )
    # Each flushed disk is judged against all that was printed before the next flush.
    for moment in moments:
        if text[len(moment) : len(moment) + 1] in ("F", ""):
            flushed = blocks(moment.rpartition("F")[0])
            assert any(kept == flushed and printed >= moment.count("p") for kept, printed in found)


def test_a_few_unflushed_writes_are_tried_in_every_subset():
    assert len({kept for kept, _ in states("wwwF")}) == 8


def test_a_long_write_is_torn():
    assert any(0 < len(kept) < 3 for kept, _ in states("WF"))
    assert any(0 < len(kept) < 3 for kept, _ in states("cFWF", quiet=False))


def test_the_seed_chooses_the_subsets():
    assert states("w" * 30) == states("w" * 30) != states("w" * 30, seed="1")


@settings(derandomize=True, max_examples=200, deadline=None, database=None)
@given(st.text("wWFp", max_size=16))
def test_the_required_states_hold_each_promise_to_what_was_flushed_before_it(text):
    required = states(text, only_required=True)
    for end in (at + 1 for at, letter in enumerate(text) if letter == "p"):
        flushed = text[:end].rpartition("F")[0]
        blocks = set(range(flushed.count("w") + 3 * flushed.count("W")))
        assert any(
            kept == blocks and printed >= text[:end].count("p") for kept, printed in required
        )


def test_without_a_journal_each_write_must_be_tried_alone_and_left_out_alone():
    everything = frozenset(range(30))
    singles = {kept for n in everything for kept in (frozenset({n}), everything - {n})}
    assert singles <= {kept for kept, _ in states("w" * 30, journal=False, only_required=True)}
    assert not singles <= {kept for kept, _ in states("w" * 30)}
