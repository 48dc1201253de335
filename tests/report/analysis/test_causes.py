import pytest

from durabench.records.schema import Outcome
from durabench.report.analysis.causes import likely_cause
from tests.report.canned import DISK, OVERWRITING, cell, events, saves

WRITE = ("open tmp", "write tmp")
DURABLE = saves(*WRITE, "flush tmp", "close tmp", "rename tmp model", "flush .")
NUMBERED = ("open s{n}", "write s{n}", "flush s{n}", "close s{n}")


def explanation(trial, after, fault, verdict, target=None, **fields):
    """The cause of a fault just after the last event with this label."""
    position = max((event.position for event in trial if event.label == after), default=None)
    fields = cell("x") | {"engine": "block", "position": position} | fields
    cause = likely_cause(Outcome(**fields, fault=fault, verdict=verdict), trial, target)
    return cause and cause.explanation


@pytest.mark.parametrize(
    ("trial", "after", "fault", "verdict", "expected"),
    [
        (OVERWRITING, "write model.pt", "kill", "lost", "model.pt is overwritten in place"),
        (OVERWRITING, "step 2", "power-cut", "corrupt", "model.pt is overwritten in place"),
        (OVERWRITING, "step 2", "power-cut", "rolled-back", "no flush of model.pt."),
        (
            saves(*WRITE, "flush tmp", "close tmp", "rename tmp model"),
            *("step 2", "power-cut", "rolled-back", "no directory flush after the rename of model"),
        ),
        (
            saves(*WRITE, "flush tmp", "flush .", "rename tmp model"),
            *("step 2", "power-cut", "rolled-back", "no directory flush after the rename"),
        ),
        (
            saves("mkdir d{n}", "write d{n}/w", "flush d{n}/w", "flush d{n}"),
            *("step 2", "power-cut", "rolled-back", "no directory flush after the creation of d2"),
        ),
        (
            saves(*WRITE, "close tmp", "rename tmp model", "flush ."),
            *("flush .", "power-cut", "lost", "model is renamed into place before its data"),
        ),
        (
            saves("mkdir tmp", "write tmp/w", "rename tmp d{n}", "flush ."),
            *("flush .", "power-cut", "lost", "d2/w and d1/w are renamed into place before"),
        ),
        (saves("delete s{old}", *NUMBERED), "write s2", "kill", "lost", "old s1 is deleted"),
        (
            saves(*NUMBERED, "delete s{old}"),
            "delete s0",
            "power-cut",
            "lost",
            "before the new checkpoint is durable",
        ),
        (
            saves(*WRITE, "rename model old", "rename tmp model"),
            *("rename model -> old", "kill", "lost", "old model is deleted or moved away"),
        ),
        (saves(*NUMBERED), "write s2", "kill", "lost", "resumes from the newest checkpoint, s2"),
        (DURABLE, "write tmp", "kill", "stuck", "leftovers of the unfinished one, such as tmp"),
        (
            events("open tmp; write tmp; flush tmp; close tmp; rename tmp out"),
            *("rename tmp -> out", "power-cut", "failed", "no directory flush after the rename"),
        ),
        (
            saves(*WRITE, "flush tmp", "write tmp", "close tmp", "rename tmp model", "flush ."),
            *("flush .", "power-cut", "lost", "tmp is fsynced before all its data is written"),
        ),
        (
            saves(*WRITE, "rename tmp model", "flush model"),
            *("flush model", "io-error", "lost", "model is renamed into place before its data"),
        ),
        (
            events("write tmp; flush tmp; rename tmp out; flush ."),
            *("rename tmp -> out", "power-cut", "failed", "rename of out is counted on before"),
        ),
        (
            events("write log; flush log; write db; flush db; delete log; write log; write db"),
            *("delete log", "power-cut", "failed", "deletion of log is counted on before"),
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_the_cause_that_the_calls_show(trial, after, fault, verdict, expected):
    assert expected in explanation(trial, after, fault, verdict)


@pytest.mark.parametrize("fault", ["kill", "io-error", "power-cut"])
@pytest.mark.parametrize("verdict", ["lost", "corrupt", "rolled-back", "intact", "untested"])
def test_a_right_order_of_calls_is_never_blamed_before_its_rename(fault, verdict):
    for position in range(len(DURABLE) + 1):
        assert explanation(DURABLE, "", fault, verdict, position=position) is None


def test_a_kill_is_never_blamed_on_a_missing_flush():
    trial = saves(*WRITE, "close tmp", "rename tmp model")
    assert explanation(trial, "step 2", "kill", "rolled-back") is None
    assert "no flush" in explanation(trial, "step 2", "power-cut", "rolled-back")


def test_deleting_an_older_checkpoint_is_not_the_cause():
    trial = events(
        "begin 1; write s1; close s1; ack 1; begin 2; delete s0; write s2; close s2; ack 2"
    )
    assert "newest checkpoint" in explanation(trial, "write s2", "kill", "lost")


def test_a_mount_without_barriers():
    cause = explanation(DURABLE, "step 2", "power-cut", "lost", filesystem="ext4:barrier=0")
    assert "mounted with barrier=0" in cause


def test_causes_that_need_no_calls():
    assert "hid the error" in explanation([], "", "io-error", "lost", reason="hid-error")
    assert "no snapshot" in explanation([], "", "none", "corrupt", reason="wrong-values")
    assert explanation([], "", "none", "corrupt", detail="wrong dtype: a") is None
    assert explanation([], "", "kill", "lost") is None


def test_a_rollback_is_blamed_on_sorting_only_if_the_names_sort_that_way():
    def cause(trial, loaded_step):
        return explanation(trial, "", "none", "rolled-back", acked_step=12, loaded_step=loaded_step)

    assert "s9 was taken for newer than s12" in cause(saves(*NUMBERED, steps=12), 9)
    assert cause(saves(*NUMBERED, steps=12), 11) is None
    assert cause(saves("write s{n:03}", steps=12), 9) is None
    assert cause([], 9) is None


@pytest.mark.parametrize(
    ("call", "expected"),
    [
        ("fsync", "no directory flush after the creation of s2"),
        ("sync_file_range", "no flush of s2"),
        ("syncfs", None),
    ],
)
def test_each_kind_of_flush_counts_for_what_it_keeps(call, expected):
    trial = [
        event.model_copy(update={"call": call}) if event.action == "flush" else event
        for event in saves(*NUMBERED)
    ]
    found = explanation(trial, "step 2", "power-cut", "rolled-back", loaded_step=1)
    assert expected in found if expected else found is None


def test_a_rollback_is_blamed_on_a_deletion_only_if_it_took_a_newer_step():
    trial = saves("delete s{old}", *NUMBERED, steps=3)
    crash = (trial, "write s3", "kill", "rolled-back")
    assert "old s2 is deleted" in explanation(*crash, acked_step=2, loaded_step=0)
    keeping = events("begin 1; write s1; ack 1; begin 2; write s2; ack 2; begin 3; delete s1")
    assert explanation(keeping, "delete s1", "kill", "rolled-back", loaded_step=0) is None


def test_a_renamed_file_is_not_blamed_alone_when_others_are_unflushed_too():
    def cause(*more):
        trial = saves(*WRITE, "rename tmp a{n}", "open b{n}", "write b{n}", *more, steps=1)
        return explanation(trial, "step 1", "power-cut", "lost")

    assert "no flush of b1 and a1" in cause()
    assert "a1 is renamed into place" in cause("flush b{n}")


def failures_after(trial, *labels):
    """The failed states of an audit, each just after the first event with one of the labels."""
    positions = [next(e.position for e in trial if e.label == label) for label in labels]
    fields = cell("program") | {"engine": "block", "fault": "power-cut", "verdict": "failed"}
    return [Outcome(**fields, position=position) for position in positions]


def test_an_audit_blames_a_deletion_only_if_the_check_failed_from_then_on():
    trial = events("delete old; open last; write last; close last")
    (alone,) = failures_after(trial, "open last")
    assert likely_cause(alone, trial, others=[alone]).paths == ("last",)
    both = failures_after(trial, "delete old", "open last")
    assert likely_cause(both[1], trial, others=both).paths == ("old",)


def test_an_audit_does_not_blame_a_log_for_an_unflushed_checkpoint():
    log = "open log; write log; close log"
    trial = events(f"{log}; open t; write t; close t; rename t model; mkdir d; {log}")
    (after_the_rename,) = failures_after(trial, "rename t -> model")
    at_the_log = after_the_rename.model_copy(update={"position": len(trial) - 2})
    for others in ([after_the_rename], [at_the_log]):
        assert likely_cause(at_the_log, trial, others=others).paths == ("model",)
    only_the_log = events(f"{log}; {log}")
    reopened = after_the_rename.model_copy(update={"position": 4})
    assert "log is overwritten" in likely_cause(reopened, only_the_log).explanation


def test_an_audit_takes_no_opened_file_for_a_new_one():
    opened = events("open db; write db; flush db; close db")
    assert explanation(opened, "close db", "power-cut", "failed") is None
    made = events("mkdir d; open d/db; write d/db; flush d/db; close d/db; flush d")
    assert "creation of d." in explanation(made, "close d/db", "power-cut", "failed")


def test_neither_a_flushed_file_nor_one_of_the_step_that_loaded_is_named():
    trial = saves("write a{n}", "flush a{n}", "write b{n}", "flush .")
    found = explanation(trial, "step 2", "power-cut", "rolled-back", loaded_step=1)
    assert "b2" in found
    assert "a2" not in found
    assert "b1" not in found


def test_a_flushed_rename_is_blamed_only_on_a_filesystem_without_a_journal():
    crash = (DURABLE, "rename tmp -> model", "power-cut", "lost")
    assert "no journal" in explanation(*crash, DISK.model_copy(update={"journal": False}))
    assert explanation(*crash, DISK) is None


def kills_after_each_event(trial, failing):
    """A kill after each event, which loses the checkpoint if the event's label is in ``failing``."""
    fields = cell("x") | {"engine": "live", "fault": "kill"}
    return [
        Outcome(**fields, position=e.position, verdict="lost" if e.label in failing else "intact")
        for e in trial
    ]


def test_two_mistakes_that_fit_are_both_named_until_an_intact_state_rules_one_out():
    trial = saves("open log", "delete s{old}", "write log", *NUMBERED[:3], "flush .")
    states = kills_after_each_event(trial, {"delete s1"})
    (failed,) = (state for state in states if state.verdict.unsafe)
    both = likely_cause(failed, trial)
    assert both.paths == ("log", "s1")
    assert "log is overwritten" in both.explanation
    assert "old s1 is deleted" in both.explanation
    assert likely_cause(failed, trial, others=states).paths == ("s1",)


def test_a_file_that_is_rewritten_without_being_emptied_is_not_taken_for_a_side_file():
    states = kills_after_each_event(OVERWRITING, {"write model.pt"})
    failed = [state for state in states if state.verdict.unsafe][-1]
    assert likely_cause(failed, OVERWRITING, others=states).paths == ("model.pt",)


def test_a_rename_that_mv_tries_twice_counts_once():
    trial = events("open t; write t; flush t; rename t f; rename t f")
    found = explanation(trial, "rename t -> f", "power-cut", "failed")
    assert found == "There is no directory flush after the rename of f."
