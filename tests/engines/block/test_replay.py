import json
import os

import pytest

from durabench.engines import recordings
from durabench.engines.block.replay import rebuilt
from durabench.records.errors import BadInputError
from durabench.records.sizes import KIB
from durabench.records.verdicts import Verdict
from tests.engines.block.subjects import FILESYSTEMS, Replacing, findings, left_behind
from tests.support.searches import outcomes


def recorded(folder, recipe, filesystem="ext4", states=6):
    subject = Replacing(recipe, 64 * KIB)
    found = findings(subject, filesystem, folder, states=states, recordings=folder / "kept")
    return subject, outcomes(found)


def files(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("filesystem", [*FILESYSTEMS, "ext4:barrier=0"])
def test_each_state_comes_back_as_it_was_judged(tmp_path, filesystem):
    subject, states = recorded(tmp_path, "overwrite", filesystem)
    kept = files(tmp_path / "kept")
    assert len({outcome.verdict for outcome in states}) > 1
    assert all(outcome.replay for outcome in states if outcome.verdict.unsafe)
    for outcome in (outcome for outcome in states if outcome.replay):
        with rebuilt(outcome, tmp_path / "kept", tmp_path) as state:
            again = subject.judge(state.directory, b"ack %d\n" % (outcome.acked_step or 0))
            (state.directory / "model").write_bytes(b"must not reach the recording")
        assert (again.verdict, again.loaded_step) == (outcome.verdict, outcome.loaded_step)
        assert any(line.startswith("power cut: ") for line in state.operations)
        assert ("printing 'ack 2'" in state.operations) == (outcome.acked_step == 2)
    assert files(tmp_path / "kept") == kept
    assert not any(os.fsencode(tmp_path.parent)[:30] in data for data in kept.values())
    assert (os.listdir(tmp_path), left_behind(tmp_path)) == (["kept"], [])


def test_a_trial_is_kept_only_for_a_failure(tmp_path):
    _, states = recorded(tmp_path, "overwrite+fsync")
    quiet = next(outcome for outcome in states if outcome.trial == "1-quiet")
    lost = next(outcome for outcome in states if outcome.verdict is Verdict.LOST)
    with rebuilt(lost, tmp_path / "kept", tmp_path) as state:
        assert (state.directory / "model").stat().st_size < 64 * KIB
    assert quiet.replay is None
    assert not list(tmp_path.glob("kept/*/quiet.*"))


def test_a_huge_trial_is_kept_only_for_a_new_verdict(tmp_path, monkeypatch):
    monkeypatch.setattr(recordings, "KEPT_ONCE_BYTES", 0)
    _, states = recorded(tmp_path, "overwrite", states=18)
    failures = [outcome for outcome in states if outcome.verdict.unsafe]
    replayable = [outcome for outcome in failures if outcome.replay]
    assert {o.verdict for o in replayable} == {o.verdict for o in failures}
    kept = {f"1-{path.stem}" for path in tmp_path.glob("kept/*/*.json")}
    assert kept == {o.trial for o in replayable} < {o.trial for o in failures}


def test_a_recording_that_cannot_be_kept_costs_no_verdict(tmp_path):
    (tmp_path / "kept").touch()
    subject = Replacing("rename", 64 * KIB)
    found = findings(subject, "ext4", tmp_path, states=1, recordings=tmp_path / "kept")
    assert "cannot be replayed" in found[-1].message
    assert [(o.verdict.unsafe, o.replay) for o in outcomes(found)] == [(True, None)]


def test_a_damaged_or_hostile_recording_is_refused(tmp_path):
    _, (outcome,) = recorded(tmp_path, "rename", states=1)
    folder = tmp_path / "kept/1-block"

    def refused(match="damaged", **changes):
        changed = outcome.model_copy(update={"replay": outcome.replay | changes})
        with (
            pytest.raises(BadInputError, match=match),
            rebuilt(changed, tmp_path / "kept", tmp_path),
        ):
            pass

    for name in ("../kept/1-block", str(folder), "..", ""):
        refused(recording=name)
    refused(schedule="../1-block/quiet")
    refused(version=2)
    refused(cut=outcome.replay["cut"] | {"requests": 10**9})
    refused(cut=outcome.replay["cut"] | {"kept": "f" * 999})
    manifest = json.loads((folder / "quiet.json").read_text())
    (folder / "quiet.json").write_text(json.dumps(manifest | {"filesystem": "xfs:logdev=other"}))
    refused("names a device")
    (folder / "quiet.json").write_text(json.dumps(manifest))
    os.truncate(folder / "quiet.data", 100)
    refused()
    assert os.listdir(tmp_path) == ["kept"]
