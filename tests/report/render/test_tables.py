import csv
import io

import pytest

from durabench.report.render.tables import as_csv, outcomes_table, timings_table
from tests.report.canned import AWKWARD, DISK, awkward, control, loaded, search, timings

TIMING_COLUMNS = (
    "target filesystem strategy format size_bytes ranks round stall_s ack_s durable_s restore_s"
)
OUTCOME_COLUMNS = (
    "id target filesystem strategy format size_bytes fault engine "
    "acked_step loaded_step verdict detail"
)


def rows(table):
    return list(csv.DictReader(io.StringIO(as_csv(table), newline="")))


def test_the_promised_columns_come_first_even_with_no_rows(tmp_path):
    results = loaded(tmp_path, [])
    assert as_csv(timings_table(results)).startswith(TIMING_COLUMNS.replace(" ", ","))
    assert as_csv(outcomes_table(results)).startswith(OUTCOME_COLUMNS.replace(" ", ","))


def test_values_come_through_exactly(tmp_path):
    records = [
        *timings("x", 0.1234567890123, restore_s=None),
        *control("x"),
        *search("x", "kill", ["lost"]),
    ]
    results = loaded(tmp_path, [DISK, *records])
    first = rows(timings_table(results))[0]
    assert [first[name] for name in ("size_bytes", "stall_s", "restore_s")] == [
        "2147483648",
        "0.1234567890123",
        "",
    ]
    states = [
        (row["fault"], row["acked_step"], row["verdict"]) for row in rows(outcomes_table(results))
    ]
    assert states == [("none", "", "intact"), ("kill", "0", "lost")]


@pytest.mark.parametrize("detail", ["=1+1", "+1", "-1", "@SUM(A1)", "\t=1", " =1", "\r=1"])
def test_no_cell_is_a_formula(tmp_path, detail):
    results = loaded(tmp_path, [DISK, *control("x", detail=detail)])
    assert rows(outcomes_table(results))[0]["detail"] == f"'{detail}"


def test_a_targets_name_is_not_a_formula(tmp_path):
    assert rows(timings_table(loaded(tmp_path, awkward())))[0]["target"] == f"'{AWKWARD}"
