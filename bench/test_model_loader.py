"""Five background saves of a small model, 0.2 s apart.

pytest bench/test_model_loader.py --benchmark-only -m targets
"""

import time

import pytest
from torch.nn import Linear, Sequential

from durabench import FileModelLoader
from durabench.system.scratch.folders import scratch_folder

SAVES, APART_S = 5, 0.2
LONGEST_STALL_S, LAST_CALLBACK_S = 0.1, 1.2


def five_saves(model, directory):
    """Return the longest call to ``save``, and the time from the first call to the last callback."""
    stalls_s, called_s = [], []
    with FileModelLoader(model, directory, ttl=None) as loader:
        began_s = time.perf_counter()
        for number in range(SAVES):
            time.sleep(APART_S if number else 0)
            before_s = time.perf_counter()
            loader.save(lambda storage: called_s.append(time.perf_counter() - began_s))
            stalls_s.append(time.perf_counter() - before_s)
    assert len(called_s) == SAVES
    return max(stalls_s), max(called_s)


@pytest.mark.targets
def test_five_saves_all_call_back_in_time(benchmark, durabench_dirs):
    model, rounds = Sequential(Linear(1024, 1024), Linear(1024, 100)), []
    with scratch_folder(durabench_dirs[0]) as scratch:
        benchmark.pedantic(
            lambda: rounds.append(five_saves(model, scratch / str(len(rounds)))), rounds=5
        )
    stalls_s, callbacks_s = zip(*rounds, strict=True)
    benchmark.extra_info.update(longest_stall_s=stalls_s, last_callback_s=callbacks_s)
    assert max(stalls_s) < LONGEST_STALL_S
    assert max(callbacks_s) < LAST_CALLBACK_S
