import re

import pytest

from durabench.records.errors import BadInputError
from durabench.records.schema import Outcome
from tests.support.buggy import DeletesFirst, Sound
from tests.support.commands import public_directory, records

SMALL = {"faults": ["kill"], "engine": "model", "size": "64KiB"}


def test_the_fixture_passes_a_sound_saver_and_fails_one_with_a_window(assert_crash_safe):
    assert_crash_safe(Sound, **SMALL)
    with pytest.raises(pytest.fail.Exception, match=r"(?s)lost.*durabench replay"):
        assert_crash_safe(DeletesFirst, **SMALL)


def test_the_fixture_fails_what_it_could_not_test(assert_crash_safe):
    with pytest.raises(pytest.fail.Exception, match="untested"):
        assert_crash_safe("durable", faults=["power-cut"], engine="live", size="64KiB")


@pytest.mark.long
def test_the_fixture_asks_about_a_storage_only_if_it_is_given_one(assert_crash_safe, capsys):
    cuts = {"faults": ["power-cut"], "engine": "model", "size": "16KiB"}
    assert_crash_safe("durable", **cuts)
    assert "judges the saver alone" in capsys.readouterr().out
    with (
        public_directory("/dev/shm") as memory,
        pytest.raises(pytest.fail.Exception, match="in memory"),
    ):
        assert_crash_safe("durable", **cuts, directory=memory)


@pytest.mark.long
def test_the_fixture_stops_at_the_first_failure(assert_crash_safe):
    with pytest.raises(pytest.fail.Exception, match="lost") as failed:
        assert_crash_safe(DeletesFirst, faults=["kill", "power-cut"], engine="model", size="16KiB")
    result = re.search(r"durabench replay (\S+)", str(failed.value))[1]
    found = records(result, Outcome)
    failed_at = next(n for n, outcome in enumerate(found) if outcome.verdict != "intact")
    # Only the smallest case of that failure may follow it.
    assert [(o.verdict, o.smallest) for o in found[failed_at:]] in (
        [("lost", True)],
        [("lost", False), ("lost", True)],
    )


@pytest.mark.parametrize("limit", [{"budget": "0.001s"}, {"budget": 1e-3}, {"max_states": 2}])
def test_a_search_that_a_limit_cuts_short_fails_with_the_reason(assert_crash_safe, limit):
    # On a busy machine, so short a budget ends the probes before any search.
    reason = r"search\s+stopped\s+after\s+\d+\s+of|budget\s+of\s+0.001\s+s\s+ran\s+out"
    with pytest.raises(pytest.fail.Exception, match=reason):
        assert_crash_safe("durable", faults=["kill"], engine="live", size="16KiB", **limit)


@pytest.mark.parametrize("limit", [{"budget": -1}, {"timeout": 0}, {"max_states": 0}])
def test_a_limit_that_means_nothing_is_refused(assert_crash_safe, limit):
    with pytest.raises(BadInputError):
        assert_crash_safe("durable", **SMALL, **limit)
