"""A recording gives the same state back, and a damaged or hostile one gives only a message."""

import copy
import gzip
import json
import os
import shutil

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from durabench.engines.budget import Budget
from durabench.engines.model import replay
from durabench.records.errors import BadInputError
from durabench.records.schema import Outcome
from durabench.records.verdicts import Fault
from tests.engines.model.subjects import PAGE, Script, findings, flush, put, snapshot
from tests.support.searches import outcomes

FUZZED = settings(derandomize=True, max_examples=150, deadline=None, database=None)


def saving():
    """Return a script that fails its check in every state, so that every state is kept."""

    def body():
        script.say(f"saving in {os.getcwd()}")
        os.mkdir("d")
        put("d/new", b"n" * 3 * PAGE)
        os.truncate("d/new", 4 * PAGE)
        os.chmod("d/new", 0o600)
        os.rename("d/new", "f")
        os.symlink(os.path.abspath("f"), "latest")
        flush("d")

    def look(directory):
        """An absolute link is right if it leads to the state that it is in."""
        files = snapshot(directory)
        return files | (
            {"latest": files["latest"] == f"{directory}/f"} if "latest" in files else {}
        )

    script = Script(body, lambda: put("f", b"old"), look, check=lambda files: False)
    return script


class Recorded:
    def __init__(self, folder):
        self.folder, self.original, self.script = folder, folder / "original", saving()
        self.outcomes = outcomes(findings(self.script, folder, recordings=self.original))
        (trace,) = self.original.glob("*.trace")
        self.name, self.packed = trace.name, trace.read_bytes()
        self.document = json.loads(gzip.decompress(self.packed))
        self.recordings = shutil.copytree(self.original, folder / "recordings")
        (folder / "scratch").mkdir()

    def __repr__(self):
        return "Recorded"

    def attempt(self, packed=None, stored=None):
        """The message of a replay of the finished run, or ``None``. It may touch nothing."""
        (self.recordings / self.name).write_bytes(self.packed if packed is None else packed)
        outcome = self.outcomes[0].model_copy(update={"replay": stored or self.outcomes[0].replay})
        before, message = snapshot(self.folder), None
        try:
            with replay.rebuilt(outcome, self.recordings, self.folder / "scratch") as state:
                assert state.directory.resolve().is_relative_to(self.folder / "scratch")
        except BadInputError as error:
            message = str(error)
        assert snapshot(self.folder) == before
        return message


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    return Recorded(tmp_path_factory.mktemp("replay"))


def packed(document):
    return gzip.compress(json.dumps(document).encode())


def test_every_state_comes_back_as_it_was_judged(recorded, tmp_path):
    assert len(recorded.outcomes) > 30
    for outcome, (_, files) in zip(recorded.outcomes, recorded.script.seen, strict=True):
        stored = Outcome.model_validate_json(outcome.model_dump_json())
        with replay.rebuilt(stored, recorded.original, tmp_path) as state:
            assert recorded.script.look(state.directory) == files
            assert files.get("latest", True) is True
    assert not list(tmp_path.iterdir())


def test_operations_tell_what_happened_and_what_was_lost(recorded, tmp_path):
    undone = next(
        o for o in recorded.outcomes if o.point.startswith("after the last call: symlink")
    )
    with replay.rebuilt(undone, recorded.original, tmp_path) as state:
        assert state.operations[:4] == [
            "printing 'saving in {dir}'",
            "mkdir d",
            "create d/new",
            "write d/new (12 KiB)",
        ]
        assert state.operations[state.operations.index("power cut") + 1] == "symlink latest undone"


def test_nothing_stored_holds_a_path_of_this_machine(recorded):
    path = os.fsencode(recorded.folder)
    assert path.hex() not in json.dumps(recorded.document)
    assert path.decode() not in json.dumps(recorded.document)
    assert not any(path.decode()[:20] in outcome.model_dump_json() for outcome in recorded.outcomes)


def test_both_faults_share_their_data(tmp_path):
    for fault in (Fault.KILL, Fault.POWER_CUT):
        findings(saving(), tmp_path, fault, recordings=tmp_path / "kept", budget=Budget(states=1))
    assert sorted(p.suffix for p in (tmp_path / "kept").iterdir()) == [".data", ".trace", ".trace"]


@pytest.mark.parametrize("fails", [True, False])
def test_a_recording_is_kept_only_for_a_failure(tmp_path, fails):
    script = Script(lambda: put("f", bytes(PAGE)), look=os.listdir, check=bool if fails else None)
    found = outcomes(findings(script, tmp_path, Fault.KILL, recordings=tmp_path / "kept"))
    assert (tmp_path / "kept").exists() is fails
    assert [bool(o.replay) for o in found if o.verdict.unsafe] == [True] * fails
    assert found[0].replay is None


def test_a_recording_that_cannot_be_kept_costs_no_verdict(tmp_path):
    (tmp_path / "kept").touch()
    *judged, _, note = findings(saving(), tmp_path, Fault.KILL, recordings=tmp_path / "kept")
    assert {(outcome.verdict, outcome.replay) for outcome in judged} == {("failed", None)}
    assert "could not be kept" in note.message


