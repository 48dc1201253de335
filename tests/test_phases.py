import time

from durabench.phases import Phase, timed
from durabench.records.schema import Timing


def test_a_phase_adds_up_and_leaves_out_the_phases_inside_it():
    phases_s, started_s = {}, time.perf_counter()
    for _ in range(2):
        with timed(phases_s, Phase.WRITE), timed(phases_s, Phase.FILE_FLUSH):
            time.sleep(0.02)
    assert phases_s["file_flush"] >= 0.04
    assert phases_s["write"] + phases_s["file_flush"] <= time.perf_counter() - started_s
    assert {type(name) for name in phases_s} == {str}


def test_a_users_class_keeps_whatever_names_it_reports():
    cell = {"target": "disk", "filesystem": "ext4", "strategy": "my:Own", "format": "own"}
    phases_s = {"upload": 1.0, "fsync": 2.0, "file_flush": 3.0}
    timing = Timing(
        **cell, size_bytes=1, round=1, stall_s=6, ack_s=6, durable_s=6, phases_s=phases_s
    )
    assert Timing.model_validate_json(timing.model_dump_json()).phases_s == phases_s
