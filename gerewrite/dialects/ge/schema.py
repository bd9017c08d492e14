"""GE's message classes, from a descriptor pool of our own."""

from __future__ import annotations

from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

from gerewrite.dialects.ge._descriptor import SERIALIZED

_POOL: Any = descriptor_pool.DescriptorPool()
_POOL.AddSerializedFile(SERIALIZED)


def _message(name: str) -> Any:
    return message_factory.GetMessageClass(_POOL.FindMessageTypeByName(f"ge.proto.{name}"))


ModelDef = _message("ModelDef")
GraphDef = _message("GraphDef")
OpDef = _message("OpDef")
AttrDef = _message("AttrDef")
TensorDescriptor = _message("TensorDescriptor")
DataType = _POOL.FindEnumTypeByName("ge.proto.DataType")


def _with_encoded_attributes() -> Any:
    """An `OpDef` that knows only its attributes, and takes each entry of that map as bytes."""
    file = descriptor_pb2.FileDescriptorProto(name="encoded.proto", package="ge.proto")
    field = file.message_type.add(name="EncodedOpDef").field.add(name="attr")
    field.number = OpDef.DESCRIPTOR.fields_by_name["attr"].number
    field.type, field.label = field.TYPE_BYTES, field.LABEL_REPEATED
    _POOL.AddSerializedFile(file.SerializeToString())
    return _message("EncodedOpDef")


_EncodedOpDef = _with_encoded_attributes()


def encoded_attributes(op: Any) -> list[bytes]:
    """The bytes of each attribute, with its name. To get them takes a tenth as long as to decode them."""
    entries: list[bytes] = _EncodedOpDef.FromString(op.SerializeToString()).attr[:]
    return entries
