"""A search that stopped early is reported for its own strategy and fault, and for no other pair."""

import pytest

from durabench.records.schema import Trial
from durabench.report.analysis.untested import rows_by_gap
from durabench.report.render.markdown import markdown_page
from tests.report.canned import DISK, crashed, loaded, search


def thin(strategy, fault):
    """Return a pass on three states of two hundred, as each release records it."""
    counts = {"required_tried": 3, "required_total": 40}
    found = search(strategy, fault, ["intact"] * 3, total=200)
    return [r.model_copy(update=counts) if isinstance(r, Trial) else r for r in found]


@pytest.mark.parametrize("run_fields", [{}, {"wanted": []}], ids=["first release", "later"])
def test_a_thin_pass_is_never_claimed_for_a_fault_that_failed(tmp_path, run_fields):
    records = [
        DISK,
        *crashed("a", kill=None, io_error="lost"),
        *crashed("b", io_error=None, power_cut=None),
        *thin("a", "kill"),
        *thin("b", "io-error"),
    ]
    results = loaded(tmp_path, records, **run_fields)
    gaps = {
        (cell.row.strategy, cell.fault): [gap.command for gap in cell.gaps]
        for cell in results.safety.cells
    }
    assert gaps["a", "io-error"] == []
    for strategy, fault in (("a", "kill"), ("b", "io-error")):
        command = gaps[strategy, fault][0]
        assert f"--strategy {strategy} --fault {fault} " in command
        assert command.endswith("--budget 0")
    assert gaps["b", "io-error"][0] in markdown_page(results)
    lines = rows_by_gap(results.safety, [])
    named = {
        row.strategy for (fault, _), rows in lines.items() if fault == "io-error" for row in rows
    }
    assert named == {"b"}
