"""minidb's protobuf messages. They are built at import, so that nothing needs protoc."""

from typing import Any

import numpy as np
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from numpy.typing import NDArray

_PACKAGE = "durabench.minidb"
# Packed floats are encoded exactly like a string of their bytes, so the float fields are declared as
# bytes. They are then copied whole, and never pass through Python's doubles, which would change the
# bits of a signalling NaN.
_SCHEMA = {
    "Segment": ("optional int64 begin 1", "optional int64 end 2"),
    "DeviceOption": ("optional int32 device_type 1", "optional int32 index 2"),
    "TensorProto": (
        "repeated int64 dims 1",
        "optional int32 data_type 2",
        "repeated bytes float_data 3",
        "packed int32 int32_data 4",
        "optional bytes byte_data 5",
        "repeated bytes string_data 6",
        "optional bytes name 7",
        "optional DeviceOption device_detail 8",
        "repeated bytes double_data 9",
        "packed int64 int64_data 10",
        "optional Segment segment 11",
    ),
    "BlobProto": (
        "optional bytes name 1",
        "optional bytes type 2",
        "optional TensorProto tensor 3",
        "optional bytes content 4",
    ),
}
_LENGTH_DELIMITED = 2


def _blob_class() -> Any:
    kinds = descriptor_pb2.FieldDescriptorProto
    file = descriptor_pb2.FileDescriptorProto(
        name="minidb.proto", package=_PACKAGE, syntax="proto2"
    )
    for message_name, fields in _SCHEMA.items():
        message = file.message_type.add(name=message_name)
        for label, kind, name, number in map(str.split, fields):
            field = message.field.add(name=name, number=int(number))
            field.label = kinds.LABEL_OPTIONAL if label == "optional" else kinds.LABEL_REPEATED
            if label == "packed":
                field.options.packed = True
            if kind in _SCHEMA:
                field.type, field.type_name = kinds.TYPE_MESSAGE, f".{_PACKAGE}.{kind}"
            else:
                field.type = getattr(kinds, f"TYPE_{kind.upper()}")
    # In a descriptor pool of their own, these cannot clash with Caffe2's or ONNX's messages.
    pool = descriptor_pool.DescriptorPool()
    pool.AddSerializedFile(file.SerializeToString())
    return message_factory.GetMessageClass(pool.FindMessageTypeByName(f"{_PACKAGE}.BlobProto"))


BlobProto: Any = _blob_class()


def add_integers(message: Any, field: str, values: NDArray[Any]) -> None:
    """Append the values to a repeated field, without making a Python object for each.

    numpy can encode varints quickly if all are padded to one width. The protobuf library parses
    those, and later writes them in their shortest form.
    """
    if field == "int64_data":
        bits, unsigned = 64, values.view(np.uint64)
    elif values.dtype.kind == "i":
        bits, unsigned = 32, values.astype(np.int32, copy=False).view(np.uint32)
    else:
        bits, unsigned = 8 * values.itemsize, values
    runs = _padded_varints(unsigned, -(-bits // 7))
    tag = message.DESCRIPTOR.fields_by_name[field].number << 3 | _LENGTH_DELIMITED
    length = _padded_varints(np.array([runs.size], np.uint32), 5)
    message.MergeFromString(b"".join((bytes([tag]), length.data, runs.data)))


def _padded_varints(unsigned: NDArray[Any], width_bytes: int) -> NDArray[np.uint8]:
    rows = np.empty((len(unsigned), width_bytes), np.uint8)
    for column in range(width_bytes):
        septets = (unsigned >> 7 * column).astype(np.uint8)
        rows[:, column] = septets | 0x80 if column < width_bytes - 1 else septets
    return rows.reshape(-1)
