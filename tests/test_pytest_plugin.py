import pytest

from tests.support.buggy import DeletesFirst, Sound
from tests.support.commands import public_directory

SMALL = {"faults": ["kill"], "engine": "model", "size": "64KiB"}


def test_the_fixture_passes_a_sound_saver_and_fails_one_with_a_window(assert_crash_safe):
    assert_crash_safe(Sound, **SMALL)
    with pytest.raises(pytest.fail.Exception, match=r"(?s)lost.*durabench replay"):
        assert_crash_safe(DeletesFirst, **SMALL)


def test_the_fixture_fails_what_it_could_not_test(assert_crash_safe):
    with pytest.raises(pytest.fail.Exception, match="untested"):
        assert_crash_safe(Sound, faults=["power-cut"], engine="live", size="64KiB")


def test_the_fixture_asks_about_a_storage_only_if_it_is_given_one(assert_crash_safe, capsys):
    cuts = {"faults": ["power-cut"], "engine": "model", "size": "16KiB"}
    assert_crash_safe("durable", **cuts)
    assert "judges the saver alone" in capsys.readouterr().out
    with (
        public_directory("/dev/shm") as memory,
        pytest.raises(pytest.fail.Exception, match="in memory"),
    ):
        assert_crash_safe("durable", **cuts, directory=memory)
