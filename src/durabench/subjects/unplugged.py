"""A strategy that saves until the power really goes, as the subject of the plug engine."""

import itertools
import os
import shutil
from contextlib import suppress
from pathlib import Path

from durabench.banks.bank import Bank
from durabench.records.errors import UntestableError
from durabench.records.sizes import format_size
from durabench.records.verdicts import Verdict
from durabench.storage.facts import free_bytes
from durabench.subjects.judgement import Judgement
from durabench.subjects.strategy import StrategySubject, save_step
from durabench.system.linux.cache import disk_usage_bytes, flush_tree
from durabench.system.processes.children import Channel, forked
from durabench.system.scratch.folders import scratch_folder

#: The log's last lines may have died on their way, so the disk can be this many steps ahead of it.
_UNLOGGED_STEPS = 1000
#: A step is made, saved and perhaps flushed between two signs of life.
_TIME_LIMITS_PER_STEP = 3


class Unplugged(StrategySubject):
    """A strategy whose files are evidence, so that judging them must leave them as they are."""

    #: Whether ``write_until_cut`` has had any step acknowledged.
    acknowledged = False

    def write_until_cut(self, directory: Path, output: int, steps: int | None) -> bool:
        """Save until ``steps`` are done, and return true, or until nobody reads ``output``.

        A save that fails raises ``ChildError``.
        """
        listening, original = True, directory.stat()

        def say(line: bytes) -> None:
            nonlocal listening
            # After an unmount, a save can make the same path anew on the filesystem underneath.
            if not os.path.samestat(directory.stat(), original):
                raise FileNotFoundError("its folder has been moved or unmounted")
            try:
                os.write(output, line)
            except OSError:
                listening = False

        def body(channel: Channel) -> None:
            bank, saver = Bank(self.bank), self._build(0, directory)
            save_step(saver, bank, 0)
            # As in every trial, the harness makes step 0 durable, whatever the strategy does.
            flush_tree(directory)
            say(b"ack 0\n")
            for step in itertools.islice(itertools.count(1), steps):
                channel.send(None)
                if not listening:
                    break
                save_step(saver, bank, step, say)
            channel.send(listening)

        with forked(body) as child:
            while (finished := child.receive(_TIME_LIMITS_PER_STEP * self.timeout_s)) is None:
                self.acknowledged = True
        return bool(finished)

    def judge(self, directory: Path, output: bytes) -> Judgement:
        progress = self.progress(output)
        steps = range(progress.begun_step + _UNLOGGED_STEPS + 1)
        judgement = self._restart(directory, progress.acked_step, steps, then_save=False)
        if judgement.verdict is not Verdict.INTACT:
            return judgement
        # The next save goes to a copy, so that a second check agrees with the first.
        with scratch_folder(directory.parent) as scratch:
            return self._restart(self._copy(directory, scratch), progress.acked_step, steps)

    def _copy(self, directory: Path, scratch: Path) -> Path:
        needed_bytes = disk_usage_bytes(directory) + 2 * self.size_bytes
        if needed_bytes > free_bytes(scratch):
            raise UntestableError(
                "The checkpoint loads, but there is no room to try the next save on a copy.",
                f"Free {format_size(needed_bytes)} there, and check again.",
            )
        # A leftover that cannot be read is left out. If the loader needs it, the verdict will say so.
        with suppress(shutil.Error):
            shutil.copytree(directory, scratch / directory.name, symlinks=True)
        return scratch / directory.name
