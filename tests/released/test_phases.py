"""The first release called the durable writer's two flushes ``fsync`` and ``dirsync``."""

import json

import pytest

import durabench
from durabench.report.load.results import load_results
from durabench.report.render.plots.galleries import strategy_galleries
from durabench.report.render.tables import timings_table
from tests.report.render.test_plots import texts


@pytest.fixture
def durable_alone(released):
    """The released result with only the timings of ``durable``, and the phases stored for them."""
    records = [json.loads(line) for line in (released / "run.jsonl").read_text().splitlines()]
    records = [r for r in records if r["kind"] != "timing" or r["strategy"] == "durable"]
    path = released / "durable.jsonl"
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return load_results([path]), [r["phases_s"] for r in records if r["kind"] == "timing"]


def test_the_table_has_the_flush_times(durable_alone):
    results, stored = durable_alone
    table = timings_table(results)
    assert list(table["file_flush_s"]) == [phases_s["fsync"] for phases_s in stored] != []
    assert list(table["directory_flush_s"]) == [phases_s["dirsync"] for phases_s in stored]


def test_the_plot_has_the_flush_times(durable_alone):
    plots = texts(strategy_galleries(durable_alone[0]))
    assert {"file flush", "directory flush"} <= set(plots["Where the time goes"][0])


def test_a_receipt_still_answers_to_the_released_names(tmp_path):
    with durabench.BackgroundSaver() as saver:
        phases_s = saver.save({"step": 1}, tmp_path / "model.pt").result().phases_s
    assert phases_s["fsync"] == phases_s.get("fsync") == phases_s["file_flush"]
    assert ("dirsync" in phases_s, "sync" in phases_s) == (True, False)
