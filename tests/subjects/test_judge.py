"""The judge weighs what the subject makes of the files with what the engine saw of the run."""

import pytest

from durabench.records.verdicts import Reason, Verdict
from durabench.subjects.judge import CrashState, Judge
from tests.engines.block.subjects import Replacing

INTACT, ROLLED_BACK = Verdict.INTACT, Verdict.ROLLED_BACK


@pytest.fixture
def judge(tmp_path):
    subject = Replacing("", 16, steps=1)
    subject.prepare(tmp_path)
    return Judge(subject)


@pytest.mark.parametrize(
    ("reason", "if_whole", "if_stale"),
    [
        (None, (INTACT, None), (ROLLED_BACK, None)),
        (Reason.HID_ERROR, (INTACT, None), (ROLLED_BACK, Reason.HID_ERROR)),
        (
            Reason.WRITER_FAILED,
            (Verdict.STUCK, Reason.WRITER_FAILED),
            (ROLLED_BACK, Reason.WRITER_FAILED),
        ),
        (Reason.FAULT_MISSED, (Verdict.UNTESTED, Reason.FAULT_MISSED), (ROLLED_BACK, None)),
    ],
)
def test_no_fact_about_the_run_hides_a_loss(judge, tmp_path, reason, if_whole, if_stale):
    for output, expected in ((b"ack 0\n", if_whole), (b"ack 1\n", if_stale)):
        judgement = judge.verdict_on(CrashState(tmp_path, output, reason=reason))
        assert (judgement.verdict, judgement.reason) == expected


def test_a_state_with_no_files_never_passes(judge):
    assert judge.verdict_on(CrashState(None, reason=Reason.UNMOUNTABLE)).verdict is Verdict.LOST
    refused = CrashState(None, reason=Reason.CALL_REFUSED)
    assert judge.verdict_on(refused).verdict is Verdict.UNSUPPORTED


def test_a_verdict_is_reused_only_for_the_same_files_under_the_same_promise(judge, tmp_path):
    states = [(b"a", b"ack 0\n"), (b"a", b"ack 1\n"), (b"b", b"ack 0\n"), (None, b"ack 0\n")]
    judge.verdict_on(CrashState(tmp_path, b"ack 0\n", digest=b"a"))
    judge.verdict_on(CrashState(tmp_path, b"ack 0\n"))
    (tmp_path / "model").unlink()
    found = [judge.verdict_on(CrashState(tmp_path, out, digest=d)).verdict for d, out in states]
    assert found == [INTACT, Verdict.LOST, Verdict.LOST, Verdict.LOST]
