"""What an editor offers on the IR's classes is the public API, and none of it changes a model behind the journal."""

import contextlib
import copy
import dataclasses
import enum
import inspect
from collections.abc import Mapping

import numpy as np
import onnx
import pytest
from google.protobuf.message import Message

import gerewrite
from gerewrite import Application, Attrs, EditError, Graph, InPort, Model, Node, Symbol, TensorDesc, Value, op
from gerewrite.dialects.ge.schema import AttrDef
from gerewrite.ir.internals import attrs_of, input_descs_of, journal_of
from helpers import ROOT, build, model_of, parse, snapshot

# The calls that make edits or files. Every other call is a read, and is tried.
EDITS = {
    Model: "save",
    Graph: "add_const add_control_edge add_data_edge add_input add_node bypass dump_to_file inline inline_call insert "
    "new_subgraph prune reconnect remove_edge remove_node replace_uses set_inputs set_outputs transaction",
    Node: "update_input_desc update_output_desc",
    Attrs: "clear pop popitem setdefault update",
}
# The fields that may be assigned. That is an edit, except for the path, which is no part of the graph.
ASSIGNABLE = {Model: "path", Graph: "name", Node: "name", Value: "const dtype format name shape"}

ONNX_TEXT = """g (float[N,4] x, bool c) => (float[4,M] y, float[N,4] z) <float[4] w = {1, 2, 3, 4}> {
    k = Constant<value = float[2,2] {1, 2, 3, 4}>()
    s = Sub(x, w)
    both = Concat<axis = 0>(s, s)
    y = Transpose<perm = [1, 0]>(both)
    z = If(c) <then_branch = a () => (float[N,4] p) { p = Neg(s) }, else_branch = b () => (float[N,4] q) { q = Abs(s) }>
}"""


def onnx_model(folder):
    message = parse(ONNX_TEXT)
    type = onnx.helper.make_tensor_type_proto(onnx.TensorProto.FLOAT, [2])
    message.graph.node.append(onnx.helper.make_node("Optional", [], ["nothing"], type=type))
    # A weight of this size stays in its file.
    message.graph.initializer.append(onnx.numpy_helper.from_array(np.ones((64, 64), "f"), "large"))
    onnx.save(message, folder / "model.onnx")
    return gerewrite.load(folder / "model.onnx")


def built_ge_model(folder):
    model = build("ge", lambda x: op.Relu(op.Transpose(x + np.ones(4, "f"), perm=[1, 0])), "float32[N,4]")
    relu = model.graph.find(op.Relu)[0]
    function = AttrDef()
    function.func.name = "f"
    desc = TensorDesc("f", (2,), "ND")
    relu.attrs.update(rows=[[1], [2]], desc=desc, descs=[desc], tensors=[np.ones(2, "f")], function=function)
    model.graph.add_control_edge(model.graph.inputs[0].producer, relu)
    return model


def loaded_ge_model(folder):
    built_ge_model(folder).save(folder / "model.air")
    return gerewrite.load(folder / "model.air")


def deep_copied_model(folder):
    model = build("onnx", lambda x: op.Transpose(x, perm=[1, 0]), "float32[2,4]")
    return copy.deepcopy(model)


MODELS = [onnx_model, built_ge_model, loaded_ge_model, deep_copied_model]


def offered(subject):
    """The names that an editor completes."""
    return [name for name in dir(subject) if not name.startswith("_")]


def subjects_in(model):
    nodes = model.graph.get_all_nodes()
    yield from (model, model.graph, *model.graph.get_all_subgraphs())
    for node in nodes:
        yield from (node, node.attrs, *node.outputs, *node.in_ports)
        if (application := node.portable()) is not None:
            yield application


def arguments_for(subject, name):
    """One tuple for each call of a read that is to be tried."""
    match subject, name:
        case Graph(), "find" | "has":
            return [(op.Transpose,)]
        case Graph(), "find_node_by_name":
            return [(node.name,) for node in subject.get_direct_nodes() if node.name]
        case Graph(), "get_subgraph":
            return [("a",)]
        case Graph(), "sees":
            return [(value,) for value in subject.outputs]
        case Graph(), "value":
            return [(value.name,) for value in subject.inputs]
        case Node(), "is_a":
            return [(op.Transpose,)]
        case Node(), "get_input_desc":
            return [(port.index,) for port in subject.in_ports]
        case Node(), "get_output_desc":
            return [(value.index,) for value in subject.outputs]
        case Attrs(), "get":
            return [(key,) for key in subject]
        case Model(), "to_onnx" if subject.graph.dialect != "onnx":
            return []
        case Application(), "count" | "index":
            return []
    return [()]


