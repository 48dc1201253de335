import os
import shutil
import struct
from collections import Counter, OrderedDict, defaultdict

import numpy as np
import pytest
import torch
import torch.distributed as dist

from durabench import DamagedCheckpointError, blobs
from durabench.snapshot import Job, JobRunner, MultiNodeSnapshotManager, SnapshotManager
from durabench.system.processes.groups import call_group
from tests.checkpoint.damage import DAMAGE
from tests.checkpoint.reference_job import TOTALS, add_three, reference_job
from tests.checkpoint.states import DTYPES, described, random_tensor

pytestmark = pytest.mark.filterwarnings("error::UserWarning", "ignore:ComplexHalf")
db_types = pytest.mark.parametrize("db_type", blobs.db_types())
NODES = ("reader", "trainer:0", "trainer:1")


def jobs(nodes=NODES):
    return {node: reference_job() for node in nodes}


def listing(directory):
    return {name for name in os.listdir(directory) if not name.endswith(".lock")}


@db_types
def test_the_reference_job_resumes_from_any_epoch(tmp_path, db_type):
    def run(resume_from_epoch):
        steps, manager = [], SnapshotManager(str(tmp_path / "db"), db_type)
        job = reference_job(lambda state: (steps.append(1), add_three(state)))
        assert JobRunner(job, manager, resume_from_epoch).run() == 4
        assert job.state["total"] == 145
        assert [manager.load(epoch)["total"] for epoch in range(5)] == [100, *TOTALS]
        return len(steps)

    assert [run(epoch) for epoch in (None, 0, 1, 2, 3, 4, "latest")] == [4, 4, 3, 2, 1, 0, 0]
    assert listing(tmp_path) == {f"db.00000{n}{end}" for n in range(5) for end in ("", ".commit")}
    assert blobs.load(tmp_path / "db.000003", db_type=db_type)["total"] == 136


@db_types
def test_so_does_it_on_many_nodes(tmp_path, db_type):
    for epoch in ("latest", 0, 1, 2, 3, 4, "latest"):
        manager, nodes = MultiNodeSnapshotManager(tmp_path / "job", db_type), jobs()
        assert JobRunner(nodes, manager, resume_from_epoch=epoch)() == 4
        assert [job.state["total"] for job in nodes.values()] == [145] * 3
        for node in NODES:
            assert [manager.load(epoch)[node]["total"] for epoch in range(1, 5)] == TOTALS
    files = {f"{node}.00000{n}" for n in range(5) for node in NODES}
    assert listing(tmp_path / "job") == files | {f"00000{n}.commit" for n in range(5)}


def test_ranks_commit_an_epoch_only_once_all_have_finished_it(tmp_path):
    def member(rank):
        def flaky(state):
            add_three(state)
            if rank == 1 and state["position"] == 9:
                state["unsaveable"] = object()

        manager = MultiNodeSnapshotManager(tmp_path, group=dist.group.WORLD)
        with pytest.raises(TypeError, match="rank 1"):
            JobRunner({f"rank{rank}": reference_job(flaky)}, manager, "latest").run()
        committed, job = manager.epochs(), reference_job()
        dist.barrier()
        stray = (tmp_path / "rank0.000003").exists()
        last = JobRunner({f"rank{rank}": job}, manager, "latest").run()
        return committed, stray, last, job.state["total"].item()

    assert call_group(2, member, 60) == [([0, 1, 2], True, 4, 145)] * 2


def test_training_resumes_bit_for_bit_with_its_optimizer_and_schedule(tmp_path):
    def train(resume_from_epoch):
        torch.manual_seed(resume_from_epoch or 0)
        model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.BatchNorm1d(4))
        optimizer = torch.optim.Adam(model.parameters())
        schedule = torch.optim.lr_scheduler.MultiStepLR(optimizer, [2])

        def epoch(state):
            optimizer.zero_grad()
            model(torch.eye(4)).exp().sum().backward()
            optimizer.step()
            schedule.step()

        parts = {"model": model, "optimizer": optimizer, "schedule": schedule}
        job = Job(lambda state: None, epoch, lambda state: schedule.last_epoch == 3, parts)
        assert JobRunner(job, SnapshotManager(tmp_path / "db"), resume_from_epoch).run() == 3
        return described(model.state_dict())

    assert train(None) == train(1)


