"""What every adapter must do with no fault, so that a verdict under one is the library's own."""

import os
import sys
import threading
import tomllib
from pathlib import Path

import pytest
import torch

from durabench.banks.bank import Bank
from durabench.banks.fingerprint import Fingerprint
from durabench.banks.shapes import bank_spec
from durabench.records.errors import BadInputError
from durabench.records.verdicts import Verdict
from durabench.strategies.contract import wait_for_acknowledgement
from durabench.strategies.libraries import LIBRARIES
from durabench.strategies.libraries.lightning import checkpoints_to_try
from durabench.strategies.libraries.stand_in_job import StandInJob
from durabench.strategies.registry import resolve
from durabench.subjects.blame import NotToBlameError
from durabench.subjects.strategy import StrategySubject
from durabench.system.processes.children import ChildError, call_forked
from durabench.system.processes.groups import call_group
from tests.support.libraries import PACKAGES, library

BANK = bank_spec("mixed", 256 * 1024 + 3)
LIMIT_S = 60
NAMES = [name for name in LIBRARIES if name != "safetensors"]
PLAIN = [name for name in NAMES if "+" not in name]


def layout_of(state):
    return {name: (tensor.dtype, tuple(tensor.shape)) for name, tensor in state.items()}


def bits(state):
    return {
        name: (tensor.dtype, tensor.shape, tensor.reshape(-1).view(torch.uint8).tolist())
        for name, tensor in state.items()
    }


def saved(strategy, directory, steps):
    """Step 0, then a restart that saves this many more."""
    subject = StrategySubject(strategy, BANK, steps, LIMIT_S)
    subject.prepare(directory)
    call_forked(lambda: subject.run(directory, os.open(os.devnull, os.O_WRONLY)), LIMIT_S)
    return subject


def judged(subject, directory):
    return subject.judge(directory, b"begin %d\nack %d\n" % (subject.steps, subject.steps))


def async_save_copies_cpu_tensors(folder):
    """Ask torch itself, with no adapter between. Torch 2.6 saves them from the caller's own memory."""
    import torch.distributed.checkpoint as dcp

    weight, addresses = torch.ones(4), []

    class Watching(dcp.DefaultSavePlanner):
        def create_local_plan(self):
            addresses.append(self.state_dict["weight"].data_ptr())
            return super().create_local_plan()

    dcp.async_save({"weight": weight}, checkpoint_id=folder, planner=Watching()).result()
    return addresses != [weight.data_ptr()]


@pytest.mark.parametrize("name", NAMES)
def test_it_resumes_bit_for_bit_and_keeps_what_it_says(name, tmp_path, tmp_path_factory):
    strategy = library(name)
    if name.endswith("+async"):
        probe = tmp_path_factory.mktemp("probe")
        if not call_forked(lambda: async_save_copies_cpu_tensors(probe), LIMIT_S):
            pytest.skip("This torch's async_save lets training change the tensors that it saves.")
    subject = saved(strategy, tmp_path, strategy.keeps + 2)
    held_bytes = sum(path.stat().st_size for path in tmp_path.rglob("*") if path.is_file())
    judgement = judged(subject, tmp_path)
    assert (strategy.name, strategy.format) == (name, "own")
    assert (judgement.verdict, judgement.loaded_step) == (Verdict.INTACT, subject.steps)
    assert held_bytes // BANK.size_bytes == strategy.keeps
    assert [t.name for t in threading.enumerate() if t.name == "training"] == []


@pytest.mark.parametrize("name", PLAIN)
def test_awkward_tensors_come_through_and_a_fresh_start_is_none(name, tmp_path):
    strategy = library(name)
    state = {
        "weight": torch.tensor([0x7FC1, -1, 1], dtype=torch.int16).view(torch.bfloat16),
        "weight.inner": torch.tensor(7),
        "training": torch.tensor([True, False]),
        "": torch.empty(0, 3),
        "optimizer.half": torch.tensor([0.1, -0.0], dtype=torch.float16),
    }

    def first_life():
        os.environ.update(WORLD_SIZE="2", RANK="1", LOCAL_RANK="1")
        instance = strategy.build(tmp_path, layout_of(state))
        fresh = instance.load()
        instance.save(state, 0)
        return fresh

    assert call_forked(first_life, LIMIT_S) is None
    loaded = call_forked(lambda: bits(strategy.build(tmp_path, layout_of(state)).load()), LIMIT_S)
    assert loaded == bits(state)


def test_a_job_holds_the_callers_own_tensors_and_then_lets_go():
    state = Bank(BANK).state
    job = StandInJob(BANK.layout)

    def addresses():
        tensors = [*job.model.buffers(), *job.optimizer.state_dict()["state"]["bank"].values()]
        return {tensor.data_ptr() for tensor in tensors}

    with job.holding(state):
        assert addresses() == {tensor.data_ptr() for tensor in state.values()}
    assert addresses() == set()


