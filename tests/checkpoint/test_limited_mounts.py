"""Saves on a stand-in for Mountpoint, which lacks nearly every call. Mountpoint itself is not tried."""

import errno
import itertools
import json
import os
import warnings
from contextlib import suppress

import pytest
import torch

import durabench
from durabench import BackgroundSaver, DamagedCheckpointError, FileModelLoader, Saver, blobs
from durabench.checkpoint.io.memory import CHUNK_BYTES
from durabench.snapshot import MultiNodeSnapshotManager
from tests.checkpoint.watching import watched
from tests.support.bucket_fuse import bucket_mount

OWNER = ".durabench_owner"


@pytest.fixture(scope="module")
def mounts(tmp_path_factory):
    bucket = tmp_path_factory.mktemp("limited") / "bucket"
    with bucket_mount(bucket) as plain, bucket_mount(bucket, "rename") as renaming:
        yield bucket, plain, renaming


@pytest.fixture
def plain(mounts, tmp_path):
    return mounts[1] / tmp_path.name


@pytest.fixture
def renaming(mounts, tmp_path):
    return mounts[2] / tmp_path.name


def test_the_stand_in_enforces_its_rules(renaming):
    renaming.mkdir()
    with (renaming / "a").open("wb", buffering=0) as file:
        file.write(b"ab")
        refused = {
            errno.EINVAL: lambda: os.pwrite(file.fileno(), b"a", 0),
            errno.EPERM: lambda: os.rename(renaming / "a", renaming / "b"),
            errno.EBADF: lambda: (os.fsync(file.fileno()), file.write(b"c")),
        }
        for number, call in refused.items():
            with pytest.raises(OSError, match=rf"Errno {number}\]"):
                call()
        with pytest.raises(PermissionError):
            file.truncate(9)