@db_types
def test_a_state_comes_back_with_its_types(tmp_path, db_type):
    state = {
        "tensors": [random_tensor(d, shape) for d in DTYPES for shape in ((), (0, 2), (3, 1))],
        "plain": (None, True, 2**70, -0.0, float("inf"), "é", b"\0", []),
        "dicts": {1: OrderedDict(a=1), "1": Counter([2, 2]), (1, 2): {"tensor": "x"}},
        "a": {"b": torch.ones(2, requires_grad=True)},
        "a/b": torch.zeros(2),
        "durabench/outline": torch.ones(1),
    }
    with SnapshotManager(tmp_path / "db", db_type) as manager:
        manager.save(0, {**state, "numpy": [np.arange(3, dtype=np.uint32), np.float64(2)]})
        loaded = manager.load(0)
    assert repr(loaded.pop("numpy")) == repr([np.arange(3, dtype=np.uint32), np.float64(2)])
    for ours, theirs in zip(state.pop("tensors"), loaded.pop("tensors"), strict=True):
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
        assert not ours.numel() or described(ours.clone()) == described(theirs.clone())
    assert described(loaded) == described(state)


@pytest.fixture(scope="module", params=blobs.db_types())
def finished(request, tmp_path_factory):
    directory = tmp_path_factory.mktemp("finished")
    JobRunner(jobs("ab"), MultiNodeSnapshotManager(directory, request.param)).run()
    return directory, request.param


@pytest.fixture
def manager(finished, tmp_path):
    shutil.copytree(finished[0], tmp_path, dirs_exist_ok=True)
    with MultiNodeSnapshotManager(tmp_path, finished[1]) as manager:
        yield manager


def flip_a_value(path):
    data = path.read_bytes()
    assert data.count(b"position") == 1
    path.write_bytes(data.replace(b"position", b"positioN"))


def take_another_epochs(path):
    shutil.copy(path.with_suffix(".000003"), path)


def cut_between_records(path):
    data = path.read_bytes()
    path.write_bytes(data[: (8 + sum(struct.unpack_from("<ii", data))) % len(data)])


RUINED = [
    *(("b.000004", DAMAGE[how]) for how in ("torn", "emptied", "zeroed", "deleted")),
    *(("b.000004", how) for how in (flip_a_value, take_another_epochs, cut_between_records)),
    *(("000004.commit", DAMAGE[how]) for how in ("flipped", "torn", "emptied", "zeroed")),
]


@pytest.mark.parametrize(("name", "damage"), RUINED)
def test_damage_is_named_and_latest_falls_back_on_every_node(tmp_path, manager, name, damage):
    damage(tmp_path / name)
    with pytest.raises((DamagedCheckpointError, FileNotFoundError), match=name):
        manager.load(4)
    nodes = jobs("ab")
    with pytest.warns(UserWarning, match=f"{name}.*Resuming from epoch 3"):
        assert JobRunner(nodes, manager, "latest").run() == 4
    assert [job.state["total"] for job in nodes.values()] == [145, 145]
    assert manager.load_latest()[0] == 4


@pytest.mark.parametrize("pattern", ["a.*", "*.commit"])
@pytest.mark.parametrize("damage", ["emptied", "deleted"])
def test_with_no_epoch_whole_it_does_not_start_afresh(tmp_path, manager, pattern, damage):
    for path in list(tmp_path.glob(pattern)):
        DAMAGE[damage](path)
    with pytest.raises(DamagedCheckpointError, match="000004"):
        JobRunner(jobs("ab"), manager, "latest").run()


@pytest.mark.parametrize("first", [0, 1])
def test_an_unfinished_first_save_is_told_from_a_missing_commit(tmp_path, first):
    with MultiNodeSnapshotManager(tmp_path) as manager:
        with pytest.raises(TypeError):
            manager.save(first, {"a": {}, "b": {"bad": object()}})
        assert (tmp_path / f"a.00000{first}").exists()
        assert manager.load_latest() is None
        manager.save(first, {"a": {}, "b": {}})
        (tmp_path / f"00000{first}.commit").unlink()
        with pytest.raises(DamagedCheckpointError, match="commit is missing"):
            manager.load_latest()


