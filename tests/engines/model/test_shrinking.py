"""A failure shrinks to the first save that shows it, and to the losses that matter."""

import os

import pytest

from durabench.engines.budget import Budget
from durabench.engines.model.engine import ModelEngine
from durabench.records.verdicts import Fault
from tests.engines.model.subjects import PAGE, Script, findings, flush, put, trial
from tests.support.searches import directory, outcomes


def smallest(script, tmp_path, fault=Fault.POWER_CUT):
    found = findings(script, tmp_path, fault, Budget(fail_fast=True))
    (outcome,) = [outcome for outcome in outcomes(found) if outcome.smallest]
    return outcome, trial(found)


def unflushed_shards(check):
    def body():
        for step in range(1, 3):
            script.say(f"begin {step}")
            os.mkdir("new")
            for number in range(12):
                put(f"new/{number}", b"data")
            flush("new")
            os.rename("new", f"step-{step}")
            flush(".")
            script.say(f"ack {step}")
            for number in range(12):
                flush(f"step-{step}/{number}")

    script = Script(body, check=check)
    return script


@pytest.mark.parametrize("needed", [[7], [2, 9]])
def test_only_the_losses_that_matter_are_left_in_the_first_save(tmp_path, needed):
    def check(files):
        return not any(
            all(files.get(f"step-{step}/{number}") == b"" for number in needed)
            for step in range(1, 3)
        )

    outcome, _ = smallest(unflushed_shards(check), tmp_path)
    losses = "; ".join(f"step-1/{number} has 0 bytes in place of 4" for number in needed)
    assert outcome.point == f"after rename new -> step-1: {losses}"


def test_a_kill_moves_to_the_first_call_that_does_harm(tmp_path):
    def body():
        for step in range(1, 4):
            script.say(f"begin {step}")
            with open("f", "wb", buffering=0) as file:
                for _ in range(3):
                    file.write(bytes(2 * PAGE))
            script.say(f"ack {step}")

    script = Script(body, lambda: put("f", bytes(6 * PAGE)))
    script.check = lambda files: len(files["f"]) == 6 * PAGE
    outcome, searched = smallest(script, tmp_path, Fault.KILL)
    assert outcome.position == next(e.position for e in searched.events if e.action == "resize")


@pytest.mark.parametrize("fault", [Fault.KILL, Fault.POWER_CUT])
def test_shrinking_ends_from_every_state(tmp_path, fault):
    def body():
        for step in range(1, 3):
            script.say(f"begin {step}")
            put("new", bytes([step]) * 2 * PAGE)
            os.rename("new", "f")

    def longest_walk(state, steps=0):
        assert steps < 20
        last = list(state.smaller())[-1:]
        return longest_walk(last[0], steps + 1) if last else steps

    def examine(recordings):
        return (max(map(longest_walk, recording.states)) for recording in recordings)

    script = Script(body)
    assert min(ModelEngine().record(script, fault, directory(tmp_path), 0, examine)) > 0
