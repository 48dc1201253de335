"""Which files of a folder make the bank, and which folders are refused."""

import inspect
import json
import pickle
import shutil

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from safetensors.torch import save_file
from torch.distributed.tensor import DTensor, Shard, init_device_mesh

from durabench.banks.bank import Bank
from durabench.banks.checkpoints import checkpoint_spec
from durabench.records.errors import BadInputError
from durabench.records.sizes import MIB
from durabench.system.processes.children import forked
from tests.support.real_checkpoints import described, notes_of, state_of

WEIGHTS = {"a": torch.arange(24.0).reshape(6, 4), "b": torch.arange(30.0).reshape(5, 6)}
SIZE_BYTES = (24 + 30) * 4
INDEX = "model.safetensors.index.json"
SHARDS = {"a": "model-00001-of-00002.safetensors", "b": "model-00002-of-00002.safetensors"}

CAN_SAVE_APART = "use_collectives" in inspect.signature(dcp.save).parameters


def write(folder, *names, state=WEIGHTS):
    for name in names:
        path = folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        (save_file if name.endswith(".safetensors") else torch.save)(state, path)


@pytest.fixture
def sharded(tmp_path):
    for name, shard in SHARDS.items():
        write(tmp_path, shard, state={name: WEIGHTS[name]})
    (tmp_path / INDEX).write_text(json.dumps({"weight_map": SHARDS}), encoding="utf-8-sig")
    return tmp_path


def test_the_index_says_which_files_count(sharded):
    write(sharded, "merged.safetensors")
    (sharded / "pytorch_model.bin").write_text("version https://git-lfs.github.com/spec/v1")
    assert described(state_of(sharded)) == described(state_of(sharded / INDEX))
    assert described(state_of(sharded)) == described(WEIGHTS)
    assert "leaves out merged.safetensors, pytorch_model.bin" in notes_of(sharded)


def test_one_shard_is_taken_alone_with_a_note(sharded):
    assert list(state_of(sharded / SHARDS["a"])) == ["a"]
    assert "one shard" in notes_of(sharded / SHARDS["a"])


@pytest.mark.parametrize("indexed", [True, False])
@pytest.mark.parametrize("shard", SHARDS.values())
def test_a_missing_shard_is_named(sharded, shard, indexed):
    if not indexed:
        (sharded / INDEX).unlink()
    assert checkpoint_spec(sharded).size_bytes == SIZE_BYTES
    (sharded / shard).unlink()
    with pytest.raises(BadInputError, match=f"missing: {shard}"):
        checkpoint_spec(sharded)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ('{"weight_map": {', "not JSON"),
        ("[]", "no weight_map"),
        (json.dumps({"weight_map": SHARDS | {"c": SHARDS["a"]}}), "does not hold: c"),
    ],
)
def test_a_bad_index_is_refused(sharded, text, words):
    (sharded / INDEX).write_text(text)
    with pytest.raises(BadInputError, match=words):
        checkpoint_spec(sharded)


@pytest.mark.parametrize(
    ("names", "copies"),
    [
        (["model.safetensors", "model.fp16.safetensors", "._model.safetensors"], 1),
        (["model.safetensors", "optimizer.pt"], 2),
        (["model.safetensors", "checkpoint-1/model.safetensors"], 1),
        (["logs/version_0/checkpoints/last.ckpt"], 1),
        (["consolidated.00.pth", "consolidated.01.pth"], 2),
        ([f"shard-0000{rank}-model-00001-of-00001.safetensors" for rank in (1, 2)], 2),
        (["rank0/model.pt", "rank1/model.pt"], 2),
        (["mp_rank_00_000/model.pt", "mp_rank_00_001/model.pt"], 2),
        ([f"layer_0{n}-model_0{n}-model_states.pt" for n in (0, 1)], 2),
        (["shard_0.pt", "shard_1.pt"], 2),
        (["model.pt", "ema.pt", "model.optim.pt", "rng_state_0.pth", "rng_state_1.pth"], 5),
        (["model.safetensors", "model_1.safetensors", "random_states_0.pkl"], 3),
        (["model_index.json", "unet/model.safetensors", "unet/model.bin", "vae/model.bin"], 2),
        (["model.bin", "global_step5/zero_pp_rank_0_mp_rank_00_optim_states.pt"], 2),
    ],
)
def test_the_parts_of_one_save_add_up_and_copies_do_not(tmp_path, names, copies):
    write(tmp_path, *names)
    assert checkpoint_spec(tmp_path).size_bytes == copies * SIZE_BYTES


@pytest.mark.parametrize(
    "names",
    [
        ["epoch=1.ckpt", "epoch=2.ckpt"],
        ["frank_100.ckpt", "frank_200.ckpt"],
        ["lora_rank8_step100.pt", "lora_rank8_step200.pt"],
        ["lora_rank8/adapter_model.safetensors", "lora_rank16/adapter_model.safetensors"],
        ["step100_rank0.pt", "step200_rank0.pt"],
        ["optimizer_step1.pt", "optimizer_step2.pt"],
        ["with_optimizer_1.pt", "with_optimizer_2.pt"],
        ["checkpoint-500/model.safetensors", "checkpoint-1000/model.safetensors"],
        ["global_step1/mp_rank_00_model_states.pt", "global_step2/mp_rank_00_model_states.pt"],
    ],
)
def test_several_checkpoints_are_refused_by_name(tmp_path, names):
    write(tmp_path, *names)
    choices = ", ".join(name.split("/")[0] for name in names)
    with pytest.raises(BadInputError, match=f"several checkpoints: {choices}"):
        checkpoint_spec(tmp_path)


