"""A job that resumes from several checkpoints, as the subject of errors in its ``load``.

An error that passes says nothing about a checkpoint. So a loader must raise, or try again and return
the newest step. If it starts afresh or from an older step, the job throws away work that is still there.

The job prints what each load gave as a line of JSON, or ``failed 0`` if the load raised. After an
error it loads once more with the same instance.
"""

import json
import os
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path

from durabench.banks.fingerprint import Loaded
from durabench.records.verdicts import Reason, Verdict
from durabench.strategies.contract import Strategy
from durabench.subjects.judgement import Judgement, without_path
from durabench.subjects.resume import judge_loaded
from durabench.subjects.strategy import StrategySubject
from durabench.subjects.subject import Progress
from durabench.system.processes.children import ChildError, call_forked
from durabench.system.processes.groups import call_group

_RAISED = b"failed 0\n"


class FailedLoad(StrategySubject):
    """A strategy whose saves are all made beforehand, so that a fault can strike only its load."""

    def prepare(self, directory: Path) -> None:
        super().prepare(directory)
        save_all = super().run
        limit_s = self.timeout_s * (self.steps + 2)
        call_forked(lambda: save_all(directory, os.open(os.devnull, os.O_WRONLY)), limit_s)

    def run(self, directory: Path, output: int) -> None:
        def report(shards: list[Loaded | None]) -> None:
            judgement = judge_loaded(self.steps, shards)
            os.write(output, json.dumps(asdict(judgement)).encode() + b"\n")

        if len(self._banks) > 1:
            # One rank's error ends the whole job, since the others may be waiting for that rank.
            with suppress(ChildError):
                ranks = len(self._banks)
                report(call_group(ranks, lambda rank: self._load(rank, directory), self.timeout_s))
                return
            os.write(output, _RAISED)
            return
        strategy = None
        for _ in range(2):
            try:
                strategy = strategy or self._build(0, directory)
                loaded = self._load(0, directory, strategy)
            except Exception:
                os.write(output, _RAISED)
            else:
                report([loaded])
                return

    def progress(self, output: bytes) -> Progress:
        """The load takes the place of a save, which ends when it has raised."""
        return Progress(self.steps, self.steps, saves_failed=int(_RAISED in output))

    def promised(self, output: bytes) -> object:
        return _failure_in(output)

    def judge(self, directory: Path, output: bytes) -> Judgement:
        if failure := _failure_in(output):
            detail = f"load hid the error instead of raising it: {failure.detail}"
            return replace(failure, detail=without_path(detail, directory))
        judgement = self._restart(directory, self.steps, range(self.steps + 1))
        if not judgement.verdict.unsafe:
            return judgement
        return replace(judgement, detail=f"in the next start after the error: {judgement.detail}")

    def _load(self, rank: int, directory: Path, strategy: Strategy | None = None) -> Loaded | None:
        state = (strategy or self._build(rank, directory)).load()
        if state is None:
            return None
        return self._fingerprints[rank].identify(state, range(self.steps + 1))


def _failure_in(output: bytes) -> Judgement | None:
    """Return the verdict on what the job's own load returned, unless that was right."""
    lines = [line for line in output.split(b"\n")[:-1] if line.startswith(b"{")]
    if not lines:
        return None
    fields = json.loads(lines[-1])
    verdict, reason = Verdict(fields["verdict"]), fields["reason"] and Reason(fields["reason"])
    judgement = replace(Judgement(**fields), verdict=verdict, reason=reason)
    return judgement if verdict.unsafe else None
