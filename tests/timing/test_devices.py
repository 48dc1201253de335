"""``--device``. Without a GPU, the CPU stands in as the device, and the tests that need one skip."""

from dataclasses import replace

import pytest
import torch

from durabench.banks.bank import Bank
from durabench.banks.fingerprint import Fingerprint
from durabench.banks.shapes import bank_spec
from durabench.records.errors import BadInputError
from durabench.records.schema import BankFacts, Run, Timing
from durabench.records.verdicts import Reason
from durabench.subjects.blame import Workplace
from durabench.subjects.resume import save_failed
from durabench.system.processes.children import ChildError, call_forked
from durabench.timing.devices import OnDevice, parse_device
from tests.support.commands import durabench, each, records

BANK = bank_spec("mixed", 64 * 1024)
needs_gpu = pytest.mark.skipif(not torch.cuda.device_count(), reason="It takes a GPU.")


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda:0", marks=needs_gpu)])
def test_each_step_is_copied_into_the_same_tensors_on_the_device(device):
    def steps_and_addresses():
        bank, placement = Bank(BANK), OnDevice(torch.device(device))
        fingerprint, steps, addresses = Fingerprint(bank), [], set()
        for step in range(3):
            state = placement.placed(bank.state)
            bank.advance(step + 1)
            placement.wait()
            placement.arrive(state)
            steps.append(fingerprint.identify(state, range(5)).step)
            addresses |= {(str(tensor.device), tensor.data_ptr()) for tensor in state.values()}
        return steps, addresses

    steps, addresses = call_forked(steps_and_addresses, 120)
    assert steps == [0, 1, 2]
    assert [name for name, _ in addresses] == [device] * len(BANK.tensors)


def test_a_device_with_no_room_is_not_the_strategys_fault(tmp_path):
    too_large = {"bank": torch.zeros(1).expand(1 << 60)}
    with pytest.raises(ChildError) as failure:
        call_forked(lambda: OnDevice(torch.device("cpu")).placed(too_large), 120)
    judgement = save_failed(failure.value, Workplace(tmp_path, 1, 1))
    assert (judgement.verdict.tested, judgement.reason) == (False, Reason.HARNESS_FAILED)


@pytest.mark.parametrize("name", ["gpu", "cuda:", "cuda:-1", "cuda:01", "cuda:0,1", ""])
def test_an_unknown_device_is_refused(name):
    with pytest.raises(BadInputError, match="Give cpu, cuda"):
        parse_device(name)


def test_with_no_gpu_the_run_is_refused_before_it_writes(tmp_path):
    done = durabench("run", "--device", " CUDA", cwd=tmp_path, CUDA_VISIBLE_DEVICES="")
    assert done.returncode == 2
    assert "GPU" in done.stderr
    assert "Drop --device" in done.stderr
    assert not [path for path in tmp_path.rglob("*") if path.is_file()]


def test_a_bank_on_a_gpu_is_of_another_kind_and_an_older_result_is_on_the_host():
    older = BankFacts(shape="mixed", size_bytes=1, tensors=1)
    assert older.kind == BANK.facts().kind == "mixed"
    assert replace(BANK, device="cuda").shard(1, 2).facts().kind == "mixed on cuda"


@needs_gpu
def test_saves_from_a_gpu_are_timed_and_load_back(tmp_path):
    names = ["overwrite", "rename+fsync+dirsync+async", "durable", "durable+async"]
    flags = ["--device=cuda", "--size=64MiB", "--rounds=1", "--fault=none", "--out=run.jsonl"]
    done = durabench("run", *flags, *each("--strategy", *names), cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    assert {timing.strategy for timing in records(tmp_path / "run.jsonl", Timing)} == set(names)
    assert records(tmp_path / "run.jsonl", Run)[0].bank.device == "cuda"
