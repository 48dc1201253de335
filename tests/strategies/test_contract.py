"""What the harness relies on in every named strategy. The libraries' share a costly import elsewhere."""

import pytest

from durabench.banks.bank import Bank
from durabench.banks.fingerprint import Fingerprint
from durabench.banks.shapes import bank_spec
from durabench.strategies.contract import wait_for_acknowledgement
from durabench.strategies.libraries import LIBRARIES
from durabench.strategies.registry import NAMED, resolve
from durabench.system.linux.cache import disk_usage_bytes
from durabench.system.processes.children import call_forked

BANK = bank_spec("mixed", 1 << 20)


@pytest.mark.parametrize("name", [name for name in NAMED if name not in LIBRARIES])
def test_it_resumes_from_its_last_step_and_keeps_no_more_than_it_says(tmp_path, name):
    spec = resolve(name)
    last_step = spec.keeps + 2

    def save():
        bank, strategy = Bank(BANK), spec.build(tmp_path, BANK.layout)
        assert strategy.load() is None
        for step in range(last_step + 1):
            bank.advance(step)
            wait_for_acknowledgement(strategy.save(bank.state, step))

    def load():
        state = spec.build(tmp_path, BANK.layout).load()
        return Fingerprint(Bank(BANK)).identify(state, range(last_step + 1)).step

    call_forked(save, 60)
    assert spec.name == name
    assert call_forked(load, 60) == last_step
    assert disk_usage_bytes(tmp_path) < (spec.keeps + 0.9) * BANK.size_bytes
