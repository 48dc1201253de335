"""A writer that needs a call which its mount refuses is unsupported, under the name of that very call."""

import os
from contextlib import suppress
from dataclasses import replace

import pytest

from durabench.engines.live.engine import LiveEngine
from durabench.records.sizes import KIB
from durabench.records.verdicts import Fault, Verdict
from durabench.storage.abilities import refused_calls
from tests.engines.block.subjects import Replacing, flush
from tests.support.limited_fuse import limited_filesystem
from tests.support.searches import directory, found_by, outcomes, planned


def write_at_start(path):
    with path.open("r+b", buffering=0) as file:
        file.write(b"x")


CALLS = {
    "chmod": lambda path: path.chmod(0o640),
    "link": lambda path: os.link(path, path.with_name("other")),
    "symlink": lambda path: path.with_name("other").symlink_to(path.name),
    "seek": write_at_start,
    "truncate": lambda path: os.ftruncate(os.open(path, os.O_WRONLY), 1),
    "append": lambda path: path.open("ab").close(),
    "rename": lambda path: path.rename(path.with_name("other")),
    "fsync": flush,
    "dirsync": lambda path: flush(path.parent),
}


@pytest.fixture(scope="module")
def storage(tmp_path_factory):
    """Several of its refusals have the same errno."""
    with limited_filesystem(tmp_path_factory.mktemp("refusing"), tuple(CALLS)) as mount:
        yield replace(directory(mount), refused=refused_calls(mount))


def control_outcome(storage, then):
    def save(folder, data):
        (folder / "model").write_bytes(data)
        with suppress(OSError):
            os.link(folder / "model", folder / "spare")
        then(folder / "model")

    subject = Replacing("overwrite", KIB, steps=1)
    subject.save = save
    (outcome,) = outcomes(found_by(planned(LiveEngine(), subject, Fault.NONE, storage)))
    return outcome


@pytest.mark.parametrize("call", CALLS)
def test_the_call_that_was_made_is_named(storage, call):
    outcome = control_outcome(storage, CALLS[call])
    assert outcome.verdict is Verdict.UNSUPPORTED
    assert outcome.detail.startswith(f"the target refuses {call} (")


def test_it_is_named_even_if_the_error_has_no_errno(storage):
    def like_native_code(path):
        with suppress(OSError):
            return path.chmod(0o640)
        raise RuntimeError("disk I/O error")

    assert control_outcome(storage, like_native_code).detail.startswith("the target refuses chmod")


def test_a_refusal_that_was_survived_excuses_no_bug(storage):
    assert control_outcome(storage, lambda path: None).verdict is Verdict.INTACT
    assert control_outcome(storage, lambda path: 1 / 0).verdict is Verdict.STUCK
