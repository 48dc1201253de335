import itertools
import os
import time

import pytest
import torch

from durabench.banks.bank import Bank
from durabench.banks.fingerprint import Fingerprint
from durabench.banks.shapes import bank_spec
from durabench.records.errors import BadInputError
from durabench.snippets.formats import FORMATS
from durabench.snippets.recipes import PLACEMENTS
from durabench.strategies.contract import wait_for_acknowledgement
from durabench.strategies.registry import resolve
from durabench.subjects.strategy import StrategySubject, save_step
from durabench.system.processes.children import call_forked
from durabench.system.syscalls.interceptor import intercepted

BANK = bank_spec("mixed", 16 * 1024)
RECIPES = [
    "".join(parts)
    for parts in itertools.product(
        PLACEMENTS, *(("", f"+{o}") for o in ("fsync", "dirsync", "async"))
    )
]


@pytest.mark.parametrize("format_name", FORMATS)
def test_every_recipe_resumes_from_its_last_step_and_rotates(tmp_path, format_name):
    def check():
        bank = Bank(BANK)
        fingerprint = Fingerprint(bank)
        for name in RECIPES:
            spec, directory = resolve(name, format_name), tmp_path / name
            directory.mkdir()
            saver = spec.build(directory, BANK.layout)
            assert saver.load() is None
            for step in range(8, 12):
                save_step(saver, bank, step)
            state = spec.build(directory, BANK.layout).load()
            assert fingerprint.identify(state, range(12)).step == 11, name
            assert len(os.listdir(directory)) == spec.keeps * (2 if "marker" in name else 1), name
        return len(RECIPES)

    assert call_forked(check, 120) == 32


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("overwrite", "open checkpoint.pt, write checkpoint.pt"),
        (
            "rename+fsync+dirsync",
            "open checkpoint.tmp, write checkpoint.tmp, flush checkpoint.tmp, rename checkpoint.tmp, "
            "flush .",
        ),
        ("new-file+dirsync", "open 2.pt, write 2.pt, flush ., delete 0.pt"),
        (
            "marker+fsync+dirsync",
            "open 2.pt, write 2.pt, flush 2.pt, flush ., open 2.done, flush 2.done, flush ., "
            "delete 0.done, delete 0.pt",
        ),
    ],
)
def test_the_calls_come_in_the_documented_order(tmp_path, name, expected):
    subject = StrategySubject(resolve(name), BANK, steps=2)
    subject.prepare(tmp_path)
    seen = []
    with intercepted(subject.run, tmp_path, subject.timeout_s) as gate:
        for call in gate.calls():
            if b"begin 2" in gate.output and call.action != "close":
                seen.append(f"{call.action} {call.paths[0].removeprefix('step-00000')}")
            gate.allow(call)
    assert ", ".join(call for call, _ in itertools.groupby(seen)) == expected


@pytest.mark.parametrize("format_name", ["torch", "safetensors", "numpy"])
def test_formats_keep_dtype_shape_and_bits(tmp_path, format_name):
    dtypes = (torch.bfloat16, torch.float16, torch.float8_e5m2, torch.int64, torch.bool)
    state = {f"file:{dtype}": torch.arange(6).reshape(2, 3).to(dtype) for dtype in dtypes}
    state |= {"file": torch.tensor(1.5), "empty": torch.empty(0, 2), "rows": torch.eye(3)[:, :2]}
    saver = resolve("rename", format_name).build(tmp_path, {})
    saver.save(state, 0)
    loaded = saver.load()
    assert loaded.keys() == state.keys()
    for name, tensor in state.items():
        assert (loaded[name].dtype, loaded[name].shape) == (tensor.dtype, tensor.shape)
        assert torch.equal(loaded[name].double(), tensor.double())


@pytest.mark.parametrize(("name", "damage"), [("new-file", "truncate"), ("marker", "unmark")])
def test_resuming_passes_over_an_unfinished_file(tmp_path, name, damage):
    saver = resolve(name).build(tmp_path, {})
    for step in (9, 10):
        saver.save({"step": torch.tensor(step)}, step)
    assert saver.load()["step"] == 10
    if damage == "truncate":
        os.truncate(tmp_path / "step-000010.pt", 100)
    else:
        (tmp_path / "step-000010.done").unlink()
    assert saver.load()["step"] == 9


def test_a_background_save_reuses_its_snapshot_and_reports_errors(tmp_path):
    def check():
        saver = resolve("rename+async").build(tmp_path / "later", {})
        state = {"w": torch.ones(100)}
        with pytest.raises(FileNotFoundError):
            saver.save(state, 0).result(30)
        address = saver.globals["snapshot"]["w"].data_ptr()
        (tmp_path / "later").mkdir()
        # A job that never looks at its futures must hear of the failure too, once.
        with pytest.raises(FileNotFoundError):
            saver.save(state, 1)
        future = saver.save(state, 1)
        state["w"].zero_()
        future.result(30)
        reused = saver.globals["snapshot"]["w"].data_ptr() == address
        return reused, saver.load()["w"].sum().item()

    assert call_forked(check, 60) == (True, 100)


@pytest.mark.parametrize(
    ("name", "phases"),
    [
        ("overwrite", "write"),
        ("rename+fsync+dirsync", "write file_flush rename directory_flush"),
        ("new-file+async", "snapshot write delete"),
        ("marker+fsync", "write file_flush delete"),
    ],
)
def test_each_save_is_split_into_its_own_phases(tmp_path, name, phases):
    def save():
        # An earlier durable save in the same process must not lend its phases to a recipe.
        resolve("durable").build(tmp_path / "other", {}).save({}, 0)
        saver = resolve(name).build(tmp_path, {})
        for step in range(3):
            started_s = time.perf_counter()
            wait_for_acknowledgement(saver.save({"w": torch.ones(9)}, step))
            assert sum(saver.phases_s.values()) <= time.perf_counter() - started_s
        return set(saver.phases_s), saver.io_mode

    assert call_forked(save, 60) == (set(phases.split()), "buffered")


@pytest.mark.parametrize(
    ("format_name", "layout"),
    [("safetensors", {"w": (torch.complex128, (1,))}), ("minidb", {"": (torch.float32, (1,))})],
)
def test_a_format_refuses_what_it_cannot_hold(format_name, layout):
    resolve("rename", "torch").check(layout)
    with pytest.raises(BadInputError, match=f"The {format_name} format cannot hold"):
        resolve("rename", format_name).check(layout)


def test_names_are_read_in_any_case_and_order():
    spec = resolve(" New_File+ASYNC+Fsync", "SafeTensors")
    assert (spec.name, spec.format) == ("new-file+fsync+async", "safetensors")


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("renme+fsync", "Did you mean rename\\+fsync"),
        ("rename+fsnc", "Did you mean fsync"),
        ("durabel", "Did you mean durable"),
        ("rename+fsync+fsync", "repeats"),
        ("", "Unknown strategy"),
    ],
)
def test_a_near_miss_is_answered_with_the_likely_name(name, words):
    with pytest.raises(BadInputError, match=words):
        resolve(name)


@pytest.mark.parametrize("name", ["new-file", "marker"])
def test_a_repeated_step_never_touches_its_first_file_and_takes_no_place_of_its_own(tmp_path, name):
    saver = resolve(name).build(tmp_path, {})
    for value, step in enumerate([1, 2, 2, 2]):
        saver.save({"value": torch.tensor(value)}, step)
    assert saver.load()["value"] == 3
    assert {path.name for path in tmp_path.glob("*.pt")} == {"step-000001.pt", "step-000002-2.pt"}
