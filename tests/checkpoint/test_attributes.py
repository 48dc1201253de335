"""A replaced file or directory keeps its ACLs and extended attributes."""

import os
import shutil
import stat
import struct
import subprocess
import sys
from pathlib import Path

import pytest

from durabench.checkpoint.io.attributes import inherit
from durabench.checkpoint.io.replace import replacing
from durabench.system.processes.children import call_forked

ACCESS, DEFAULT = "system.posix_acl_access", "system.posix_acl_default"
NOBODY = 65534
as_root = pytest.mark.skipif(os.geteuid() != 0, reason="This needs root.")


def acl(user):
    """Return an ACL by which the owner and ``user`` may read and write, and nobody else may."""
    entries = [(1, 6, -1), (2, 6, user), (4, 0, -1), (0x10, 6, -1), (0x20, 0, -1)]
    return struct.pack("<I", 2) + b"".join(struct.pack("<HHi", *entry) for entry in entries)


def facts(path):
    status = os.stat(path)
    attributes = {name: os.getxattr(path, name) for name in os.listxattr(path)}
    return status.st_mode, status.st_uid, status.st_gid, attributes


def replace(path):
    with replacing(path) as file:
        file.write(b"new")


@pytest.fixture
def old(tmp_path):
    path = tmp_path / "checkpoint"
    path.write_bytes(b"old")
    try:
        os.setxattr(path, "user.run", b"7")
        os.setxattr(path, ACCESS, acl(1234))
    except OSError as error:
        pytest.skip(f"This filesystem has no ACLs or extended attributes: {error}")
    return path


def test_a_replaced_file_keeps_them_and_a_plain_rename_does_not(old):
    os.setxattr(old, "user.empty", b"")
    os.setxattr(old.parent, DEFAULT, acl(999))
    before = facts(old)
    replace(old)
    assert (facts(old), old.read_bytes()) == (before, b"new")

    old.with_name("plain").touch()
    old.with_name("plain").replace(old)
    assert facts(old) != before


def test_the_directorys_default_acl_reaches_only_a_file_that_is_new(old):
    os.removexattr(old, ACCESS)
    os.setxattr(old.parent, DEFAULT, acl(999))
    before = facts(old)
    replace(old)
    replace(old.with_name("new"))
    assert facts(old) == before
    assert os.getxattr(old.with_name("new"), ACCESS) == acl(999)


@pytest.mark.parametrize("acls", [{}, {ACCESS: acl(1), DEFAULT: acl(2)}], ids=["none", "both"])
def test_a_directory_inherits_too(old, acls):
    first, second = old.with_name("first"), old.with_name("second")
    first.mkdir()
    first.chmod(0o3750)
    for name, value in {"user.run": b"7", **acls}.items():
        os.setxattr(first, name, value)
    os.setxattr(old.parent, DEFAULT, acl(999))
    second.mkdir()
    descriptor = os.open(second, os.O_RDONLY)
    inherit(descriptor, old.with_name("absent"))
    assert facts(second) != facts(first)
    inherit(descriptor, first)
    os.close(descriptor)
    assert facts(second) == facts(first)


@as_root
def test_privileges_and_facts_about_the_old_contents_are_dropped(old):
    os.chown(old, 1234, 5678)
    os.setxattr(old, "trusted.tier", b"fast")
    before = facts(old)
    os.setxattr(old, "security.capability", struct.pack("<5I", 0x02000001, 1 << 13, 0, 0, 0))
    os.setxattr(old, "security.ima", b"\x04\x04" + bytes(32))
    os.setxattr(old, "user.checksum.sha256", b"of the old bytes")
    replace(old)
    assert facts(old) == before


@as_root
def test_a_read_only_file_of_an_ordinary_user_keeps_them(old):
    old.chmod(0o440)
    os.chown(old, NOBODY, NOBODY)
    old.parent.chmod(0o777)
    before = facts(old)

    def as_nobody():
        os.chdir(old.parent)
        os.setgid(NOBODY)
        os.setuid(NOBODY)
        inherit(os.open("new", os.O_WRONLY | os.O_CREAT, 0o440), Path(old.name))

    call_forked(as_nobody, 60)
    assert facts(old.with_name("new")) == before


def traced(path, *options):
    """Replace the file under strace, and return the process. Its stderr lists the calls."""
    if not shutil.which("strace"):
        pytest.skip("This needs strace.")
    code = (
        "from durabench.checkpoint.io.replace import replacing\n"
        f"with replacing({str(path)!r}) as file: file.write(b'new')"
    )
    command = ["strace", "-qq", "-f", "--seccomp-bpf", "-e", "trace=/xattr,fsync,fchmod,fchown"]
    command += [*options, sys.executable, "-c", code]
    return subprocess.run(command, capture_output=True, text=True, timeout=60, check=False)


def calls_of(process):
    return [line.partition("(")[0] for line in process.stderr.splitlines()]


def test_they_are_set_before_the_flush_and_a_plain_file_takes_two_calls(old):
    assert calls_of(traced(old))[-3:] == ["fsetxattr", "fsync", "fsync"]
    plain = old.with_name("plain")
    plain.touch()
    if not os.listxattr(plain):
        assert calls_of(traced(plain)) == ["listxattr", "flistxattr", "fsync", "fsync"]


@pytest.mark.parametrize(
    "fault", ["listxattr:error=EIO", "getxattr:error=EIO", "fsetxattr:error=ENOSPC"]
)
def test_a_real_error_fails_the_save(old, fault):
    assert "OSError" in traced(old, "-e", f"inject={fault}").stderr
    assert (old.read_bytes(), os.listdir(old.parent)) == (b"old", [old.name])


@pytest.mark.parametrize("code", ["EOPNOTSUPP", "EPERM"])
def test_a_refusal_does_not_and_the_group_gains_no_rights_by_it(old, code):
    assert stat.S_IMODE(old.stat().st_mode) == 0o660
    assert traced(old, "-e", f"inject=fsetxattr:error={code}").returncode == 0
    assert (old.read_bytes(), stat.S_IMODE(old.stat().st_mode)) == (b"new", 0o600)
