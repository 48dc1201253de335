"""One writer for each kind of file that people give to ``torch.load``."""

import gzip
import io
import pickle
import struct
import tarfile
import zipfile
from argparse import Namespace
from functools import partial

import numpy as np
import torch
from safetensors.torch import save_file

import durabench

WEIGHTS = {"weight": torch.arange(6.0).view(2, 3), "count": torch.tensor([1, 2, 3])}
WITH_AN_OBJECT = {**WEIGHTS, "arguments": Namespace(rate=0.1)}
save_old = partial(torch.save, _use_new_zipfile_serialization=False)


def repacked(edit, state=WEIGHTS, folder="archive/", compression=zipfile.ZIP_STORED):
    """A writer of ``torch.save``'s zip, after ``edit`` has changed the dict of its records."""

    def write(path):
        torch.save(state, saved := io.BytesIO())
        with zipfile.ZipFile(saved) as old:
            records = {name.partition("/")[2]: old.read(name) for name in old.namelist()}
        records.pop(".format_version", None)
        edit(records)
        with zipfile.ZipFile(path, "w", compression) as new:
            for name, data in records.items():
                new.writestr(folder + name, data)

    return write


def replacing_in_pickle(old, new):
    def edit(records):
        assert old in records["data.pkl"]
        records["data.pkl"] = records["data.pkl"].replace(old, new)

    return edit


def tensor_with_an_attribute():
    """Its pickle names the module ``torch._tensor``."""
    tensor = torch.ones(2)
    tensor.note = "kept"
    return tensor


def write_tar(path, members):
    with tarfile.open(path, "w", format=tarfile.PAX_FORMAT) as tar:
        for name, data in members.items():
            info = tarfile.TarInfo(name)
            info.size = len(data)
            tar.addfile(info, io.BytesIO(data))


def first_format(path):
    """A list of one tensor, as torch 0.1 saved it."""

    def pickles(*values):
        return b"".join(pickle.dumps(value, 2) for value in values)

    storage = pickles(1, (1, "cpu", torch.FloatStorage)) + struct.pack("<q2f", 2, 1.5, 2.5)
    tensor = pickles(1, (2, 1, None)) + struct.pack("<4q", 1, 2, 1, 0)
    members = {"pickle": b"(P2\nl.", "tensors": tensor, "storages": storage + pickles([])}
    write_tar(path, {"sys_info": pickles({}), **members})


def torchscript(path):
    layer = torch.nn.Linear(2, 2)
    torch.jit.save(torch.jit.trace(layer, torch.ones(2)), str(path))


def npz(path):
    with path.open("wb") as file:
        np.savez(file, weight=np.ones(3))


def with_a_stray_file(path):
    torch.save(WEIGHTS, path)
    with zipfile.ZipFile(path, "a") as archive:
        archive.writestr("README", b"Outside the archive's folder.")


def cut(write):
    def write_and_cut(path):
        write(path)
        path.write_bytes(path.read_bytes()[: {".tar": 3000}.get(path.suffix, -9)])

    return write_and_cut


def raw(data):
    return lambda path: path.write_bytes(data)


#: Files that ``torch.load`` reads under some settings, by name.
READABLE = {
    "zip.pt": partial(torch.save, WEIGHTS),
    "ours.pt": partial(durabench.save, WITH_AN_OBJECT),
    "object.pt": partial(torch.save, WITH_AN_OBJECT),
    "protocol-4.pt": partial(torch.save, WEIGHTS, pickle_protocol=4),
    "old.pt": partial(save_old, WEIGHTS),
    "old-object.pt": partial(save_old, WITH_AN_OBJECT),
    "old-protocol-1.pt": partial(save_old, WEIGHTS, pickle_protocol=1),
    "old-protocol-4.pt": partial(save_old, WEIGHTS, pickle_protocol=4),
    "first.tar": first_format,
    "script.pt": torchscript,
    "model.safetensors": partial(save_file, WEIGHTS, metadata={"format": "pt"}),
    "big-endian.pt": repacked(lambda records: records.update(byteorder=b"big")),
    "no-byte-order.pt": repacked(lambda records: records.pop("byteorder")),
    "version-2.pt": repacked(lambda records: records.update(version=b"2\n")),
    "deflated.pt": repacked(
        lambda records: records.update({"data/": b""}), compression=zipfile.ZIP_DEFLATED
    ),
    "from-a-gpu.pt": repacked(replacing_in_pickle(b"\3\0\0\0cpu", b"\7\0\0\0cuda:99")),
    "cuda-storage.pt": repacked(replacing_in_pickle(b"torch\nFloatS", b"torch.cuda\nFloatS")),
    "torch-1.8.pt": repacked(
        replacing_in_pickle(b"torch._tensor\n", b"torch.tensor\n"), tensor_with_an_attribute()
    ),
}

#: Healthy files that it never reads, each with what our error must say.
FOREIGN = {
    "pickle.pt": (raw(pickle.dumps({"step": 7})), "pickle.load"),
    "safetensors.pt": (partial(save_file, WEIGHTS), "End its name in .safetensors"),
    "arrays.npz": (npz, "zip archive of other files"),
    "other.tar": (lambda path: write_tar(path, {"model.pt": b"x"}), "tar archive of other files"),
    "packed.gz": (raw(gzip.compress(b"x")), "gzip"),
    "pointer.pt": (raw(b"version https://git-lfs.github.com/spec/v1\n"), "git lfs pull"),
    "version-99.pt": (repacked(lambda records: records.update(version=b"99\n")), "version 99"),
    "page.pt": (raw(b"<!DOCTYPE html><title>Not found</title>"), "web page"),
    "stray-file.pt": (with_a_stray_file, "this torch refuses"),
    "no-folder.pt": (repacked(lambda records: None, folder=""), "this torch refuses"),
}

DAMAGED = {
    "empty.pt": raw(b""),
    "zeros.pt": raw(bytes(20_000)),
    "cut.pt": cut(READABLE["zip.pt"]),
    "cut-old.pt": cut(READABLE["old.pt"]),
    "cut-old-protocol-4.pt": raw(pickle.dumps(torch.serialization.MAGIC_NUMBER, 4)),
    "cut.tar": cut(first_format),
    "cut-script.pt": cut(torchscript),
    "cut.safetensors": cut(READABLE["model.safetensors"]),
    "no-version.pt": repacked(lambda records: records.pop("version")),
    "no-pickle.pt": repacked(lambda records: records.pop("data.pkl")),
    "no-storage.pt": repacked(lambda records: records.pop("data/0")),
    "odd-byte-order.pt": repacked(lambda records: records.update(byteorder=b"middle")),
}
