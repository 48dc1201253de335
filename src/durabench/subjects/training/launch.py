"""Runs a training script once, as ``python SCRIPT ARGS`` would, with the probe inside.

A *warm* run takes over a process that was forked with the frameworks already imported. A *cold* run
starts a new Python, which runs this module. Either way the script works in its scratch folder, can
write almost nowhere else, and prints to a log.
"""

import atexit
import gc
import os
import pickle
import random
import signal
import subprocess
import sys
import tempfile
import threading
import traceback
import types
import weakref
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import torch

from durabench.subjects.training.frameworks import imported_frameworks
from durabench.subjects.training.probe import Findings, Probe, StepCounter
from durabench.system.linux.landlock import confine_writes
from durabench.system.processes import line_notes

#: The files of a launch, in its own folder.
LOG, _REQUEST, _ENDING, _TEMPORARY = "log", "request", "ending", "tmp"


@dataclass(frozen=True)
class Ending:
    """How a run of the script ended."""

    status: int
    findings: Findings = field(default_factory=Findings)
    #: The modules of known frameworks that it had imported.
    modules: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Launch:
    """One run of a script. Its methods never give the process back as it was, so call them in a child."""

    script: Path
    arguments: tuple[str, ...]
    directory: Path
    #: An empty folder for the log, the ending and the script's temporary files.
    own_folder: Path
    #: A folder that lasts from run to run, for the kernels that ``torch.compile`` makes.
    kernels: Path
    #: Where else the script may write. ``None`` sets no limit.
    writable: tuple[Path, ...] | None
    #: The descriptor for acknowledgements. With none, steps are only counted.
    output: int | None = None
    checkpoints: str = ""
    stops_after_a_save: bool = False

    def ending(self) -> Ending | None:
        """Return what the run left for its parent. A script that died has left nothing."""
        path = self.own_folder / _ENDING
        return pickle.loads(path.read_bytes()) if path.exists() else None

    def run_warm(self, follows_lines: bool = False) -> int:
        """Run the script in this process, and return its exit status."""
        _forget_the_parent()
        if follows_lines:
            line_notes.follow("")
        return self._run()

    def run_cold(self) -> int:
        request = self.own_folder / _REQUEST
        request.write_bytes(pickle.dumps(self))
        return subprocess.call(
            [sys.executable, "-m", __name__, str(request)],
            pass_fds=[] if self.output is None else [self.output],
            cwd=self.own_folder,
            env=os.environ | _absolute_python_path(),
        )

    def _run(self) -> int:
        self._move_in()
        probe = StepCounter()
        if self.output is not None:
            probe = Probe(self.directory, self.checkpoints, self.output, self.stops_after_a_save)
        pid, status = os.getpid(), _run_as_main(self.script)
        if os.getpid() != pid:
            os._exit(status)  # The script forked, and this is its child.
        if not status:
            probe.finish()
        ending = Ending(status, probe.findings, imported_frameworks())
        (self.own_folder / _ENDING).write_bytes(pickle.dumps(ending))
        return status

    def _move_in(self) -> None:
        log = os.open(self.own_folder / LOG, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
        os.dup2(log, 1)
        os.dup2(log, 2)
        os.close(log)
        (self.own_folder / _TEMPORARY).mkdir()
        os.environ.update(TMPDIR=str(self.own_folder / _TEMPORARY), PWD=str(self.directory))
        os.environ.update(_absolute_python_path())
        self.kernels.mkdir(exist_ok=True)
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(self.kernels)
        tempfile.tempdir = None
        sys.path[:] = [str(self.script.parent), *map(os.path.abspath, sys.path[1:])]
        sys.argv = [str(self.script), *(self._filled_in(word) for word in self.arguments)]
        sys.dont_write_bytecode = True
        os.chdir(self.directory)
        if self.writable is not None:
            confine_writes([self.directory, self.own_folder, self.kernels, *self.writable])

    def _filled_in(self, word: str) -> str:
        return word.replace("{dir}", str(self.directory))


def _absolute_python_path() -> dict[str, str]:
    """Return ``PYTHONPATH`` in a form that means the same in another working directory."""
    if not (folders := os.environ.get("PYTHONPATH")):
        return {}
    return {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, folders.split(os.pathsep)))}


def _forget_the_parent() -> None:
    """Make a fork like a new process. Shared seeds would make an unseeded script look deterministic."""
    random.seed()
    np.random.seed()
    torch.default_generator.seed()
    signal.signal(signal.SIGINT, signal.default_int_handler)
    # At the script's exit, these would delete what the parent still uses.
    for finalizer in list(weakref.finalize._registry):  # type: ignore[attr-defined]
        finalizer.atexit = False
    gc.freeze()


def _run_as_main(script: Path) -> int:
    """Run the script and then do what Python does at its exit, which may finish a save."""
    main = sys.modules["__main__"] = types.ModuleType("__main__")
    main.__file__ = str(script)
    status = 0
    try:
        exec(compile(script.read_bytes(), script, "exec", dont_inherit=True), vars(main))
    except SystemExit as ended:
        if not isinstance(ended.code, int | None):
            print(ended.code, file=sys.stderr)
        status = ended.code if isinstance(ended.code, int) else int(ended.code is not None)
    except BaseException:
        traceback.print_exc()
        status = 1
    threading._shutdown()  # type: ignore[attr-defined]
    atexit._run_exitfuncs()
    # This closes the files that the script has left open, and so writes out their buffers.
    for name in reversed(list(vars(main))):
        vars(main)[name] = None
    sys.stdout.flush()
    sys.stderr.flush()
    return status


if __name__ == "__main__":
    os._exit(pickle.loads(Path(sys.argv[1]).read_bytes())._run())
