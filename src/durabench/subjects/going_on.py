"""What a job does when a save raises: it logs the error, and saves again with the same instance.

Some jobs try the same step again, and others train on to the next. Each way shows bugs that the other
hides, so the saves of a script take turns, and its last one trains on.
"""

from collections import deque
from collections.abc import Callable, Iterable

from durabench.subjects.script import Save

#: A saver may report one failure a second time, at the next save. A third error ends the job.
_MOST_FAILURES = 2


def save_despite_errors(
    saves: Iterable[Save],
    make: Callable[[Save], None],
    say: Callable[[bytes], object],
    further: int,
) -> None:
    """Make the saves. If one raises, print ``failed N``, and make ``further`` saves in place of the rest."""
    pending, failures = deque(saves), 0
    while pending:
        save = pending.popleft()
        try:
            make(save)
        except Exception:
            failures += 1
            if failures > _MOST_FAILURES:
                raise
            say(b"failed %d\n" % save.step)
            retries = failures == 1 and len(pending) % 2 == 1
            # The failed save may have left its step behind, which a saver may refuse to replace.
            pending = deque([Save(save.step, refusable=True)] if retries else [])
            pending += (Save(save.step + later) for later in range(1, further + 1))
