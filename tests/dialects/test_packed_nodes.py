"""A GE node keeps its attributes and descs as bytes. Equal ones are decoded once, and damaged ones are refused."""

import numpy as np
import pytest

import gerewrite
from gerewrite import ReadError, op
from gerewrite.dialects.ge.schema import ModelDef, PackedModel, recast
from helpers import build, ge_message


@pytest.fixture
def path(tmp_path):
    model = build("ge", lambda x: op.Softmax(op.Softmax(x) * np.ones(3, "f")), "float32[2,3]")
    model.save(tmp_path / "m.air")
    return tmp_path / "m.air"


def test_packing_loses_nothing(path):
    whole = ge_message(path)
    assert recast(recast(whole, PackedModel), ModelDef) == whole


@pytest.mark.parametrize("field", ["packed_attr", "packed_input_desc", "packed_output_desc"])
def test_damage_within_one_entry_is_found_by_loading(path, field):
    packed = PackedModel.FromString(path.read_bytes())
    entries = getattr(next(node for node in packed.graph[0].op if node.type == "SoftmaxV2"), field)
    entries[0] = b"\x0a\x7f"
    path.write_bytes(packed.SerializeToString())
    with pytest.raises(ReadError, match=r"m\.air"):
        gerewrite.load(path)


def test_an_edit_of_one_node_leaves_those_that_were_equal_to_it(path):
    model = gerewrite.load(path)
    first, second = model.graph.find("SoftmaxV2")
    first.outputs[0].format = "NCHW"
    first.attrs["axes"] = [0]
    model.save(path.with_name("edited.air"))
    for graph in (model.graph, gerewrite.load(path.with_name("edited.air")).graph):
        first, second = graph.find("SoftmaxV2")
        assert (first.attrs["axes"], first.get_output_desc(0).format) == ([0], "NCHW")
        assert second.attrs["axes"] != [0]
    assert gerewrite.load(path).graph.find("SoftmaxV2")[0].get_output_desc(0).format == "ND"


def test_an_edit_replaces_an_entry_that_has_an_unknown_field(path):
    packed = PackedModel.FromString(path.read_bytes())
    entries = next(node for node in packed.graph[0].op if node.type == "SoftmaxV2").packed_attr
    entries[:] = [entry + b"\x18\x01" if entry.startswith(b"\n\x04axes") else entry for entry in entries]
    path.write_bytes(packed.SerializeToString())
    model = gerewrite.load(path)
    model.graph.find("SoftmaxV2")[0].attrs["axes"] = [0]
    model.save(path.with_name("edited.air"))
    assert gerewrite.load(path.with_name("edited.air")).graph.find("SoftmaxV2")[0].attrs["axes"] == [0]