def test_what_a_loader_skips_is_missing_and_not_a_step():
    job = StandInJob(BANK.layout)
    with job.newly_built():
        assert job.restored() is None
        job.model.load_state_dict({}, strict=False)
        loaded = Fingerprint(Bank(BANK)).identify(job.restored(), [0])
    assert loaded.step is None
    assert loaded.detail.startswith("missing: model.weight")


def test_trainer_resumes_without_a_word_when_the_optimizer_has_gone(tmp_path):
    subject = saved(library("trainer"), tmp_path, 1)
    (tmp_path / "checkpoint-2" / "optimizer.pt").unlink()
    judgement = judged(subject, tmp_path)
    assert judgement.verdict is Verdict.CORRUPT
    assert judgement.detail.startswith("missing: optimizer.")


def test_lightnings_fallback_compares_steps_and_versions_as_numbers(tmp_path):
    names = [
        "last-v1.ckpt",
        "last.ckpt",
        "epoch=0-step=10-v1.ckpt",
        "epoch=0-step=10.ckpt",
        "epoch=0-step=9.ckpt",
    ]
    for name in [*names, "tmpab12"]:
        (tmp_path / name).touch()
    assert [path.name for path in checkpoints_to_try(tmp_path)] == names


@pytest.mark.parametrize(
    ("name", "newest"), [("dcp+steps", "step-1/.metadata"), ("ignite+keep2", "checkpoint_2.pt")]
)
def test_only_a_fallback_passes_over_an_empty_file(name, newest, tmp_path):
    subject = saved(library(name), tmp_path, 1)
    os.truncate(tmp_path / newest, 0)
    assert judged(subject, tmp_path).verdict is Verdict.LOST
    falling_back = StrategySubject(library(f"{name}+fallback"), BANK, 1, LIMIT_S)
    # Step 1 is not yet acknowledged here, so the judge goes on to save over the damage.
    judgement = falling_back.judge(tmp_path, b"begin 1\n")
    assert (judgement.verdict, judgement.loaded_step) == (Verdict.INTACT, 0)


def test_a_call_that_this_torch_does_not_take_is_no_verdict_on_dcp(tmp_path, monkeypatch):
    subject = saved(library("dcp+steps+fallback"), tmp_path, 1)
    monkeypatch.setattr("torch.distributed.checkpoint.load", lambda state: None)
    with pytest.raises(NotToBlameError, match="adapter"):
        judged(subject, tmp_path)


def test_dcp_names_the_cause_of_an_error(tmp_path):
    subject = saved(library("dcp"), tmp_path, 1)
    (tmp_path / "checkpoint" / "__0_0.distcp").unlink()
    assert judged(subject, tmp_path).detail.startswith("load raised FileNotFoundError")


@pytest.mark.parametrize("name", ["dcp+async", "lightning+tmpdir", "trainer"])
def test_an_error_on_another_thread_reaches_the_caller(name, tmp_path):
    strategy = library(name)

    def save_with_no_room():
        import resource
        import signal

        instance, state = strategy.build(tmp_path, BANK.layout), Bank(BANK).state
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096))
        wait_for_acknowledgement(instance.save(state, 0))

    with pytest.raises(ChildError, match=r"^raised"):
        call_forked(save_with_no_room, LIMIT_S)


@pytest.mark.parametrize("name", ["dcp", "dcp+steps+async"])
def test_dcp_saves_a_shard_for_each_rank(name, tmp_path):
    strategy = library(name)

    def shard(rank, step):
        return {f"rank{rank}.weight": torch.full((8,), 10.0 * rank + step)}

    def train(rank):
        instance = strategy.build(tmp_path, layout_of(shard(rank, 0)))
        assert instance.load() is None
        for step in range(4):
            wait_for_acknowledgement(instance.save(shard(rank, step), step))
        return bits(strategy.build(tmp_path, layout_of(shard(rank, 0))).load())

    assert call_group(2, train, LIMIT_S) == [bits(shard(0, 3)), bits(shard(1, 3))]
    assert len(list(tmp_path.rglob("*.distcp"))) == 2 * strategy.keeps


@pytest.mark.parametrize("name", PACKAGES)
def test_a_missing_library_is_one_line_that_names_a_real_extra(name, monkeypatch):
    package = PACKAGES[name]
    for module in [package, *(m for m in sys.modules if m.startswith(f"{package}."))]:
        monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(BadInputError, match=rf"\A[^\n]*pip install '\.\[{name}\]'\Z"):
        resolve(name)
    project = tomllib.loads((Path(__file__).parents[3] / "pyproject.toml").read_text())["project"]
    assert project["optional-dependencies"][name]


def test_save_file_goes_by_the_librarys_name_too_and_refuses_what_it_cannot_hold():
    strategy = resolve("safetensors")
    assert strategy.name == "save-file"
    strategy.check(BANK.layout)
    with pytest.raises(BadInputError, match="cannot hold waves"):
        strategy.check({"waves": (torch.complex128, (2,))})
