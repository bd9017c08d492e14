"""GE's message classes, from a descriptor pool of our own."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

from gerewrite.dialects.ge._descriptor import SERIALIZED

_POOL: Any = descriptor_pool.DescriptorPool()
_POOL.AddSerializedFile(SERIALIZED)


def _message(name: str, package: str = "ge.proto") -> Any:
    return message_factory.GetMessageClass(_POOL.FindMessageTypeByName(f"{package}.{name}"))


ModelDef = _message("ModelDef")
GraphDef = _message("GraphDef")
OpDef = _message("OpDef")
AttrDef = _message("AttrDef")
TensorDescriptor = _message("TensorDescriptor")
DataType = _POOL.FindEnumTypeByName("ge.proto.DataType")


def _add_packed_messages() -> None:
    """Twins of the messages that hold nodes, in which each attribute and each desc of a node stays as its bytes.

    Parsed, those take twenty times the room, and nearly all of them repeat an earlier one.
    """
    original = descriptor_pb2.FileDescriptorProto.FromString(SERIALIZED)
    file = descriptor_pb2.FileDescriptorProto(name="packed.proto", package="ge.packed", syntax=original.syntax)
    file.dependency.append(original.name)
    twins = ("ModelDef", "GraphDef", "OpDef")
    for message in (each for each in original.message_type if each.name in twins):
        file.message_type.append(message)
        for field in file.message_type[-1].field:
            if message.name == "OpDef" and field.name in ("attr", "input_desc", "output_desc"):
                field.name = field.json_name = f"packed_{field.name}"
                field.type = field.TYPE_BYTES
                field.ClearField("type_name")
            elif field.type_name.startswith(tuple(f".ge.proto.{name}" for name in twins)):
                field.type_name = field.type_name.replace(".ge.proto.", ".ge.packed.")
    # An entry of a map cannot be parsed alone.
    (op,) = (each for each in file.message_type if each.name == "OpDef")
    file.message_type.add(name="Attribute", field=op.nested_type.pop().field)
    _POOL.AddSerializedFile(file.SerializeToString())


_add_packed_messages()
PackedModel = _message("ModelDef", "ge.packed")
PackedGraph = _message("GraphDef", "ge.packed")
PackedOp = _message("OpDef", "ge.packed")
# One of the attributes of a `PackedOp`, with its name.
Attribute = _message("Attribute", "ge.packed")


def recast(message: Any, twin: Any) -> Any:
    """A message as its packed twin, or the reverse."""
    return twin.FromString(message.SerializeToString(deterministic=True))


@contextmanager
def unpacked(message: Any, twin: Any) -> Iterator[Any]:
    """Edit a packed message in the block, as its whole twin."""
    whole = recast(message, twin)
    yield whole
    message.CopyFrom(recast(whole, type(message)))
