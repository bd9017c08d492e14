"""GE's message classes, from a descriptor pool of our own."""

from __future__ import annotations

from typing import Any

from google.protobuf import descriptor_pool, message_factory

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
