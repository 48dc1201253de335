from durabench.records.schema import Outcome, Trial
from durabench.report.analysis.failures import failures
from durabench.report.sections.timelines import timeline
from tests.report.canned import DISK, cell, events, loaded, search


def drawn(folder, records):
    (failed,) = loaded(folder, [DISK, *records]).safety.cells
    return timeline(failures(failed)[0])


def test_the_window_runs_from_the_first_loss_to_the_last(tmp_path):
    entries = drawn(
        tmp_path, search("x", "power-cut", ["intact", "lost", "lost", "intact"])
    ).around_fault
    assert [(entry.text, entry.tone) for entry in entries] == [
        ("begin saving step 1", "safe"),
        ("open model.pt", "unsafe"),
        ("write model.pt", "unsafe"),
        ("close model.pt", "safe"),
        ("step 1 acknowledged", ""),
    ]


def test_a_save_of_thousands_of_files_is_folded_around_the_fault(tmp_path):
    script = events("; ".join(["begin 1", *(f"write f{n}" for n in range(3000)), "ack 1"]))
    fields = cell("x") | {"fault": "kill", "engine": "live"}
    trial = Trial(**fields, id="t", states_tried=1, states_total=1, events=script)
    line = drawn(tmp_path, [Outcome(**fields, verdict="lost", trial="t", position=1502), trial])
    assert len(line.around_fault) <= 24
    assert len(line.strip) <= 100
    assert [entry.text for entry in line.around_fault if entry.has_failure] == ["write f1500"]
