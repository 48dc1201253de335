"""Finds numpy arrays of numbers in a pickle. Unlike a tensor's, their data is inside the pickle."""

import re
from typing import Any

import numpy as np
import torch

from durabench.banks.real.inert import Inert, origin_of
from durabench.banks.real.stored import StoredTensor, carrier, whole

_NUMERIC = re.compile(r"b1|[iu][1248]|f[248]|c8|c16")


def _as_bytes(data: Any) -> Any:
    # Protocol 2, which torch uses by default, has no bytes. It pickles a call that encodes text.
    if origin_of(data) == "_codecs.encode":
        data = data.arguments[0]
    elif origin_of(data) == "__builtin__.bytes" and not data.arguments:
        data = b""
    return data.encode("latin1") if isinstance(data, str) else data


def array_in(name: str, record: Inert) -> StoredTensor | None:
    """Return the array that a record stands for, if it is one whose dtype torch has too."""
    if not record.origin.startswith("numpy."):
        return None
    if record.origin.endswith(".multiarray._reconstruct"):
        shape, pickled_dtype, fortran, data = record.state[-4:]
    elif record.origin.endswith(".numeric._frombuffer"):
        data, pickled_dtype, shape, order = record.arguments[:4]
        fortran = order == "F"
    else:
        return None
    code = pickled_dtype.arguments[0]
    if not (isinstance(code, str) and _NUMERIC.fullmatch(code)):
        return None
    dtype = getattr(torch, np.dtype(code).name)
    # The data is in memory already, so any damage to it can be found now and not during the run.
    flat = np.frombuffer(_as_bytes(data), carrier(dtype).newbyteorder(pickled_dtype.state[1]))
    array = flat.reshape(shape, order="F" if fortran else "C")
    return StoredTensor(name, dtype, array.shape, lambda: whole(array))
