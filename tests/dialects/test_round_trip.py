"""Load then save changes nothing."""

from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import gerewrite
from gerewrite import GerewriteWarning, op
from helpers import ge_message, model_of, parse, run

GE_DUMPS = [
    "ge_proto_00001_BeforeSummaryHandle.txt",
    "ge_proto_00008_after_infershape.txt",
    "ge_proto_00035_GenerateTaskAfter.txt",
    "unet_AfterInsertEventNodes.txt",
]
UNKNOWN_FIELD = b"\xc2\x3e\x03new"


def touch_everything(model):
    """Edit every node without changing it, so that the writer cannot just copy the file."""
    for node in model.graph.get_all_nodes():
        if node.name:
            node.name = node.name
        for key in list(node.attrs)[:1]:
            node.attrs["_scratch"] = 1
            del node.attrs["_scratch"]
            assert key in node.attrs
    return model


def test_onnx_suite(onnx_suite):
    assert len(onnx_suite) > 1500
    for case in onnx_suite:
        model = gerewrite.load(case.model)
        assert model.to_onnx() == case.model, case.name
        assert gerewrite.check(model) == [], case.name
        assert touch_everything(model).to_onnx() == case.model, case.name


@pytest.mark.slow
def test_onnx_data_files(tmp_path):
    paths = sorted((Path(onnx.__file__).parent / "backend/test/data").rglob("*.onnx"))
    assert len(paths) > 20
    for path in paths:
        touch_everything(gerewrite.load(path)).save(tmp_path / "out.onnx")
        assert onnx.load(tmp_path / "out.onnx") == onnx.load(path), path


@pytest.mark.slow
@pytest.mark.parametrize("name", GE_DUMPS)
def test_real_ge_dumps(real, tmp_path, name):
    model, original = gerewrite.load(real / name), ge_message(real / name)
    assert gerewrite.check(model) == []
    model.save(tmp_path / "a.air")
    assert ge_message(tmp_path / "a.air") == original
    touch_everything(gerewrite.load(tmp_path / "a.air")).save(tmp_path / "b.txt")
    assert ge_message(tmp_path / "b.txt") == original


def test_untouched_parts_keep_metadata_and_unknown_fields(tmp_path):
    proto = parse("g (float[2] x) => (float[2] y) <float[2] c = {1, -2}> { a = Relu(x) y = Add(a, c) }", ir=10)
    graph = proto.graph
    graph.value_info.append(helper.make_tensor_value_info("a", onnx.TensorProto.FLOAT, [2], doc_string="inner"))
    for message in (proto, graph, *graph.node, graph.input[0], graph.output[0], graph.initializer[0]):
        message.MergeFromString(UNKNOWN_FIELD)
        message.doc_string = "kept"
        message.metadata_props.add(key="k", value="v")
    model = gerewrite.load(proto)

    gerewrite.apply(model, ["insert_abs"])
    assert [node.op_type for node in model.to_onnx().graph.node] == ["Relu", "Abs", "Add"]
    gerewrite.apply(model, ["remove_abs"])

    assert model.to_onnx().SerializeToString() == proto.SerializeToString()


def test_unknown_fields_of_an_air_file_survive_an_edit(real, tmp_path):
    message = ge_message(real / GE_DUMPS[1])
    for part in (message, message.graph[0], *message.graph[0].op):
        part.MergeFromString(UNKNOWN_FIELD)
    (tmp_path / "in.air").write_bytes(message.SerializeToString())
    touch_everything(gerewrite.load(tmp_path / "in.air")).save(tmp_path / "out.air")
    assert ge_message(tmp_path / "out.air") == message


def test_sparse_initializer_is_a_const():
    proto = parse("g (float[2,2] x) => (float[2,2] y) { y = Add(x, c) }")
    values, indices = numpy_helper.from_array(np.float32([-3]), "c"), numpy_helper.from_array(np.int64([2]))
    proto.graph.sparse_initializer.append(helper.make_sparse_tensor(values, indices, [2, 2]))
    model = gerewrite.load(proto)
    assert model.graph.value("c").const.tolist() == [[0, 0], [-3, 0]]
    gerewrite.apply(model, ["insert_abs"])
    assert model.to_onnx().graph.sparse_initializer == proto.graph.sparse_initializer
    assert run(model, x=np.zeros((2, 2), np.float32))[0].tolist() == [[0, 0], [3, 0]]


def test_text_round_trip_and_its_loss_is_named(tmp_path):
    proto = parse("g (float[N] x) => (float[N] y) <float c = {0.1}> { y = Add(x, c) }")
    gerewrite.load(proto).save(tmp_path / "m.onnxtxt")
    assert gerewrite.load(tmp_path / "m.onnxtxt").graph.value("c").const == np.float32(0.1)
    proto.graph.node[0].doc_string = "remark"
    with pytest.warns(GerewriteWarning, match="doc_string"):
        gerewrite.load(proto).save(tmp_path / "m.onnxtxt")


@pytest.mark.parametrize(("ir", "is_const"), [(3, True), (4, False)])
def test_an_initializer_that_is_an_input_is_constant_only_before_ir_4(ir, is_const):
    model = model_of("g (float[1] x, float[1] c = {2}) => (float[1] y) { y = Add(x, c) }", opset=8, ir=ir)
    assert model.graph.value("c").is_const is is_const
    assert len(model.graph.find(op.Data)) == 2 - is_const


def test_loading_a_message_leaves_it_alone():
    proto = parse("g (float x) => (float y) <float c = {1}> { y = Add(x, c) }")
    before = proto.SerializeToString()
    gerewrite.apply(gerewrite.load(proto), ["insert_abs"])
    assert proto.SerializeToString() == before
