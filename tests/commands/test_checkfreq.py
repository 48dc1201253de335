"""CheckFreq's crash test. All tests but the first use small tensors, which changes no logic."""

import os
import re
import time

import pytest
import torch
from typer.testing import CliRunner

from durabench.cli.app import build
from durabench.commands.checkfreq import banks
from durabench.records.errors import BadInputError
from tests.support.small_mounts import small_tmpfs

FIRST, SECOND = "chk/model.chk", "chk/model_new.chk"


@pytest.fixture(autouse=True)
def _in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def small(monkeypatch):
    monkeypatch.setattr(banks, "_SHAPE", torch.Size((8, 1024)))


def run(flags=""):
    return CliRunner().invoke(build(), ["crash-test", *flags.split()], catch_exceptions=False)


def lines(*pairs):
    return "".join(f"Ten {bank} : {equal}\n" for bank, equal in pairs)


def zero_a_block(path):
    with open(path, "r+b") as file:
        file.seek(8192)
        file.write(bytes(4096))


def test_the_banks_are_the_originals_tensor_for_tensor():
    result = run("--num_tensors 1")
    assert re.fullmatch(
        r"Starting save to \./chk/model\.chk\.\.\nReturned from save in \d+\.\d\d s\n"
        r"Starting save to \./chk/model_new\.chk\.\.\nReturned from save in \d+\.\d\d s\n",
        result.stdout,
    )
    with torch.random.fork_rng([]):
        torch.manual_seed(2)
        for path in (FIRST, SECOND):
            bank = torch.load(path, mmap=True)
            assert list(bank) == [0]
            assert torch.equal(bank[0], torch.randn(256, 3, 224, 224))


def test_the_banks_take_turns_even_with_one(small):
    generator = torch.Generator().manual_seed(2)
    draws = [torch.randn(8, 1024, generator=generator) for _ in range(6)]
    run("--one")
    assert os.listdir("chk") == ["model.chk"]
    assert torch.equal(torch.stack(list(torch.load(FIRST).values())), torch.stack(draws[::2]))


@pytest.mark.parametrize(
    ("flags", "each_tensor"),
    [
        ("", [(1, True), (2, True)]),
        ("--one", [(1, True)]),
        ("--overwrite", [(1, False), (2, True)]),
        ("--overwrite --one", [(1, True), (2, False)]),
        ("--dir deep/er", [(1, True), (2, True)]),
    ],
)
@pytest.mark.parametrize("reference", [False, True], ids=["from seed", "same flags as reference"])
def test_an_unharmed_run_passes(small, flags, each_tensor, reference):
    run(flags)
    if reference:
        run(f"{flags} --dir chk-compare")
    result = run(f"{flags} --check")
    assert (result.exit_code, result.stdout) == (0, lines(*each_tensor) * 3)
    assert os.path.exists("chk-compare") == reference


@pytest.mark.parametrize(
    ("saved", "checked", "cause"),
    [
        ("--one", "--overwrite", None),
        ("--one", "", "model_new.chk is missing"),
        ("--overwrite", "--overwrite --one", "holds the second bank"),
        ("--overwrite", "--one", "holds the second bank"),
        ("--num_tensors 2", "", "lacks tensors 2"),
        ("", "--num_tensors 2", "also holds 2"),
        ("", "--dir nowhere", "nowhere/model.chk is missing"),
    ],
)
def test_only_a_bank_that_could_be_there_passes(small, saved, checked, cause):
    run(saved)
    result = run(f"{checked} --check")
    assert result.exit_code == (1 if cause else 0)
    assert (cause or "") in result.stderr
    assert os.listdir() == ["chk"]


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda: os.truncate(FIRST, 0), "is empty"),
        (lambda: os.truncate(FIRST, 50_000), "does not load"),
        (lambda: zero_a_block(FIRST), "neither bank has its tensors 0"),
        (lambda: torch.save(torch.load(FIRST) | {1: torch.load(SECOND)[1]}, FIRST), "mixes"),
        (lambda: torch.save(torch.load(FIRST) | {1: "text"}, FIRST), "damaged"),
        (lambda: torch.save({k: v.T for k, v in torch.load(FIRST).items()}, FIRST), "damaged"),
        (lambda: torch.save([], FIRST), "holds a list"),
    ],
)
def test_damage_is_named(small, damage, cause):
    run()
    damage()
    result = run("--check --overwrite")
    assert result.exit_code == 1
    assert cause in result.stderr
    assert len(result.stdout.splitlines()) == 6


def test_a_reference_run_comes_before_the_seed(small, monkeypatch):
    with monkeypatch.context() as another_machine:
        another_machine.setattr(banks, "_SEED", 3)
        run()
        run("--dir chk-compare")
    assert run("--check").exit_code == 0
    os.rename("chk-compare", "away")
    assert run("--check").exit_code == 1


def test_a_damaged_reference_vouches_for_nothing(small):
    for directory in ("chk", "chk-compare"):
        run(f"--dir {directory}")
        zero_a_block(f"{directory}/model.chk")
    with pytest.raises(BadInputError, match="fails its checksums"):
        run("--check")
    assert run("--check --dir chk-compare").exit_code == 1


def test_persist_flushes_each_whole_file_and_sleep_comes_last(small, monkeypatch):
    calls = []
    monkeypatch.setattr(os, "fsync", lambda descriptor: calls.append(os.fstat(descriptor).st_size))
    monkeypatch.setattr(time, "sleep", calls.append)
    run()
    assert calls == []
    run("--persist --sleep")
    assert calls == [os.path.getsize(FIRST), os.path.getsize(SECOND), 30]


@pytest.mark.parametrize(("count", "cause"), [(0, "cannot have 0"), (10**9, "of memory")])
def test_a_bad_count_leaves_nothing(count, cause):
    with pytest.raises(BadInputError, match=cause):
        run(f"--num_tensors {count}")
    assert os.listdir() == []


def test_a_directory_that_is_too_small_leaves_nothing(tmp_path):
    with small_tmpfs(tmp_path / "tiny") as tiny:
        with pytest.raises(BadInputError, match="294 MiB in tiny/a/b"):
            run("--num_tensors 1 --dir tiny/a/b")
        assert os.listdir(tiny) == []
