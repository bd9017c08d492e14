"""Builds the files that no real sample covers: variants of the .om container, and Caffe networks."""

import struct

import numpy as np

from gerewrite import op
from gerewrite.dialects.ge.formats.writer import build_model
from gerewrite.files.wire import header, varint
from helpers import build

WEIGHTS = np.arange(6, dtype="f").reshape(3, 2)


def small_model(name="g", factor=1):
    model = build("ge", lambda x: op.LeakyRelu(x @ (WEIGHTS * factor), alpha=0.25, name="中文/act"), "float32[1,3]")
    model.graph.name = name
    return model


def message(name="g", factor=1):
    return build_model(small_model(name, factor).graph)[0]


def compiled(model):
    """The partitions of a model, with the bytes of its Consts moved out."""
    weights = bytearray(512)
    for node in (node for graph in model.graph for node in graph.op if node.type == "Const"):
        tensor = node.attr["value"].t
        tensor.desc.data_offset, tensor.desc.weight_size = len(weights), len(tensor.data)
        weights += tensor.data.ljust(512, b"\0")
        tensor.data = b""
    return [(1, bytes(weights)), (0, model.SerializeToString()), (3, b"kernels")]


def compress(model):
    """Replace every attribute name, and the strings of `origin_format` and `_ir_attr_names`, with numbers."""
    names, strings = [f"unused{k}" for k in range(130)], []

    def number(items, item):
        items += [item] * (item not in items)
        return items.index(item)

    for attrs in (
        each.attr for graph in model.graph for node in graph.op for each in (node, *node.input_desc, *node.output_desc)
    ):
        for key in sorted(attrs):
            index = number(names, key)
            held = attrs["\0" + chr(index % 127 + 1) + chr(index // 127 + 1)]
            held.CopyFrom(attrs[key])
            del attrs[key]
            if key == "origin_format":
                held.i = number(strings, held.s)
            elif key == "_ir_attr_names":
                held.list.i[:], held.list.val_type = [number(strings, each) for each in held.list.s], 2
                held.list.ClearField("s")
    model.attr["om_compress_version"].i = 1
    model.attr["attr_name_enum"].list.s.extend(name.encode() for name in names)
    model.attr["attr_value_enum"].list.s.extend(strings)
    model.attr["attrs_use_string_value"].list.b.extend(name in ("origin_format", "_ir_attr_names") for name in names)
    return model


def om(*tables, wide=False, kind=1, encrypted=False, name=""):
    body = b""
    for partitions in tables:
        offset = 8 + 24 * len(partitions) if kind == 5 else 0
        body += struct.pack("<I4x" if wide else "<I", len(partitions))
        for type, data in partitions:
            body += struct.pack("<I4xQQ" if wide else "<III", type, offset, len(data))
            offset += len(data)
        body += b"".join(data for _, data in partitions)
    head, length = bytearray(256), len(body) + 256 * (kind == 5)
    struct.pack_into("<4sII", head, 0, b"" if kind == 5 else b"IMOD", 256, 0x20000000)
    struct.pack_into("<I4B32s", head, 76, 0 if wide else length, encrypted, 0, kind, 0, name.encode())
    struct.pack_into("<I", head, 156, len(tables))
    struct.pack_into("<Q", head, 184, length * wide)
    return bytes(head) + body


def field(number, data):
    return header(number, 2, len(data)) + data


def caffemodel(layers, old=False):
    def blob(array):
        dims = (1, 1, 1, *array.shape)[-4:]
        shape = (
            b"".join(header(k, 0, dim) for k, dim in enumerate(dims, 1))
            if old
            else field(7, field(1, b"".join(map(varint, array.shape))))
        )
        return field(6 if old else 7, shape + field(5, array.astype("f").tobytes()))

    return field(1, b"net") + b"".join(
        field(2 if old else 100, field(4 if old else 1, name.encode()) + b"".join(map(blob, blobs)))
        for name, blobs in layers.items()
    )


NETWORK = """
name: "net"  # 注释
layer { name: "data" type: "Input" top: "data" input_param { shape: { dim: [2, 4, 9, 9] } } }
layer { name: "conv" type: "Convolution" bottom: "data" top: "conv"
        convolution_param { num_output: 6 kernel_h: 3 kernel_w: 1 pad_h: 1 group: 2 bias_term: false } }
layer { name: "bn" type: "BatchNorm" bottom: "conv" top: "conv" }
layer { name: "scale" type: "Scale" bottom: "conv" top: "conv" scale_param { bias_term: true } }
layer { name: "relu" type: "ReLU" bottom: "conv" top: "conv" fork_param < anything: 1e-3f > }
layer { name: "lrn" type: "LRN" bottom: "conv" top: "lrn" lrn_param { local_size: 3 alpha: 0.5 } }
layer { name: "pool" type: "Pooling" bottom: "lrn" top: "pool" pooling_param { kernel_size: 2 stride: 2 } }
layer { name: "cut" type: "Slice" bottom: "pool" top: "a" top: "b" slice_param { slice_point: 3 } }
layer { name: "sum" type: "Eltwise" bottom: "a" bottom: "b" top: "sum" eltwise_param { coeff: 1 coeff: -2 } }
layer { name: "fc" type: 'Inner' "Product" bottom: "sum" top: "fc" inner_product_param { num_output: 5 } }
"""
_RNG = np.random.default_rng(0)
BLOBS = {
    "conv": [_RNG.normal(size=(6, 2, 3, 1))],
    "bn": [_RNG.normal(size=6), _RNG.uniform(1, 2, 6), np.array([2.0])],
    "scale": [_RNG.normal(size=6), _RNG.normal(size=6)],
    "fc": [_RNG.normal(size=(5, 75)), _RNG.normal(size=5)],
}
