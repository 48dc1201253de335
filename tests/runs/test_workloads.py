import pytest

from durabench.banks.shapes import SHAPES
from durabench.records.errors import BadInputError
from durabench.runs.workloads import built_in, load_workload
from durabench.snippets.recipes import PLACEMENTS
from durabench.strategies.registry import NAMED

TEXT = 'size = "1.5 gb"\nstrategies = "rename"\nCrash-Size = "1M"\nfaults = ["KILL"]\n'


def test_the_built_in_workloads_cover_every_shape_and_the_eight_cells():
    workloads = {name: load_workload(name.upper())[1] for name in built_in()}
    assert {workload.shape for workload in workloads.values()} >= SHAPES.keys() - {"mixed"}
    for workload in workloads.values():
        assert all(s in NAMED or s.split("+")[0] in PLACEMENTS for s in workload.strategies)
    assert set(workloads["matrix"].strategies) >= {
        place + flush + mode
        for place in ("overwrite", "new-file")
        for flush in ("", "+fsync")
        for mode in ("", "+async")
    }


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows(tmp_path, encoding):
    path = tmp_path / "моя работа.toml"
    path.write_bytes(TEXT.replace("\n", "\r\n").encode(encoding))
    name, workload = load_workload(str(path))
    assert (name, workload.size, workload.crash_size) == ("моя работа", 1_500_000_000, 1 << 20)
    assert (workload.strategies, workload.faults) == (["rename"], ["kill"])


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("round = 3", "Did you mean rounds"),
        ('rounds = "many"', 'Give a number, or "auto"'),
        ("rounds = 0", "rounds is '0'"),
        ("rounds = true", "rounds is 'True'"),
        ("strategies = []", "strategies"),
        ('size = "1,5GiB"', "comma"),
        ("size = 2GiB", "not TOML"),
        ("version = 2\nnew = 1", "Upgrade"),
        ("", "empty"),
        pytest.param("size = " + "[" * 9000, "nested", id="deep"),
        pytest.param("#" * 300_000, "limit", id="large"),
    ],
)
def test_a_bad_file_is_refused_with_the_cause(tmp_path, text, words):
    (tmp_path / "w.toml").write_text(text)
    with pytest.raises(BadInputError, match=words):
        load_workload(str(tmp_path / "w.toml"))
