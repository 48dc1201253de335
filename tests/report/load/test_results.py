import pytest

from durabench.records.errors import BadInputError
from durabench.records.schema import Machine
from durabench.records.sizes import GIB
from durabench.report.analysis.recommendations import recommend
from durabench.report.analysis.timings import timing_groups
from durabench.report.load.results import load_results
from tests.report.canned import DISK, MEMORY, crashed, timings, typical, write


def test_repeats_stay_apart_unless_they_share_a_label(tmp_path):
    files = [write(tmp_path / f"{name}.jsonl", typical(), seed=ord(name)) for name in "ab"]
    assert list(load_results(files).targets) == ["disk (a)", "disk (b)"]
    assert list(load_results(files, ["NVMe", "NFS"]).targets) == ["NVMe", "NFS"]
    (group,) = timing_groups(load_results(files, ["NVMe", "NVMe"]))
    assert len(group.strategies[0].rounds) == 10


def test_a_file_named_twice_counts_once(tmp_path):
    path = write(tmp_path / "a.jsonl", typical())
    (group,) = timing_groups(load_results([path, path], ["x", "x"]))
    assert len(group.strategies[0].rounds) == 5


def test_a_copy_of_a_file_adds_no_rounds(tmp_path):
    files = [write(tmp_path / f"{name}.jsonl", typical()) for name in "ab"]
    assert {
        len(group.strategies[0].rounds) for group in timing_groups(load_results(files, ["x", "x"]))
    } == {5}


def test_a_label_keeps_a_files_targets_apart(tmp_path):
    path = write(tmp_path / "a.jsonl", typical() + typical(MEMORY))
    assert list(load_results([path], ["lab"]).targets) == ["lab: disk", "lab: memory"]


def test_sizes_from_several_files_join_on_one_target(tmp_path):
    files = [
        write(tmp_path / f"{n}.jsonl", [DISK, *timings("durable", n, size_bytes=n * GIB)])
        for n in (1, 2)
    ]
    assert [(group.target, group.size_bytes) for group in timing_groups(load_results(files))] == [
        ("disk", GIB),
        ("disk", 2 * GIB),
    ]


def test_crashes_vouch_only_for_timings_of_the_same_machine(tmp_path):
    timed = write(tmp_path / "timed.jsonl", [DISK, *timings("durable", 1)])
    here = write(tmp_path / "here.jsonl", [DISK, *crashed("durable")])
    away = write(tmp_path / "away.jsonl", [DISK, *crashed("durable")], machine=Machine(cpu="other"))
    assert recommend(load_results([timed, here]))[0].recommended
    assert not recommend(load_results([timed, away]))[0].recommended


def test_labels_must_match_the_files(tmp_path):
    with pytest.raises(BadInputError, match="2 labels for 1 file"):
        load_results([write(tmp_path / "a.jsonl", [])], ["a", "b"])


def test_sustained_saves_stay_out_of_the_medians(tmp_path):
    records = [DISK, *timings("durable", 1), *timings("durable", 9, sustained_at_s=0) * 3]
    (group,) = timing_groups(load_results([write(tmp_path / "a.jsonl", records)]))
    assert group.strategies[0].median_s("durable_s") == 1
