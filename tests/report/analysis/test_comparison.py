import pytest

from durabench.records.errors import BadInputError
from durabench.records.schema import Machine, Wanted
from durabench.report.analysis.checks import check, parse_slowdown
from durabench.report.analysis.comparison import compare
from durabench.report.load.results import load_results
from durabench.report.render.markdown import as_markdown
from durabench.report.sections.comparison import comparison_sections
from tests.report.canned import DISK, MEMORY, crashed, image, search, timings, typical, write

NFS = DISK.model_copy(update={"name": "shared", "filesystem": "nfs4"})


@pytest.fixture
def compared(tmp_path):
    def both(old, new, **new_run):
        files = write(tmp_path / "old.jsonl", old), write(tmp_path / "new.jsonl", new, **new_run)
        return compare(*(load_results([file]) for file in files))

    return both


def test_ratios_and_what_differed(compared):
    comparison = compared(typical(), typical(NFS, slowdown=2), machine=Machine(kernel="7.0"))
    text = as_markdown(comparison_sections(comparison))
    assert "| durable | stall | 800 ms | 1.60 s | 2.00x (1.94 to 2.06) | slower |" in text
    assert "| restore | 1.50 s | 1.50 s | 1.00x (1.00 to 1.00) | too close to call |" in text
    assert "| Kernel | 6.8 | 7.0 |" in text
    assert "| Filesystem | ext4 | nfs4 |" in text
    assert "| Seed" not in text


def test_targets_pair_by_name_then_by_kind(compared):
    old = typical() + typical(MEMORY) + typical(image("xfs")) + typical(image("btrfs"))
    renamed = image("xfs").model_copy(update={"name": "other"})
    new = typical(image("btrfs")) + typical(renamed) + typical(MEMORY) + typical(NFS)
    assert {pair.old_target: pair.new_target for pair in compared(old, new).pairs} == {
        "disk": "shared",
        "memory": "memory",
        "xfs image": "other",
        "btrfs image": "btrfs image",
    }


def test_different_sizes_are_not_compared(compared):
    with pytest.raises(BadInputError, match=r"nothing in common.*2 GiB.*1 KiB"):
        compared([DISK, *timings("x", 1)], [DISK, *timings("x", 1, size_bytes=1024)])


@pytest.mark.parametrize(
    ("new", "status"),
    [
        (timings("x", 1.05), 0),
        (timings("x", 0.5), 0),
        (timings("x", 1.3), 1),
        (timings("x", 9, jitter=(1, 1)), 3),
        (timings("x", 1, restore_cold=False), 3),
    ],
)
def test_the_check_of_times(compared, new, status):
    comparison = compared([DISK, *timings("x", 1)], [DISK, *new])
    assert check(comparison, 0.1, False).exit_status == status
    assert check(comparison, None, False).exit_status == 0


@pytest.mark.parametrize(
    ("old", "new", "status"),
    [
        ("intact", "intact", 0),
        ("lost", "lost", 0),
        ("lost", "rolled-back", 0),
        ("untested", "intact", 0),
        ("intact", "rolled-back", 1),
        ("lost", "corrupt", 1),
        ("untested", "lost", 1),
        (None, "lost", 1),
        ("intact", "untested", 3),
        ("lost", "untested", 3),
        ("intact", None, 3),
        (None, "intact", 0),
        (None, "untested", 3),
        ("untested", "untested", 0),
    ],
)
def test_the_check_of_verdicts(compared, old, new, status):
    comparison = compared([DISK, *crashed("x", kill=old)], [DISK, *crashed("x", kill=new)])
    assert check(comparison, None, True).exit_status == status


def kills(enough):
    """Intact kills of ``x``, from a search that tried its required states, or did not."""
    *outcomes, trial = search("x", "kill", ["intact"] * 4)
    required = {"required_tried": 4, "required_total": 4 if enough else 9}
    return [*outcomes, trial.model_copy(update=required)]


@pytest.mark.parametrize(("enough", "status"), [(True, 0), (False, 3)])
@pytest.mark.parametrize("old_kills", [kills(enough=True), []], ids=["safe", "absent"])
def test_a_cell_that_became_unknown_does_not_pass(compared, old_kills, enough, status):
    others = [DISK, *crashed("x", kill=None)]
    comparison = compared(others + old_kills, others + kills(enough))
    assert check(comparison, None, True).exit_status == status


def test_a_new_cell_that_never_ran_does_not_pass(compared):
    records = [DISK, *crashed("x", kill=None)]
    wanted = [Wanted(target="disk", strategy="x", format="torch", fault="kill")]
    found = check(compared(records, records, wanted=wanted), None, True)
    assert found.exit_status == 3
    assert found.unchecked == ["x on disk, kill: untested (new, and unknown)."]


@pytest.mark.parametrize(("verdict", "status"), [("intact", 0), ("untested", 3), ("lost", 1)])
def test_an_unknown_or_unsafe_cell_on_a_new_target_does_not_pass(compared, verdict, status):
    old, xfs = [DISK, *crashed("x")], image("xfs")
    new = [*old, xfs, *search("x", "power-cut", [verdict], target=xfs)]
    assert check(compared(old, new), None, True).exit_status == status


def test_a_worse_verdict_cannot_hide_behind_another_engines(compared):
    may = [DISK, *search("x", "kill", ["lost"], engine="model")]
    comparison = compared(
        may + search("x", "kill", ["intact"]), may + search("x", "kill", ["lost"])
    )
    assert check(comparison, None, True).exit_status == 1


def test_an_unfinished_run_never_passes(compared):
    assert check(compared(typical(), typical(), status=None), 0.1, False).exit_status == 3
    assert check(compared(typical(), typical()), 0.1, True).exit_status == 0


def test_a_slowdown_is_a_percentage():
    assert parse_slowdown(" 2.5 % ") == 0.025
    for text in ("1.1", "10", "1,5%", "-3%", "nan%"):
        with pytest.raises(BadInputError, match="like 10%"):
            parse_slowdown(text)


def test_a_move_to_storage_that_is_not_durable_is_worse(compared):
    assert check(compared(typical(), typical(MEMORY)), None, True).exit_status == 1
    assert check(compared(typical(MEMORY), typical()), None, True).exit_status == 0
