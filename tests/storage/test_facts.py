import os
import subprocess
from contextlib import suppress
from pathlib import Path

import pytest

from durabench.records.errors import BadInputError
from durabench.records.schema import Target
from durabench.storage import facts as targets
from durabench.storage.devices import write_cache
from durabench.storage.facts import check_directory, describe_target, free_bytes, warnings
from durabench.system.linux.mount_table import mount_of, parse_mountinfo
from tests.storage.targets import made_target
from tests.support.small_mounts import call_unprivileged, small_tmpfs


def test_a_good_directory_passes_and_is_left_as_it_was(tmp_path):
    check_directory(tmp_path)
    assert os.listdir(tmp_path) == []


def test_missing_and_not_a_directory(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(BadInputError, match="does not exist"):
        check_directory(tmp_path / "missing")
    with pytest.raises(BadInputError, match="not a directory"):
        check_directory(tmp_path / "file")
    assert os.listdir(tmp_path) == ["file"]


def test_read_only_by_permission(open_path):
    open_path.chmod(0o555)
    with pytest.raises(BadInputError, match="read-only"):
        call_unprivileged(lambda: check_directory(open_path))


def test_read_only_by_mount(tmp_path):
    with small_tmpfs(tmp_path, "ro"), pytest.raises(BadInputError, match="read-only"):
        check_directory(tmp_path)


@pytest.mark.parametrize("spare_bytes", [0, 8192])
def test_a_full_directory_is_refused_and_nothing_stays(tmp_path, spare_bytes):
    with small_tmpfs(tmp_path):
        (tmp_path / "filler").write_bytes(b"x" * (free_bytes(tmp_path) - spare_bytes))
        with pytest.raises(BadInputError, match="is full"):
            check_directory(tmp_path)
        assert os.listdir(tmp_path) == ["filler"]


def test_tmpfs_is_volatile_and_warned_of(tmp_path):
    with small_tmpfs(tmp_path / "a b") as point:
        target = describe_target(point, "memory")
    assert (target.filesystem, target.volatile) == ("tmpfs", True)
    assert "size=1024k" in target.mount_options.split(",")
    (note,) = warnings(target)
    assert "memory" in note.message
    assert note.remedy


def test_a_mount_that_is_covered_over_does_not_count(tmp_path):
    with small_tmpfs(tmp_path), small_tmpfs(tmp_path / "deep", "size=2m"):
        assert "size=2048k" in mount_of(tmp_path / "deep").options
        with small_tmpfs(tmp_path, "size=3m"):
            (tmp_path / "deep").mkdir()
            assert "size=3072k" in mount_of(tmp_path / "deep").options


def test_an_overlay_names_no_path_of_the_host(tmp_path):
    with small_tmpfs(tmp_path):
        layers = {
            name: tmp_path / f"{name},personal" for name in ("lowerdir", "upperdir", "workdir")
        }
        for folder in (*layers.values(), tmp_path / "merged"):
            folder.mkdir()
        options = ",".join(f"{name}={tmp_path}/{name}\\,personal" for name in layers)
        command = ["mount", "-t", "overlay", "-o", options, "overlay", tmp_path / "merged"]
        if subprocess.run(command, capture_output=True, timeout=30).returncode:
            pytest.skip("This kernel has no overlay.")
        target = describe_target(tmp_path / "merged", "container")
    assert target.filesystem == "overlay"
    assert "personal" not in target.model_dump_json()
    assert "overlay" in warnings(target)[0].message


def test_a_share_names_no_server_or_secret(tmp_path, monkeypatch):
    (share,) = parse_mountinfo(
        b"9 1 0:77 / /mnt rw shared:4 - cifs //vault/team "
        b"rw,vers=3.1.1,cache=strict,username=vault,password=vault,addr=10.0.0.7,soft\n"
    )
    monkeypatch.setattr(targets, "mount_of", lambda path: share)
    target = describe_target(tmp_path, "share")
    assert (target.device, target.mount_options) == ("", "rw,vers=3.1.1,cache=strict,soft")


def test_write_cache_is_that_of_the_drives_underneath(tmp_path):
    for name, mode in {"sda": "through", "sdb": "back", "dm-0": "through"}.items():
        (tmp_path / name / "queue").mkdir(parents=True)
        (tmp_path / name / "queue/write_cache").write_text(f"write {mode}\n")
    (tmp_path / "sdb/sdb1").mkdir()
    (tmp_path / "sdb/sdb1/partition").touch()
    (tmp_path / "dm-0/slaves").mkdir()
    (tmp_path / "dm-0/slaves/sda").symlink_to(tmp_path / "sda")
    assert write_cache([tmp_path / "dm-0"]) == "write through"
    (tmp_path / "dm-0/slaves/sdb1").symlink_to(tmp_path / "sdb/sdb1")
    assert write_cache([tmp_path / "dm-0"]) == "write back"
    assert write_cache([tmp_path / "sda", tmp_path / "unknown"]) == ""


def test_btrfs_is_traced_to_its_device(tmp_path):
    image, point = tmp_path / "image", tmp_path / "point"
    point.mkdir()
    image.touch()
    os.truncate(image, 128 * 2**20)
    try:
        subprocess.run(["mkfs.btrfs", "-q", image], check=True, capture_output=True, timeout=60)
        command = ["mount", "-o", "loop,nobarrier", image, point]
        subprocess.run(command, check=True, capture_output=True, timeout=60)
    except (OSError, subprocess.CalledProcessError):
        pytest.skip("Needs root, loop devices and btrfs.")
    try:
        target = describe_target(point, "pool")
        cache = Path("/sys/block", Path(target.device).name, "queue/write_cache").read_text()
    finally:
        with suppress(subprocess.SubprocessError):
            subprocess.run(["umount", point], timeout=60)
    assert (target.filesystem, target.write_cache) == ("btrfs", cache.strip())
    assert any("nobarrier" in note.message for note in warnings(target))


@pytest.mark.parametrize(
    ("options", "warned"),
    [("rw,barrier=0", True), ("rw,data=writeback", True), ("rw,barrier=1,dirsync", False)],
)
def test_options_that_mislead_are_warned_of(options, warned):
    assert bool(warnings(Target(name="disk", filesystem="ext4", mount_options=options))) == warned


@pytest.mark.parametrize(
    ("name", "mkfs", "mount_as", "journal"),
    [
        ("ext4", "", None, True),
        ("ext4", "-O ^has_journal", None, False),
        ("ext4", "-t ext2", "ext2", False),
        ("xfs", "", None, True),
        ("btrfs", "", None, None),
    ],
)
def test_a_missing_journal_is_found_without_root(open_path, name, mkfs, mount_as, journal):
    with made_target(open_path, name, mkfs, mount_as=mount_as) as point:
        target = call_unprivileged(lambda: describe_target(point, "disk"))
    assert target.journal is journal
    warned = any("without a journal" in note.message for note in warnings(target))
    assert warned == (journal is False)
