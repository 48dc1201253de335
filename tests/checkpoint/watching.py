"""Runs a function in a child, and sees or fails each of its calls on a directory."""

import os

import pytest

from durabench.records.errors import UntestableError
from durabench.system.syscalls.interceptor import intercepted


def watched(directory, function, answer=lambda number, call: 0):
    """The calls, and the text that ``function`` returned.

    ``answer`` gives an errno, 0 to let the call run, or ``"kill"``.
    """

    def run(directory, output):
        os.write(output, str(function()).encode())

    calls = []
    try:
        with intercepted(run, directory, 60) as gate:
            for call in gate.calls():
                verdict = answer(len(calls), call)
                calls.append(call)
                gate.kill() if verdict == "kill" else gate.fail(call, verdict)
            assert gate.failure is None
            return calls, gate.output.decode()
    except UntestableError as error:
        pytest.skip(str(error))