def test_the_latest_is_the_last_saved_and_a_failed_repeat_keeps_the_old(tmp_path):
    with MultiNodeSnapshotManager(tmp_path, max_to_keep=2) as manager:
        for count, epoch in enumerate([7, 8, 9, 3, 3]):
            manager.save(epoch, {"a": {"count": count}})
        with pytest.raises(TypeError):
            manager.save(3, {"a": {"count": 5}, "b": {"bad": object()}})
        assert manager.load_latest() == (3, {"a": {"count": 4}})
        manager.save(4, {"a": {}})
    assert listing(tmp_path) == {"a.000003", "a.000004", "000003.commit", "000004.commit"}


def test_starting_afresh_over_snapshots_warns_and_then_resumes_the_new_run(tmp_path, manager):
    nodes = {node: Job(dict, dict, lambda state: True) for node in "ab"}
    with pytest.warns(UserWarning, match="Starting afresh"):
        assert JobRunner(nodes, manager).run() == 1
    assert manager.load_latest() == (1, {"a": {}, "b": {}})


def test_a_job_that_does_not_match_its_snapshots_is_refused(tmp_path, manager, finished):
    with pytest.raises(ValueError, match=r"nodes \['a', 'b'\], but this job has \['a'\]"):
        JobRunner(jobs("a"), manager, "latest").run()
    with pytest.raises(FileNotFoundError, match="Epoch 5 is not committed"):
        JobRunner(jobs("ab"), manager, 5).run()
    other = "torch" if finished[1] == "minidb" else "minidb"
    with pytest.raises(ValueError, match="is for db_type"):
        MultiNodeSnapshotManager(tmp_path, other).load_latest()


@pytest.mark.parametrize(
    ("misuse", "cause"),
    [
        (lambda m: m.save(-1, {"a": {}}), "no epoch -1"),
        (lambda m: m.save(0, {"../a": {}}), "file's name"),
        (lambda m: m.save(0, {}), "needs nodes"),
        (lambda m: m.save(0, {"weight": torch.ones(2, 2)}), "must be a dict, not a Tensor"),
        (lambda m: m.save(0, {"a": {"seen": defaultdict(int)}}), "'seen' is of type defaultdict"),
        (lambda m: JobRunner(Job(dict, dict), m).run(), "no stop signal"),
        (lambda m: JobRunner(Job(dict, dict, "done"), m).run(), "'done' is not in the state"),
        (lambda m: JobRunner(reference_job(), m, "last"), '"latest"'),
    ],
)
def test_misuse(tmp_path, misuse, cause):
    with pytest.raises((KeyError, TypeError, ValueError), match=cause):
        misuse(MultiNodeSnapshotManager(tmp_path))


@pytest.mark.skipif(not torch.cuda.is_available(), reason="It takes a GPU.")
@db_types
def test_tensors_return_to_their_gpu(tmp_path, db_type):
    state = {"weight": torch.randn(5, dtype=torch.bfloat16, device="cuda")}
    with SnapshotManager(tmp_path / "db", db_type) as manager:
        manager.save(0, state)
        assert torch.equal(manager.load(0)["weight"], state["weight"])
        assert torch.equal(manager.load(0, "cpu")["weight"], state["weight"].cpu())


def test_a_tensor_that_an_optimizer_holds_is_restored_in_place(tmp_path):
    def run(epochs):
        weight, given = torch.nn.Parameter(torch.zeros(1)), torch.zeros(1)
        optimizer = torch.optim.SGD([weight], lr=1)

        def epoch(state):
            weight.grad = -torch.ones(1)
            optimizer.step()
            state["rebound"] = state["rebound"] + 1

        state = {"nest": [weight], "optimizer": optimizer, "rebound": given}
        job = Job(lambda state: None, epoch, lambda state: state["rebound"] >= epochs, state)
        JobRunner(job, SnapshotManager(tmp_path / "db"), "latest").run()
        assert job.state.keys() == state.keys()
        assert job.state["nest"][0] is weight
        return weight.item(), given.item()

    assert (run(2), run(5)) == ((2, 0), (5, 0))