def test_version_1_still_opens(tmp_path):
    digest = "c044be4073bb71f1340036b3f23aa86d"
    changes = [
        {"kind": "naming", "entries": [{"directory": 0, "name": b"data".hex(), "node": 1}]},
        {"kind": "naming", "entries": [{"directory": 1, "name": b"f".hex(), "node": 2}]},
        {"kind": "write", "node": 2, "offset_bytes": 1, "size_bytes": 4, "source_bytes": 0},
    ]
    nodes = [{"kind": k, "mode": 0o700, "time_ns": 0} for k in ("directory", "directory", "file")]
    trace = {"nodes": nodes, "steps": [{"change": change} for change in changes], "start": 1}
    document = {"format": "durabench-trace", "version": 1, "data": digest, "trace": trace}
    (tmp_path / "1.trace").write_bytes(packed(document))
    (tmp_path / f"{digest}.data").write_bytes(b"data")
    outcome = Outcome(
        **dict.fromkeys(("target", "filesystem", "strategy", "format"), ""),
        size_bytes=4,
        fault="power-cut",
        engine="model",
        verdict="lost",
        replay={"recording": "1.trace", "state": {"cut": 3, "fates": [{"node": 2, "version": 3}]}},
    )
    with replay.rebuilt(outcome, tmp_path, tmp_path) as state:
        assert snapshot(state.directory) == {"f": b"\0data"}


def test_an_untouched_recording_opens_and_others_say_why_not(recorded):
    state = recorded.outcomes[0].replay["state"]
    assert recorded.attempt() is None
    assert "Upgrade" in recorded.attempt(packed(recorded.document | {"version": 2}))
    assert "missing" in recorded.attempt(stored={"recording": "other.trace", "state": state})
    elsewhere = f"../original/{recorded.name}"
    assert "not a file name" in recorded.attempt(stored={"recording": elsewhere, "state": state})


@pytest.mark.parametrize(
    "name", ["..", "../../../escaped", "{folder}/escaped", "latest/x", "", "a\0"]
)
def test_a_name_cannot_lead_out_of_scratch(recorded, name):
    name = name.format(folder=recorded.folder).encode()
    text = json.dumps(recorded.document).replace('"name": "66"', f'"name": "{name.hex()}"')
    assert "is not a file name" in recorded.attempt(gzip.compress(text.encode()))


def test_a_link_cannot_stand_for_a_directory(recorded):
    document = copy.deepcopy(recorded.document)
    link = {"kind": "symlink", "target": os.fsencode(recorded.folder).hex()}
    document["trace"]["nodes"][1] |= link
    assert "not a directory" in recorded.attempt(packed(document))
    document["trace"]["steps"] = [
        {
            "change": {
                "kind": "naming",
                "entries": [{"directory": 0, "name": b"data".hex(), "node": 1}],
            }
        }
    ]
    document["trace"]["start"] = 1
    stored = {"recording": recorded.name, "state": {"cut": 1}}
    assert "not a directory" in recorded.attempt(packed(document), stored)


def places(value, path=()):
    children = value.items() if isinstance(value, dict) else ()
    for key, child in enumerate(value) if isinstance(value, list) else children:
        yield (*path, key)
        yield from places(child, (*path, key))


VALUES = st.one_of(
    st.integers(0, 12),
    st.sampled_from([-1, 2**31, 2**62, 2**63 - 1, 2**64, 0.5, None, True, [], {}]),
    st.sampled_from(
        ["file", "directory", "symlink", "write", "naming", "flush", "missing", "holed"]
    ),
    st.sampled_from([b"..", b"/", b"data", b"f", b"\0", b"\xff"]).map(bytes.hex),
    st.text(max_size=5),
)


def mutated(draw, document):
    document = copy.deepcopy(document)
    for _ in range(draw(st.integers(1, 2))):
        *path, last = draw(st.sampled_from(list(places(document))))
        parent = document
        for key in path:
            parent = parent[key]
        parent[last] = copy.deepcopy(draw(VALUES))
    return document


@FUZZED
@given(st.data())
def test_fuzzed_traces_open_or_are_refused(recorded, data):
    message = recorded.attempt(packed(mutated(data.draw, recorded.document)))
    assert message is None or message.isprintable()


@FUZZED
@given(st.data())
def test_fuzzed_states_open_or_are_refused(recorded, data):
    outcome = data.draw(st.sampled_from(recorded.outcomes))
    message = recorded.attempt(stored=mutated(data.draw, outcome.replay))
    assert message is None or message.isprintable()


@settings(FUZZED, max_examples=100)
@given(st.data(), st.booleans())
def test_a_file_cut_short_or_overwritten_is_refused(recorded, data, inside):
    whole = gzip.decompress(recorded.packed) if inside else recorded.packed
    damaged = whole[: data.draw(st.integers(0, len(whole) - 10))] + data.draw(st.binary(max_size=4))
    assert "cannot be replayed" in recorded.attempt(gzip.compress(damaged) if inside else damaged)


def test_changed_data_is_refused(recorded, tmp_path):
    recordings = shutil.copytree(recorded.original, tmp_path / "recordings")
    (data,) = recordings.glob("*.data")
    data.write_bytes(data.read_bytes()[:-1] + b"?")
    with (
        pytest.raises(BadInputError, match="data file has changed"),
        replay.rebuilt(recorded.outcomes[0], recordings, tmp_path),
    ):
        pass
