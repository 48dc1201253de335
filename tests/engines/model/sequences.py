"""Seeded random file operations, and whether the model allows a directory that they really left."""

import ast
import ctypes
import itertools
import os
import random
import re

from durabench.engines.model.states import FileDamage, ModelledState, Patch, tree, version
from durabench.records.verdicts import Verdict
from durabench.subjects.judgement import Judgement
from tests.engines.model.subjects import PAGE, flush, put, snapshot
from tests.support.searches import SmallSubject

_LIBC = ctypes.CDLL(None)
_LENGTHS = (100, PAGE, PAGE + 1000, 3 * PAGE)
_OPERATIONS = [
    *("create", "append", "rename", "replace", "unlink") * 2,
    *("fsync", "dirsync") * 3,
    *("rewrite", "overwrite", "dsync", "truncate", "allocate", "punch", "fdatasync"),
    *("exchange", "link", "symlink", "mkdir", "rmdir", "move_directory"),
]


class Sequence(SmallSubject):
    """A subject that prints a line after each operation. Its judgement lists the files it saw."""

    timeout_s = 30.0

    def __init__(self, seed, length=12):
        self.seed, self.length = seed, length

    def prepare(self, directory):
        for name in ("a", "b"):
            (directory / name).mkdir()
        for byte, name in enumerate(("f", "a/g", "b/h"), start=200):
            put(directory / name, bytes([byte]) * (2 * PAGE + 500))

    def run(self, directory, output):
        os.chdir(directory)
        chance = random.Random(self.seed)
        for number in range(1, self.length + 1):
            while not _operate(chance, number):
                pass
            os.write(output, b"%d\n" % number)

    def promised(self, output):
        return output.count(b"\n")

    def judge(self, directory, output):
        files = {
            name: [(run[1], len(run[0])) for run in re.finditer(rb"(?s)(.)\1*", held)]
            if isinstance(held, bytes)
            else held
            for name, held in sorted(snapshot(directory).items())
        }
        return Judgement(Verdict.INTACT, self.promised(output), detail=repr(files))


def shown(outcome):
    return {
        name: b"".join(byte * count for byte, count in held) if isinstance(held, list) else held
        for name, held in ast.literal_eval(outcome.detail).items()
    }


def _operate(chance, number):
    """Does one operation, unless the one drawn has nothing to work on."""
    now = dict(sorted(snapshot(".").items()))
    files = [name for name, held in now.items() if isinstance(held, bytes)]
    folders = [".", *(name for name, held in now.items() if held is None)]
    operation, folder = chance.choice(_OPERATIONS), chance.choice(folders)
    fresh = f"{chance.choice(folders)}/{chance.choice('fghi')}"
    data = bytes([number]) * chance.choice(_LENGTHS)
    makes = operation in ("create", "rename", "link", "symlink", "mkdir", "move_directory")
    if makes and os.path.lexists(fresh):
        return False
    if operation == "create":
        put(fresh, data)
    elif operation == "mkdir":
        os.mkdir(fresh)
    elif operation == "symlink":
        os.symlink("nowhere", fresh)
    elif operation == "dirsync":
        flush(folder)
    elif operation == "rmdir":
        if folder == "." or os.listdir(folder):
            return False
        os.rmdir(folder)
    elif operation == "move_directory":
        if folder == "." or fresh.startswith(f"{folder}/"):
            return False
        os.rename(folder, fresh)
    elif not files:
        return False
    elif operation in ("rename", "link"):
        getattr(os, operation)(chance.choice(files), fresh)
    elif operation == "replace":
        os.rename(chance.choice(files), chance.choice(files))
    elif operation == "exchange":
        first, second = (chance.choice(files).encode() for _ in range(2))
        assert _LIBC.renameat2(-100, first, -100, second, 2) == 0
    elif operation == "unlink":
        os.unlink(chance.choice(files))
    else:
        _edit(operation, chance.choice(files), data, chance.choice((0, *_LENGTHS)))
    return True


def _edit(operation, name, data, offset):
    flags = {"rewrite": os.O_TRUNC, "append": os.O_APPEND, "dsync": os.O_DSYNC}.get(operation, 0)
    file = os.open(name, os.O_WRONLY | flags)
    if operation in ("fsync", "fdatasync"):
        getattr(os, operation)(file)
    elif operation == "truncate":
        os.ftruncate(file, offset)
    elif operation == "allocate":
        os.posix_fallocate(file, offset, len(data))
    elif operation == "punch":
        assert _LIBC.fallocate(file, 3, ctypes.c_long(offset), ctypes.c_long(len(data))) == 0
    else:
        os.pwrite(file, data, 0 if operation == "rewrite" else offset)
    os.close(file)


def witness(run, lines, files):
    """Return a state that holds these files and is allowed after this many lines of output."""
    history = run.history
    cuts = range(history.trace.start, len(history.trace.steps) + 1)
    for cut in (cut for cut in cuts if history.trace.output(cut).count(b"\n") == lines):
        pending = history.pending(history.directory_changes, cut)
        subsets = (itertools.combinations(pending, size) for size in range(len(pending) + 1))
        for undone in {history.undoing(pending, some) for some in itertools.chain(*subsets)}:
            items = {_name(item): item for item in tree(history, ModelledState(cut, undone))[2:]}
            if items.keys() != files.keys():
                continue
            damage = tuple(
                _damage_that_gives(run, item.number, cut, files[name])
                for name, item in items.items()
                if item.node.kind == "file" and isinstance(files[name], bytes)
            )
            state = ModelledState(cut, undone, damage)
            if None not in damage and snapshot(run.build(tree(history, state))) == files:
                return state
    return None


def _name(item):
    return b"/".join(item.path[1:]).decode()


def _damage_that_gives(run, node, cut, held):
    """Return damage that leaves the bytes ``held`` in a file, or ``None`` if the rules allow none."""
    numbers = [*run.history.pending(run.history.edits[node], cut), cut]
    versions = {number: _read(run, version(run.history, node, cut, number)) for number in numbers}
    sizes = [len(data) for data in versions.values()]
    if not min(sizes) <= len(held) <= max(sizes):
        return None
    patches = []
    for start in range(0, len(held), PAGE):
        wanted = held[start : start + PAGE]
        fitting = [
            number
            for number, data in versions.items()
            if data[start : start + len(wanted)].ljust(len(wanted), b"\0") == wanted
        ]
        if not fitting:
            return None
        patches.append(Patch(start, start + PAGE, fitting[0]))
    return FileDamage(node, cut, len(held), tuple(patches))


def _read(run, contents):
    data = bytearray(contents.size_bytes)
    for start, end, _, source in contents.extents:
        data[start:end] = os.pread(run.data.fileno(), end - start, source)
    return bytes(data)
