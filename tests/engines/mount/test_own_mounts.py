"""``--mount`` and ``--other-client``, on rclone's mount of a local folder, which stands for the server."""

import os
import shlex
import subprocess
from contextlib import ExitStack
from dataclasses import replace

import pytest

from durabench.engines.mount.engine import MountEngine
from durabench.records.errors import BadInputError
from durabench.records.sizes import KIB
from durabench.records.verdicts import Fault, Reason, Verdict
from durabench.runs.mounts import own_mount, probed, with_client
from durabench.runs.request import Request
from durabench.runs.targets import find_directories
from durabench.storage.mounts.daemons import program_path
from tests.engines.block.subjects import Replacing, left_behind
from tests.support.searches import found_by, limited, outcomes, planned, trials, verdict
from tests.support.served import require_service

CAREFUL, UNMOUNT = "rename+fsync+dirsync", "fusermount3 -u {dir}"
CACHED = "--vfs-cache-mode writes"


class Mounts:
    """Makes mounts of one folder, which last until the test ends."""

    def __init__(self, folder, stack):
        self.folder, self.store, self.stack = folder, folder / "store", stack
        self.store.mkdir()

    def request(self, options, name="my mount"):
        (self.folder / name).mkdir(exist_ok=True)
        command = shlex.join([program_path("rclone"), "mount", "--config=", str(self.store)])
        mount = f"{command} {{dir}} {options}"
        return Request(directories=[str(self.folder / name)], mount=mount, unmount=UNMOUNT)

    def mounted(self, options, name="my mount"):
        return self.stack.enter_context(own_mount(self.request(options, name)))

    def through_sftp(self):
        """sshfs, which detaches, on a server that is no descendant of its mount command."""
        require_service("sshfs")
        socket, ssh = self.folder / "socket", self.folder / "ssh"
        serve = ["socat", "UNIX-LISTEN:socket,fork", f"EXEC:{program_path('sftp-server')}"]
        server = self.stack.enter_context(subprocess.Popen(serve, cwd=self.folder))
        self.stack.callback(server.kill)
        ssh.write_text(f"#!/bin/sh\ncd {self.folder}; exec socat - UNIX:{socket.name},retry=30\n")
        ssh.chmod(0o755)
        mount = f"sshfs -o ssh_command={ssh} server:{self.store} '{{dir}}'"
        return self.stack.enter_context(own_mount(replace(self.request(""), mount=mount)))

    def restartable(self, options):
        return storage_for(self.mounted(options))

    def seen_from(self, other, options=""):
        directories = self.mounted(options).directories
        return storage_for(Request(directories=directories, other_client=str(other)))


def storage_for(request):
    (directory,) = find_directories(request.directories)
    return probed(with_client(directory, request), [Fault.CLIENT_LOSS])


@pytest.fixture
def mounts(tmp_path):
    require_service("rclone")
    with ExitStack() as stack:
        yield Mounts(tmp_path, stack)
    assert (left_behind(tmp_path), os.listdir(tmp_path / "store")) == ([], [])


class DeletesFirst(Replacing):
    def save(self, directory, data):
        (directory / "model").unlink()
        super().save(directory, data)


def search(storage, recipe=CAREFUL, states=None, kind=Replacing):
    subject, budget = kind(recipe, 16 * KIB, steps=1), replace(limited(states), optional_s=0)
    return found_by(planned(MountEngine(), subject, Fault.CLIENT_LOSS, storage, budget))


def passes(found):
    (trial,) = trials(found)
    return verdict(found) is Verdict.INTACT and trial.required_tried == trial.required_total > 1


def test_a_daemon_that_detaches_is_killed_and_started_again(mounts):
    storage = storage_for(mounts.through_sftp())
    first = storage.client.daemons()
    assert passes(search(storage))
    assert first
    assert set(first).isdisjoint(storage.client.daemons())
    assert verdict(search(storage, kind=DeletesFirst)).unsafe


def test_a_cache_is_discarded_even_if_the_command_does_not_name_it(mounts):
    storage = mounts.restartable(CACHED)
    assert storage.facts.survives_client_loss is False
    assert verdict(search(storage, states=1)) is Verdict.LOST


def test_a_cache_that_outlives_the_client_is_refused(mounts, tmp_path):
    with pytest.raises(BadInputError, match=r"still in .*kept.* after --unmount"):
        mounts.restartable(f"{CACHED} --cache-dir {tmp_path}/kept --temp-dir {{cache}}")


def test_a_daemon_that_another_process_starts_is_refused(mounts, tmp_path):
    request, bell = mounts.request(""), tmp_path / "bell"
    os.mkfifo(bell)
    mount = request.mount.replace("{dir}", shlex.quote(request.directories[0]))
    with subprocess.Popen(f"read line < {bell}; exec {mount}", shell=True) as launcher:
        mounts.stack.callback(launcher.kill)
        by_launcher = replace(request, mount=f"echo > {bell}")
        with pytest.raises(BadInputError, match="not a process that"), own_mount(by_launcher):
            pass


def test_a_second_client_does_not_see_what_waits_in_the_cache_of_the_first(mounts):
    storage = mounts.seen_from(mounts.store, f"{CACHED} --vfs-write-back 300ms")
    assert verdict(search(storage, states=1)) is Verdict.ROLLED_BACK


def test_a_second_client_that_sees_unflushed_bytes_passes_only_a_saver_that_flushes(mounts):
    """On Lustre, the look itself makes the first client send them."""
    storage = mounts.seen_from(mounts.store)
    assert storage.keeps_unflushed
    assert passes(search(storage))
    found = search(storage, "rename")
    assert verdict(found) is Verdict.UNTESTED
    assert {o.reason for o in outcomes(found) if not o.verdict.tested} == {Reason.LOSS_ASSUMED}


@pytest.mark.long
def test_a_second_clients_own_cache_is_not_taken_for_a_loss(mounts):
    (other,) = mounts.mounted("--dir-cache-time 1s", "second").directories
    storage = mounts.seen_from(other)
    assert storage.lag_s > 0.5
    assert passes(search(storage))
    assert verdict(search(storage, kind=DeletesFirst)).unsafe


def test_a_mount_that_durabench_did_not_start_is_left_alone(mounts):
    (directory,) = mounts.mounted("").directories
    with pytest.raises(BadInputError, match="already mounted"):
        mounts.mounted("")
    with pytest.raises(BadInputError, match="shares its cache"):
        storage_for(Request(directories=[directory], other_client=directory))
    assert os.path.ismount(directory)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"mount": "true"}, "both --mount and --unmount"),
        ({"mount": " ", "unmount": "true"}, "--mount is empty"),
        ({"mount": "true", "unmount": "true", "other_client": "b"}, "--other-client alone"),
        ({"other_client": "b", "directories": []}, "about one directory"),
        ({"other_client": "b", "filesystems": ["sshfs"]}, "Drop either"),
        ({"mount": "echo no key; exit 4", "unmount": "true"}, "(?s)status 4, and mounted.*no key"),
        ({"other_client": "/"}, "has no client to lose"),
    ],
)
def test_flags_that_cannot_work_are_refused(tmp_path, flags, message):
    request = Request(**{"directories": [str(tmp_path)], **flags})
    with pytest.raises(BadInputError, match=message), own_mount(request) as request:
        storage_for(request)
