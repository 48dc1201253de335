"""A child is killed with all that it started, and one that is set up for a short life still works."""

import gc
import os
import signal

import psutil

from durabench.records.sizes import MIB
from durabench.system.processes.children import call_forked, forked
from durabench.system.processes.descendants import descendants
from durabench.system.processes.short_lives import short_lived_children


def test_descendants_are_found_in_any_session_and_no_other_process_is():
    def start(channel, leaves_session, orphaned):
        if leader := os.fork():
            if orphaned:
                os.waitpid(leader, 0)
            return
        if leaves_session:
            os.setsid()
        if os.fork() and orphaned:
            os._exit(0)
        channel.send(os.getpid())
        signal.pause()

    def family(channel):
        for leaves_session in (False, True):
            for orphaned in (False, True):
                start(channel, leaves_session, orphaned)
        channel.send(os.getpid())
        signal.pause()

    with forked(family) as child, forked(lambda channel: signal.pause()) as stranger:
        started = {child.receive(30) for _ in range(7)} - {child.pid}
        assert set(descendants(child.pid)) == started
        child.kill()
        assert not stranger.exited()
    left = (process for process in psutil.process_iter(["status"]) if process.pid in started)
    assert all(process.info["status"] == psutil.STATUS_ZOMBIE for process in left)


def test_only_the_children_of_a_search_are_set_up_for_a_short_life():
    def frozen_objects():
        buffers = [bytes([n]) * (n * MIB) for n in (1, 5, 40)]
        assert [buffer.count(buffer[0]) for buffer in buffers] == [MIB, 5 * MIB, 40 * MIB]
        return gc.get_freeze_count()

    with short_lived_children():
        nested = call_forked(lambda: call_forked(frozen_objects, 30), 30)
    assert call_forked(frozen_objects, 30) <= gc.get_freeze_count() < nested
