"""Each system under the real judge: save, rotate, crash, resume, save again. The original is the control."""

import os

import pytest

from durabench.banks.bank import Bank
from durabench.banks.shapes import bank_spec
from durabench.records.verdicts import Verdict
from durabench.strategies.registry import resolve
from durabench.strategies.systems import SYSTEMS
from durabench.subjects.strategy import StrategySubject, save_step
from durabench.system.processes.children import call_forked
from tests.engines.block.subjects import FILESYSTEMS
from tests.strategies.systems.subjects import assert_intact, verdicts

BANK = bank_spec("mixed", 64 << 10)
WAYS = ["kill", "io-error", "model cut", "ext4"]
WAYS += [pytest.param(name, marks=pytest.mark.long) for name in FILESYSTEMS if name not in WAYS]
STATES = 5
ORIGINALS = {
    "saver": Verdict.LOST,
    "model-loader": Verdict.CORRUPT,
    "snapshot": Verdict.LOST,
}


@pytest.mark.parametrize("name", SYSTEMS)
def test_with_no_fault_only_the_loader_that_takes_no_copy_goes_wrong(tmp_path, name):
    subject = StrategySubject(resolve(name), BANK)

    def save_twelve():
        strategy, bank = subject.strategy.build(tmp_path, BANK.layout), Bank(BANK)
        assert strategy.load() is None
        for step in range(12):
            save_step(strategy, bank, step)

    call_forked(save_twelve, 60)
    assert len(os.listdir(tmp_path)) <= 6
    expected = Verdict.CORRUPT if name == "model-loader-original" else Verdict.INTACT
    assert subject.judge(tmp_path, b"begin 11\nack 11\n").verdict is expected


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("name", ORIGINALS)
def test_ours_is_intact_where_the_original_is_not(tmp_path, name, way):
    assert_intact(
        verdicts(StrategySubject(resolve(name), BANK), way, tmp_path, STATES), at_least=STATES
    )
    original, expected = StrategySubject(resolve(f"{name}-original"), BANK), ORIGINALS[name]
    assert verdicts(original, way, tmp_path, 60, until=expected)[-1].verdict is expected