def test_a_large_file_in_another_format_is_named_as_left_out(tmp_path):
    write(tmp_path, "model.safetensors")
    (tmp_path / "config.json").write_text("{}")
    assert notes_of(tmp_path) == ""
    (tmp_path / "moments.msgpack").write_bytes(bytes(2 * MIB))
    assert "leaves out moments.msgpack." in notes_of(tmp_path)


def test_a_file_is_a_copy_only_if_it_holds_the_same_weights(tmp_path):
    write(tmp_path, "model.pt")
    write(tmp_path, "adapter.safetensors", state={"x": torch.ones(3)})
    assert checkpoint_spec(tmp_path).size_bytes == SIZE_BYTES + 3 * 4


@pytest.mark.parametrize("name", ["scaler.pkl", "tokenizer.bin", "pytorch_model.bin"])
def test_another_programs_file_is_left_out_unless_it_is_named_as_the_model(tmp_path, name):
    write(tmp_path, "ckpt.pt")
    (tmp_path / name).write_bytes(pickle.dumps({"a": 1}))
    if "model" in name:
        with pytest.raises(BadInputError, match=name):
            checkpoint_spec(tmp_path)
    else:
        assert checkpoint_spec(tmp_path).size_bytes == SIZE_BYTES


def test_the_legacy_format_is_known_in_an_old_pickle_protocol(tmp_path):
    torch.save(WEIGHTS, tmp_path / "a.pt", pickle_protocol=1, _use_new_zipfile_serialization=False)
    assert described(state_of(tmp_path / "a.pt")) == described(WEIGHTS)


def test_links_to_a_checkpoint_do_not_count_again(tmp_path):
    write(tmp_path, "run/epoch=1.ckpt")
    (tmp_path / "run/last.ckpt").symlink_to("epoch=1.ckpt")
    (tmp_path / "run/up").symlink_to("..")
    (tmp_path / "latest").symlink_to("run")
    assert described(state_of(tmp_path)) == described(WEIGHTS)


def test_a_hub_cache_gives_its_main_snapshot(tmp_path):
    for revision, state in (("old", {"a": torch.ones(1)}), ("new", WEIGHTS)):
        write(tmp_path, "blobs/next.safetensors", state=state)
        (tmp_path / "blobs/next.safetensors").rename(tmp_path / "blobs" / revision)
        (tmp_path / "snapshots" / revision).mkdir(parents=True)
        link = tmp_path / "snapshots" / revision / "model.safetensors"
        link.symlink_to(f"../../blobs/{revision}")
    (tmp_path / "refs").mkdir()
    (tmp_path / "refs/main").write_text("new")
    assert described(state_of(tmp_path)) == described(WEIGHTS)
    (tmp_path / "blobs/new").unlink()
    with pytest.raises(BadInputError, match=r"model\.safetensors: it is a broken link"):
        checkpoint_spec(tmp_path)


@pytest.fixture(scope="module")
def saved_by_two_ranks(tmp_path_factory):
    """A distributed checkpoint in which one tensor is split by rows, and the other by columns."""
    folder = tmp_path_factory.mktemp("distributed")

    def save(rank, channel):
        dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
        mesh = init_device_mesh("cpu", (2,))
        state = {
            name: DTensor.from_local(whole.chunk(2, axis)[rank].contiguous(), mesh, [Shard(axis)])
            for axis, (name, whole) in enumerate(WEIGHTS.items())
        }
        dcp.save(state | {"step": torch.tensor(7), "rate": 0.1}, checkpoint_id=folder / "step")
        if CAN_SAVE_APART:
            dcp.save(state, checkpoint_id=folder / "apart", use_collectives=False)
        channel.send("saved")

    with forked(lambda c: save(0, c)) as first, forked(lambda c: save(1, c)) as second:
        assert first.receive(120) == second.receive(120) == "saved"
    return folder / "step"


def test_a_distributed_checkpoint_is_put_together_and_split_again(saved_by_two_ranks):
    spec = checkpoint_spec(saved_by_two_ranks)
    assert described(Bank(spec).state) == described(WEIGHTS | {"step": torch.tensor(7)})
    for name, whole in WEIGHTS.items():
        rows = [Bank(spec.shard(rank, 3)).state[f"rank{rank}.{name}"] for rank in range(3)]
        assert torch.equal(torch.cat(rows), whole)
    assert checkpoint_spec(saved_by_two_ranks / "__1_0.distcp").layout == spec.layout


@pytest.mark.skipif(not CAN_SAVE_APART, reason="This torch always saves with collectives.")
def test_ranks_that_saved_apart_give_their_own_chunks(saved_by_two_ranks):
    chunks = {
        name + suffix: whole.chunk(2, axis)[rank]
        for axis, (name, whole) in enumerate(WEIGHTS.items())
        for rank, suffix in enumerate(["", "_2"])
    }
    assert described(state_of(saved_by_two_ranks.with_name("apart"))) == described(chunks)


@pytest.mark.parametrize(
    ("name", "kept_bytes", "words"),
    [
        (".metadata", None, "no .metadata"),
        (".metadata", 0, ".metadata: it is cut short"),
        ("__1_0.distcp", None, "__1_0.distcp: it does not exist"),
        ("__1_0.distcp", -1, "__1_0.distcp: it is cut short"),
    ],
)
def test_an_unfinished_distributed_checkpoint_is_refused(
    saved_by_two_ranks, tmp_path, name, kept_bytes, words
):
    path = shutil.copytree(saved_by_two_ranks, tmp_path / "step") / name
    if kept_bytes is None:
        path.unlink()
    else:
        path.write_bytes(path.read_bytes()[:kept_bytes])
    with pytest.raises(BadInputError, match=words):
        checkpoint_spec(path.parent)