@pytest.mark.filterwarnings("error")
def test_a_file_written_in_order_has_the_same_bytes_as_a_local_one(renaming, tmp_path):
    # A background save hands on its first 16 MiB without copying them, and then goes by chunks.
    state = {"large": torch.randn(5 * CHUNK_BYTES // 4 + 3), "small": torch.ones(3)}
    durabench.save(state, tmp_path / "a.pt")
    durabench.save("old", renaming / "a.pt")
    durabench.save(state, renaming / "a.pt")
    with BackgroundSaver() as saver:
        saver.save(state, renaming / "b.pt")
    for name in ("a.pt", "b.pt"):
        assert (renaming / name).read_bytes() == (tmp_path / "a.pt").read_bytes()
    assert torch.equal(durabench.load(renaming / "a.pt")["large"], state["large"])
    assert sorted(os.listdir(renaming)) == ["a.pt", "b.pt"]


def test_so_has_a_safetensors_file(renaming, tmp_path):
    state = {"large": torch.randn(CHUNK_BYTES // 4 + 3), "small": torch.ones(3)}
    for folder in (tmp_path, renaming, renaming):
        durabench.save_safetensors(state, folder / "a")
    assert (renaming / "a").read_bytes() == (tmp_path / "a").read_bytes()


def test_without_rename_save_warns_of_a_new_file_and_refuses_to_replace_one(plain):
    with pytest.warns(UserWarning, match="half a file"):
        durabench.save("old", plain / "a.pt")

    def replace():
        with pytest.raises(OSError, match=r"cannot rename.*durabench\.Saver"):
            durabench.save("new", plain / "a.pt")

    assert not [call for call in watched(plain, replace)[0] if call.action == "write"]
    assert (durabench.load(plain / "a.pt"), os.listdir(plain)) == ("old", ["a.pt"])


def test_without_rename_the_writers_that_rely_on_it_are_refused(plain):
    loader = FileModelLoader(torch.nn.Identity(), plain)
    loader.start()
    for save in (
        loader.save,
        lambda: blobs.save({"a": b"a"}, plain / "db"),
        lambda: MultiNodeSnapshotManager(plain, "torch").save(1, {"node": {}}),
    ):
        with pytest.raises(OSError, match="cannot rename"):
            save()
        assert os.listdir(plain) == []


def test_a_mount_that_cannot_delete_is_refused(tmp_path):
    with bucket_mount(tmp_path / "bucket", "no-delete") as mount:
        with pytest.raises(OSError, match="--allow-delete"):
            Saver(mount).save({}, 1)
        assert not list(mount.glob("*.pth"))


@pytest.mark.parametrize("mount", ["plain", "renaming"])
@pytest.mark.filterwarnings("error")
def test_a_saver_keeps_the_same_files_as_on_a_local_disk(request, mount):
    directory = request.getfixturevalue(mount)
    with Saver(directory, 2) as saver:
        for version, step in enumerate([1, 2, 3, 3, 2]):
            saver.save(version, step)
            assert Saver(directory).restore() == version
    kept = ["iteration_3.pth", "iteration_2.pth"]
    assert sorted(os.listdir(directory)) == sorted([OWNER, "checkpoint.json", *kept])
    assert json.loads((directory / "checkpoint.json").read_text())["all"] == kept
    assert torch.load(directory / kept[-1]) == 4


def restored(directory):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        return Saver(directory).restore(), [str(warning.message) for warning in caught]


def faults_at_each_call(parent, prepare, act, fault):
    """Yields one directory for each call of ``act``, as a fault at that call left it."""
    for failing in itertools.count():
        directory = parent / str(failing)
        directory.mkdir(parents=True)
        prepare(directory)

        def job(directory=directory):
            with suppress(OSError):
                act(directory)
                return "acknowledged"

        calls, output = watched(directory, job, lambda n, _, k=failing: fault if n == k else 0)
        yield directory, output == "acknowledged"
        if len(calls) <= failing:
            return


def saving(steps, value):
    def save(directory):
        saver = Saver(directory, 2)
        for step in steps:
            saver.save(value, step)
        saver.close()

    return save


@pytest.mark.filterwarnings("ignore:An old checkpoint could not")
@pytest.mark.parametrize("fault", ["kill", pytest.param(errno.EIO, marks=pytest.mark.long)])
@pytest.mark.parametrize(
    ("earlier", "step"),
    [
        pytest.param([], 1, id="first", marks=pytest.mark.long),
        pytest.param([1, 2], 3, id="next", marks=pytest.mark.long),
        pytest.param([1], 1, id="same"),
    ],
)
def test_a_saver_without_rename_survives_a_fault_at_each_call(plain, earlier, step, fault):
    old, seen = "old" if earlier else None, set()
    states = faults_at_each_call(plain, saving(earlier, "old"), saving([step], "new"), fault)
    for directory, acknowledged in states:
        value, troubles = restored(directory)
        assert value in (["new"] if acknowledged else [old, "new"])
        # As on a local disk, a first save can be cut short between its file and its index.
        assert not troubles or (not earlier and value == "new")
        seen.add(value)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*being rebuilt")
            saving([9], "later")(directory)
        assert restored(directory) == ("later", [])
        kept = json.loads((directory / "checkpoint.json").read_text())["all"]
        assert sorted(os.listdir(directory)) == sorted([OWNER, "checkpoint.json", *kept])
        assert value is None or durabench.load(directory / kept[0]) == value
    assert seen == {old, "new"}


def test_control_deleting_and_rewriting_a_file_does_not_survive_a_kill(plain):
    def rewrite(directory):
        (directory / "iteration_1.pth").unlink()
        torch.save("new", directory / "iteration_1.pth")

    def restore_each():
        for directory, _ in faults_at_each_call(plain, saving([1], "old"), rewrite, "kill"):
            restored(directory)

    with pytest.raises(DamagedCheckpointError):
        restore_each()


def killed_in_the_second_write_to(name):
    writes = itertools.count()
    return lambda _, call: (
        "kill" if call.action == "write" and call.paths == (name,) and next(writes) else 0
    )


def test_half_a_checkpoint_is_passed_over_and_never_counts_in_rotation(mounts, plain):
    def crash_in(step):
        name = f"iteration_{step}.pth"
        save = saving([step], torch.ones(CHUNK_BYTES // 3))
        watched(plain, lambda: save(plain), killed_in_the_second_write_to(name))
        assert (mounts[0] / plain.name / name).stat().st_size == CHUNK_BYTES

    plain.mkdir()
    crash_in(1)
    assert restored(plain) == (None, [])
    saving([1], "whole")(plain)
    crash_in(2)
    crash_in(3)
    assert restored(plain) == ("whole", [])
    saving([4], "later")(plain)
    assert sorted(path.name for path in plain.glob("*.pth")) == [
        "iteration_1.pth",
        "iteration_4.pth",
    ]


@pytest.mark.long
def test_a_crash_while_settling_a_crash_loses_nothing(mounts, plain):
    def half_copied(directory):
        saving([1], "spare")(directory)
        for name in ("iteration_1.pth", "checkpoint.json"):
            stored = mounts[0] / directory.relative_to(mounts[1]) / name
            stored.with_name(f".{name}.spare").write_bytes(stored.read_bytes())
            os.truncate(stored, stored.stat().st_size // 2)

    for directory, _ in faults_at_each_call(plain, half_copied, saving([2], "new"), "kill"):
        assert restored(directory) in [("spare", []), ("new", [])]
        if (directory / "iteration_2.pth").exists():
            break
    assert torch.load(directory / "iteration_1.pth") == "spare"
