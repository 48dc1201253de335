"""One crash state is blamed on the saver, the mount or the server, as the mount's facts decide."""

import pytest

from durabench.records.schema import Outcome
from durabench.report.analysis.cause_kinds import CauseKind
from durabench.report.analysis.causes import likely_cause
from tests.report.canned import OVERWRITING, cell, mount, saves

WRITE = ("open tmp", "write tmp")
CAREFUL = saves(*WRITE, "flush tmp", "close tmp", "rename tmp model", "flush .")
NO_DIRECTORY_FLUSH = saves(*WRITE, "flush tmp", "close tmp", "rename tmp model")
NO_FLUSH = saves(*WRITE, "close tmp", "rename tmp model")
FLUSHES_AGAIN = saves(*WRITE, "flush tmp", "close tmp", "rename tmp model", "flush model")
NUMBERED = saves("open s{n}", "write s{n}", "flush s{n}", "close s{n}", "delete s{old}")
DELETES_FIRST = saves("delete model", *WRITE, "flush tmp", "close tmp", "rename tmp model")

SOUND, CACHING = mount(), mount(survives_client_loss=False, survives_power_cut=None)
DROPPING = mount(survives_power_cut=False, survives_with_second_flush=True)
FORGETFUL = mount(survives_power_cut=False, survives_with_second_flush=False)


def cause_of(trial, after, fault, verdict, target, survived_kills=False, **fields):
    """The cause of a fault just after the last event with this label."""
    position = max(event.position for event in trial if event.label == after)
    fields = cell("x", target) | {"engine": "mount", "position": position} | fields
    outcome = Outcome(**fields, fault=fault, verdict=verdict)
    return likely_cause(outcome, trial, target, survived_kills=survived_kills)


@pytest.mark.parametrize(
    ("trial", "fault", "target", "at_fault", "fix"),
    [
        (CAREFUL, "client-loss", CACHING, ["mount"], "Mend the client."),
        (NO_FLUSH, "client-loss", CACHING, ["mount"], "Mend the client."),
        (NO_FLUSH, "power-cut", CACHING, ["mount"], "Mend the client."),
        (NO_FLUSH, "client-loss", SOUND, ["saver"], "Fsync each file before you report success."),
        (NO_FLUSH, "power-cut", FORGETFUL, ["server"], "Mend the server."),
        (CAREFUL, "power-cut", DROPPING, ["mount"], "once more after the rename"),
        (NO_DIRECTORY_FLUSH, "power-cut", DROPPING, ["mount"], "once more after the rename"),
        (NO_FLUSH, "power-cut", DROPPING, ["mount", "saver"], "before the rename, too"),
        (OVERWRITING, "power-cut", DROPPING, ["saver"], "Fsync each file"),
    ],
)
def test_a_rollback_never_asks_for_a_flush_that_would_not_help(trial, fault, target, at_fault, fix):
    cause = cause_of(trial, "step 2", fault, "rolled-back", target)
    assert list(cause.at_fault) == at_fault
    assert fix in cause.fix
    assert "directory" not in cause.fix
    assert ("fsync" in cause.fix.lower()) == (target in (SOUND, DROPPING))


def test_a_mount_that_keeps_a_careful_save_leaves_the_saver_to_blame():
    cause = cause_of(NO_DIRECTORY_FLUSH, "step 2", "power-cut", "rolled-back", SOUND)
    assert (cause.kind, cause.at_fault) == (CauseKind.NEVER_FLUSHES_DIRECTORY, ("saver",))


def test_the_model_advises_no_flush_on_a_mount_that_is_known_to_ignore_it():
    def fix(target):
        return cause_of(NO_FLUSH, "step 2", "power-cut", "rolled-back", target, engine="model").fix

    assert fix(CACHING) == "Mend the client."
    assert fix(mount(access="commands")).startswith("Fsync each file")


def test_no_cause_is_guessed_for_a_saver_that_already_does_what_the_fix_says():
    assert cause_of(FLUSHES_AGAIN, "step 2", "power-cut", "rolled-back", DROPPING) is None
    assert cause_of(CAREFUL, "step 2", "client-loss", "rolled-back", SOUND) is None


@pytest.mark.parametrize("target", [SOUND, CACHING, DROPPING, FORGETFUL])
@pytest.mark.parametrize("fault", ["client-loss", "power-cut", "link-loss"])
def test_what_any_kill_would_show_is_the_savers_on_every_mount(fault, target):
    cause = cause_of(OVERWRITING, "open model.pt", fault, "lost", target)
    assert (cause.kind, cause.at_fault) == (CauseKind.OVERWRITES_IN_PLACE, ("saver",))
    assert ("directory" in cause.fix) == (target is SOUND)


def test_a_saver_that_survived_every_kill_is_not_blamed_for_what_a_kill_would_show():
    state = (OVERWRITING, "open model.pt", "client-loss", "lost", CACHING)
    assert cause_of(*state, survived_kills=True).at_fault == ("mount",)


def test_a_half_written_file_is_not_blamed_if_the_mount_may_have_lost_the_step_before():
    assert cause_of(NUMBERED, "open s2", "client-loss", "lost", CACHING).at_fault == ("mount",)
    assert cause_of(NUMBERED, "open s2", "client-loss", "lost", SOUND).at_fault == ("saver",)


def test_a_loss_inside_a_rename_is_the_mounts_unless_the_saver_had_already_caused_it():
    def inside(trial, **fields):
        return cause_of(trial, "rename tmp -> model", "client-loss", "lost", SOUND, **fields)

    cause = inside(CAREFUL, reason="inside-call")
    assert (cause.kind, cause.at_fault) == (CauseKind.MOUNT_RENAMES_IN_STEPS, ("mount",))
    assert inside(CAREFUL) is None
    assert inside(DELETES_FIRST, reason="inside-call").kind is CauseKind.REPLACES_IN_TWO_STEPS


@pytest.mark.parametrize(
    ("on_link_loss", "verdict", "reason", "kind", "at_fault"),
    [
        ("vanishes", "rolled-back", "hid-error", CauseKind.MOUNT_HIDES_ERROR, "mount"),
        ("raises", "rolled-back", "hid-error", CauseKind.HIDES_ERROR, "saver"),
        ("hangs", "stuck", "writer-failed", CauseKind.MOUNT_HANGS, "mount"),
        ("arrives", "stuck", "writer-failed", CauseKind.HANGS_AFTER_ERROR, "saver"),
    ],
)
def test_a_dropped_link_blames_a_mount_that_fails_a_plain_save_too(
    on_link_loss, verdict, reason, kind, at_fault
):
    target = mount(on_link_loss=on_link_loss)
    cause = cause_of(CAREFUL, "write tmp", "link-loss", verdict, target, reason=reason)
    assert (cause.kind, cause.at_fault) == (kind, (at_fault,))
