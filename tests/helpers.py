"""Small builders and readers that the tests share."""

import json
import textwrap
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx
import onnxruntime
import pytest
from google.protobuf import text_format

import gerewrite
from gerewrite import Graph, Model
from gerewrite.dialects.ge.schema import ModelDef
from gerewrite.ir.internals import attrs_of, desc_of, facts_of, input_descs_of

ROOT = Path(__file__).resolve().parents[1]
DIALECTS = ("onnx", "ge")
# Earlier kernels lack inputs, read beyond their operands, or depart from the specification, and so are no judge.
needs_recent_kernels = pytest.mark.skipif(
    tuple(map(int, onnxruntime.__version__.split(".")[:2])) < (1, 32), reason="onnxruntime is too old"
)


class Outcome(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


def parse(text, opset=17, ir=8, imports=""):
    return onnx.parser.parse_model(f'<ir_version: {ir}, opset_import: ["" : {opset}{imports}]>\n{text}')


def model_of(text, **header):
    return gerewrite.load(parse(text, **header))


def build(dialect, function, *types, opset=None):
    """A model whose outputs are `function` of inputs x0, x1, ... that have these types."""
    graph = Graph("g", dialect=dialect, opset=opset)
    results = function(*(graph.add_input(f"x{index}", type) for index, type in enumerate(types)))
    return Model(graph.set_outputs(results if isinstance(results, tuple | list) else [results]))


def ops(model):
    """The operator types in stored order, without inputs, constants and outputs."""
    boundary = ("Data", "Const", "Constant", "NetOutput")
    return [node.type for node in model.graph.get_all_nodes() if node.type not in boundary]


def run(model, **feeds):
    if isinstance(model, Model):
        model = model.to_onnx()
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else str(model)
    return onnxruntime.InferenceSession(source, options).run(None, feeds)


def tokens(batch=2, length=9):
    ids = np.random.default_rng(0).integers(0, 30000, (batch, length))
    return {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}


def ge_message(path):
    data = Path(path).read_bytes()
    return ModelDef.FromString(data) if Path(path).suffix == ".air" else text_format.Parse(data, ModelDef())


def write(path, text):
    Path(path).write_text(textwrap.dedent(text).lstrip("\n"), encoding="utf-8")
    return Path(path)


def snapshot(graph):
    """Everything about a graph that an undo must restore, down to the identity of its nodes."""
    return [
        (
            node, node.name, node.inputs, dict(attrs_of(node)), dict(input_descs_of(node)),
            node.get_in_control_nodes(), node.get_out_control_nodes(), node.graph.output_names,
            [(value.name, value.uses, desc_of(value), str(facts_of(value))) for value in node.outputs],
        )
        for node in graph.get_all_nodes()
    ]  # fmt: skip
