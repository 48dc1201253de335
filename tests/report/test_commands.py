import subprocess
import sys
from pathlib import Path

import pytest
from typer.testing import CliRunner

from durabench.cli.app import build
from durabench.records.errors import BadInputError
from tests.report.canned import BUSY, DISK, crashed, image, timings, typical, under, write

VERSION_1 = Path(__file__).with_name("version-1.jsonl")


def durabench(*arguments):
    return CliRunner().invoke(build(), list(map(str, arguments)), catch_exceptions=False)


@pytest.fixture
def result(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return write(tmp_path / "result.jsonl", typical())


def test_a_real_version_1_file_opens_in_every_form(tmp_path):
    """The file was written by the first release. Never edit it or make it anew."""
    outputs = {"--html": "r.html", "--markdown": "r.md", "--junit": "r.xml", "--csv": "tables"}
    flags = [word for flag, name in outputs.items() for word in (flag, tmp_path / "new" / name)]
    ran = durabench("report", VERSION_1, *flags)
    assert ran.exit_code == 0
    # Its power cuts were made on an image with a journal, and the target had none.
    assert "The filesystem has no journal" in " ".join(ran.output.split())
    for name in ("r.html", "r.md", "r.xml"):
        assert "overwritten in place" in (tmp_path / "new" / name).read_text(encoding="utf-8")
    tables = {path.name: path.read_text().count("\n") for path in tmp_path.glob("new/tables/*")}
    records = VERSION_1.read_text()
    assert tables == {
        f"{k}s.csv": 1 + records.count(f'"kind": "{k}"') for k in ("timing", "outcome")
    }


def test_the_users_labels_and_job(result):
    flags = ["--label", "My NVMe", "--checkpoint-size", "1 tib", "--mtbf", "1d", "--restart", "90s"]
    text = " ".join(durabench("report", result, *flags).output.split())
    assert "My NVMe (ext4)" in text
    assert "1 TiB" in text
    assert "a failure every 24 h and a restart of 90 s" in text


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--markdown", "ok.md", "--html", "result.jsonl"], "never overwritten"),
        (["--html", "."], "is a directory"),
        (["--csv", "result.jsonl"], "not a writable directory"),
        (["--html", "x", "--junit", "x"], "two outputs"),
        (["--mtbf", "0"], "above zero"),
        (["--checkpoint-size", "1,5GiB"], "comma"),
    ],
)
def test_bad_input_leaves_nothing_behind(result, flags, cause):
    before = result.read_bytes()
    with pytest.raises(BadInputError, match=cause):
        durabench("report", result, *flags)
    assert list(result.parent.iterdir()) == [result]
    assert result.read_bytes() == before


def test_compare_fails_only_when_asked_to(result):
    slow = write(result.with_name("slow.jsonl"), typical(slowdown=1.5))
    assert durabench("compare", result, slow, "--label", "a", "--label", "b").exit_code == 0
    assert durabench("compare", slow, result, "--fail-on-slowdown", "10%").exit_code == 0
    failed = durabench("compare", result, slow, "--fail-on-slowdown", "10%", "--markdown", "c.md")
    assert failed.exit_code == 1
    assert "over the 10% allowed" in Path("c.md").read_text()


def test_the_terminal_report_imports_nothing_heavy(result):
    script = (
        "import sys; from durabench.cli.app import build;"
        "build()(['report', 'result.jsonl', '--junit', 'r.xml'], standalone_mode=False);"
        "sys.exit(str({'torch', 'matplotlib', 'pandas', 'scipy'} & set(sys.modules) or '') or 0)"
    )
    ran = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=60)
    assert ran.returncode == 0, ran.stderr
    assert "What to use" in ran.stdout


def test_a_result_is_not_overwritten_whatever_its_suffix(result):
    Path("other.json").write_bytes(result.read_bytes())
    with pytest.raises(BadInputError, match="never overwritten"):
        durabench("report", result, "--html", "other.json")


def test_compare_exits_with_3_for_a_new_cell_that_is_unknown(result):
    new = write(result.with_name("new.jsonl"), typical() + crashed("x", kill="untested"))
    assert durabench("compare", result, result, "--fail-on-worse-verdict").exit_code == 0
    assert durabench("compare", result, new, "--fail-on-worse-verdict").exit_code == 3


@pytest.mark.parametrize(("load", "status"), [(None, 1), (BUSY, 3)])
def test_compare_does_not_fail_a_busy_host(tmp_path, load, status):
    old = write(tmp_path / "old.jsonl", [DISK, *timings("x", 1)])
    new = write(tmp_path / "new.jsonl", [DISK, *under(load, timings("x", 3))])
    assert durabench("compare", old, new, "--fail-on-slowdown", "10%").exit_code == status


@pytest.fixture
def filesystems(tmp_path, monkeypatch):
    """A result as ``run /mnt/a --fs ext4 --fs ext4:data=journal --fs xfs`` writes it."""
    monkeypatch.chdir(tmp_path)
    records = typical(DISK.model_copy(update={"name": "/mnt/a", "directory": "/mnt/a"}))
    for slowdown, name in enumerate(("ext4", "ext4:data=journal", "xfs"), start=2):
        target = image(name).model_copy(update={"name": f"{name} image on /mnt/a"})
        records += typical(target, slowdown)
    return write(tmp_path / "fs.jsonl", records)


@pytest.mark.parametrize(
    ("arguments", "pairs"),
    [
        ("--target ext4 --target XFS", ["ext4 (old) and xfs (new)"]),
        ("--target /mnt/a/ --target journal", ["/mnt/a (old) and ext4:data=journal (new)"]),
        ("--target xfs", ["xfs (old) and ext4 (new)", "xfs (old) and ext4:data=journal (new)"]),
        ("", ["ext4 (old) and ext4:data=journal (new)", "ext4 (old) and xfs (new)"]),
        ("fs.jsonl --target xfs", ["xfs"]),
        ("fs.jsonl --target xfs --target ext4", ["xfs (old) and ext4 (new)"]),
    ],
)
def test_compare_takes_one_file_and_short_names(filesystems, arguments, pairs):
    assert (
        durabench("compare", filesystems, *arguments.split(), "--markdown", "c.md").exit_code == 0
    )
    lines = Path("c.md").read_text().replace(" image on /mnt/a", "").splitlines()
    assert [line for line in lines if line.endswith(", 2 GiB")] == [
        f"### {p}, 2 GiB" for p in pairs
    ]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("--target image", "fits several targets"),
        ("--target zfs", "has no target 'zfs'"),
        ("--target xfs --target ext4 --target xfs", "at most twice"),
        ("--label a --label b", "one --label for each file"),
    ],
)
def test_compare_does_not_guess_a_target(filesystems, arguments, cause):
    with pytest.raises(BadInputError, match=cause):
        durabench("compare", filesystems, *arguments.split())


def test_one_target_has_nothing_to_be_compared_with(result):
    with pytest.raises(BadInputError, match="Name a second result file"):
        durabench("compare", result)