def reads_of(model):
    """Everything that the public attributes and calls return."""
    results = []
    for subject in subjects_in(model):
        for name in offered(subject):
            member = getattr(subject, name)
            if not inspect.isroutine(member):
                results.append(member)
            elif name not in EDITS.get(type(subject), "").split():
                results += [member(*arguments) for arguments in arguments_for(subject, name)]
    return results


def attempt(change, *arguments):
    with contextlib.suppress(EditError, ValueError):
        change(*arguments)


def spoil(thing):
    """Change it in place, and all that it holds, wherever it allows that."""
    if isinstance(thing, np.ndarray):
        attempt(thing.setflags, True)
        attempt(thing.fill, 7)
        attempt(setattr, thing, "shape", (1, *thing.shape))
    elif isinstance(thing, Message):
        thing.Clear()
    elif isinstance(thing, TensorDesc | Symbol):
        for name in offered(thing):
            spoil(getattr(thing, name))
        for field in dataclasses.fields(thing) if isinstance(thing, TensorDesc) else ():
            setattr(thing, field.name, None)
    elif isinstance(thing, Attrs):
        spoil(list(thing.values()))
    elif isinstance(thing, Mapping):
        spoil(list(thing.values()))
        attempt(thing.update, {"spoilt": 1})
    elif hasattr(thing, "__iter__") and not isinstance(thing, str | bytes | enum.Flag):
        for item in list(thing):
            spoil(item)
        if hasattr(thing, "clear"):
            attempt(thing.clear)


def saved(model, folder):
    path = folder / ("saved.onnx" if model.graph.dialect == "onnx" else "saved.air")
    model.save(path)
    return path.read_bytes()


@pytest.mark.filterwarnings("ignore:Setting the shape:DeprecationWarning")
@pytest.mark.parametrize("make", MODELS)
def test_changing_what_a_read_returns_leaves_the_model_alone(make, tmp_path):
    model = make(tmp_path)

    def state():
        return saved(model, tmp_path), repr(reads_of(model)), snapshot(model.graph), journal_of(model.graph).revision

    before = state()
    results = reads_of(model)
    for result in results:
        spoil(result)
    assert state() == before


@pytest.mark.parametrize("make", MODELS)
def test_no_other_field_can_be_assigned(make, tmp_path):
    for subject in subjects_in(make(tmp_path)):
        for name in set(offered(subject)) - set(ASSIGNABLE.get(type(subject), "").split()):
            if not inspect.isroutine(getattr(subject, name)):
                with pytest.raises((EditError, AttributeError)):
                    setattr(subject, name, None)


def test_an_attribute_shares_nothing_with_what_it_was_set_to():
    node = build("ge", op.Relu, "float32[2]").graph.find(op.Relu)[0]
    given = {"list": [[1]], "array": np.ones(2), "desc": TensorDesc("f", (2,)), "message": AttrDef(i=1)}
    node.attrs.update(given)
    before = repr(node.attrs)
    spoil(given)
    assert repr(node.attrs) == before


def test_the_dict_that_plain_nodes_share_is_read_only():
    node = model_of("g (float[2] x) => (float[2] y) { y = Relu(x) }").graph.find(op.Relu)[0]
    for shared in (attrs_of(node), input_descs_of(node)):
        with pytest.raises(TypeError, match="share"):
            shared["alpha"] = 2.0


def test_inputs_are_copied_only_after_an_edit():
    graph = build("onnx", lambda x, y: op.Concat(x, x, y, axis=0), "float32[2]", "float32[2]").graph
    x, y = graph.inputs
    node = graph.find(op.Concat)[0]
    assert node.inputs is node.inputs
    with journal_of(graph).trying():
        graph.reconnect(node.in_ports[0], y)
        assert node.inputs == (y, x, y)
        graph.remove_node(node)
        assert node.inputs == (None, None, None)
    assert node.inputs == (x, x, y)


@pytest.mark.parametrize("kind", [Model, Graph, Node, Value, InPort, TensorDesc])
def test_an_editor_offers_only_what_the_reference_documents(kind, tmp_path):
    reference = (ROOT / "docs/api.md").read_text(encoding="utf-8")
    section = reference.partition(f"### `{kind.__name__}`")[2].partition("\n### ")[0]
    subject = next(each for each in (*subjects_in(onnx_model(tmp_path)), TensorDesc()) if isinstance(each, kind))
    assert [name for name in offered(subject) if f"`{name}`" not in section and f"`{name}(" not in section] == []
