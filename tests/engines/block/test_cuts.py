"""The crash states of made-up traces: all are possible, none repeats, and the needed ones are there."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from durabench.engines.block.cuts import Planner
from durabench.engines.block.log import DiskRequest, Kind
from durabench.engines.block.losses import BLOCK_BYTES
from durabench.engines.block.shrinking import simpler_cuts
from durabench.engines.block.trace import BlockTrace, Mark
from durabench.engines.extents import ExtentMap


def trace_of(text):
    """``w`` writes a block, ``W`` three, ``F`` flushes, ``p`` prints a byte and ``c`` is a write call.

    ``r`` is a rename, and ``_`` leaves a gap on the disk before the next write.
    """
    requests, marks, output, at = [], [], b"", 0
    for letter in text:
        if letter in "wW":
            length = BLOCK_BYTES * (3 if letter == "W" else 1)
            requests.append(DiskRequest(Kind.WRITE, at, at + length, at))
            at += length
        elif letter == "_":
            at += BLOCK_BYTES
        elif letter == "F":
            requests.append(DiskRequest(Kind.FLUSH, 0, 0, at))
        else:
            output += b"." * (letter == "p")
            action = {"c": "write", "r": "rename"}.get(letter)
            kind = "call" if action else "output"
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


def plan(text, quiet=True, seed="0", journal=True, in_focus=lambda output: True, redundant=()):
    return Planner(len, in_focus, seed, journal).plan(trace_of(text), quiet, frozenset(redundant))


def states(text, quiet=True, only_required=False, **more):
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
        for cut, required in plan(text, quiet, **more).cuts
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
    assert len({kept for kept, _ in states("w_w_wF", only_required=True)}) == 8


def test_a_long_write_is_torn():
    assert any(0 < len(kept) < 3 for kept, _ in states("WF", only_required=True))
    assert any(0 < len(kept) < 3 for kept, _ in states("cFWF", quiet=False, only_required=True))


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


@settings(derandomize=True, max_examples=100, deadline=None, database=None)
@given(st.text("wW_Fpcr", max_size=24))
def test_the_seed_has_no_part_in_the_bound(text):
    assert states(text, only_required=True) == states(text, only_required=True, seed="1")


def test_a_run_of_writes_is_one_case_however_long():
    short, long = (states("w" * count + "F", only_required=True) for count in (8, 800))
    assert len(short) == len(long)
    everything = frozenset(range(800))
    assert {everything - {0}, everything - {400}, frozenset(range(400))} < {k for k, _ in long}


@pytest.mark.parametrize("each", ["c", "cwF"])
def test_like_write_calls_are_one_case_and_renames_are_not(each):
    def required(text):
        return len(states(text, quiet=False, only_required=True))

    assert required(each * 10) == required(each * 100)
    assert required("rwF" * 100) > 100
    assert plan("c" * 100).same == 99


def test_cuts_that_differ_only_in_redundant_writes_are_tried_once():
    text = "w_wFwF"
    assert sorted(3 in kept for kept, _ in states(text, redundant={0, 1})) == [False, True]
    assert plan(text, redundant={0, 1}).same == 1
    assert len(states(text)) == 5


def test_the_starting_disk_is_tried_under_one_schedule_only():
    planner, trace = Planner(len, lambda output: True, "0", journal=True), trace_of("pwF")
    first, second = (planner.plan(trace, quiet) for quiet in (True, False))
    assert [cut.flushed for cut, _ in second.cuts] == [2]
    assert len(first.cuts) == 1 + second.same


@settings(derandomize=True, max_examples=200, deadline=None, database=None)
@given(st.text("wWFpr", max_size=20), st.sets(st.integers(0, 4)))
def test_all_that_is_in_focus_is_cut_and_nothing_else(text, focus):
    found = states(text, in_focus=lambda output: len(output) in focus)
    for kept, printed in found:
        assert printed in focus
        so_far = "p".join(text.split("p")[: printed + 1])
        assert len(kept) <= so_far.count("w") + 3 * so_far.count("W")
    for moment in (text[:end] for end in range(len(text) + 1)):
        flushed = moment.rpartition("F")[0]
        blocks = set(range(flushed.count("w") + 3 * flushed.count("W")))
        assert moment.count("p") not in focus or (blocks, moment.count("p")) in found


@settings(derandomize=True, max_examples=50, deadline=None, database=None)
@given(st.text("wW_Fpr", max_size=10))
def test_simpler_cuts_come_earlier_or_lose_less_and_never_go_in_a_circle(text):
    def complexity(cut):
        lost = cut.requests - cut.flushed - len(cut.arrived())
        return bool(cut.arrived()), cut.flushed, cut.position, lost, bool(cut.torn)

    cuts = [cut for cut, _ in plan(text).cuts]
    for cut in cuts:
        offers = list(simpler_cuts(cut, cuts))
        assert all(complexity(offer) < complexity(cut) for offer in offers)
        assert offers or cut == min(cuts, key=complexity)
