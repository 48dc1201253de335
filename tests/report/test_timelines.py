from durabench.records.schema import Outcome, Trial
from durabench.report.analysis.failures import failures
from durabench.report.sections.timelines import timeline
from tests.report.canned import DISK, cell, events, loaded, search


def drawn(folder, records):
    (finding,) = loaded(folder, [DISK, *records]).safety.cells
    return timeline(failures(finding)[0])


def test_the_window_runs_from_the_first_loss_to_the_last(tmp_path):
    steps = drawn(tmp_path, search("x", "power-cut", ["intact", "lost", "lost", "intact"])).steps
    assert [(step.text, step.tone) for step in steps] == [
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
    assert len(line.steps) <= 24
    assert len(line.overview) <= 100
    assert [step.text for step in line.steps if step.shown] == ["write f1500"]
