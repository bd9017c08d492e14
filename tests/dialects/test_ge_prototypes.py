"""Prototypes of the user's own: headers, msopgen's JSON and a CANN install."""

import json
from pathlib import Path

import numpy as np
import pytest

import gerewrite
from gerewrite import GerewriteWarning, op, rule
from gerewrite.dialects.ge.prototypes import catalog
from helpers import build, ge_message, write

# It has each oddity that published headers are known to have.
HEADER = r"""
#ifndef ACME_OPS_H_
#define ACME_OPS_H_
#define ACME_TYPES {DT_FLOAT, \
    DT_FLOAT16}
namespace ge {
/** 融合算子. Use it as REG_OP(InAComment).INPUT(x, T) shows. */
#ifndef OPS_PROTO_DEF_ACMEBLEND
#define OPS_PROTO_DEF_ACMEBLEND
REG_OP(AcmeBlend)
    .INPUT(left, TesnorType({DT_FLOAT DT_FLOAT16<full-width comma>DI_UINT16}))  // REG_OP(InAnother)
    .INPUT(right, "T")
    /* .INPUT(dropped, "T") */
    .OPTIONAL_INPUT(gate, TensorType({DT_FLOAT, ))
    . REQUIRED_ATTR (width, int)
    .OUTPUT(y, TensorType(ACME_TYPES))
    .ATTR(epsilon, Float, 1e-6f)
    .OUTPUT(spread, TensorType:ALL())
    .DATATYPE(T, Promote({"T1", \
        "T2"}))
    .OP_END_FACTORY_REG(AcmeBlend);
#endif
REG_OP(AcmeLoop)
    .DYNAMIC_INPUT(x, TensorType::ALL())
    .DYNAMIC_OUTPUT(y, TensorType::ALL())
    .GRAPH(body)
    .DYNAMIC_GRAPH(branches)
    .OP_END_FACTORY_REG(AcmeLoop)
REG_OP(AcmeIdle).OP_END_FACTORY_REG(AcmeIdle)
}
#endif
""".replace("<full-width comma>", "\N{FULLWIDTH COMMA}")
MSOPGEN = [
    {
        "op": "AcmeScale",
        "input_desc": [
            {"name": "x", "type": ["fp16", "float"], "format": ["ND", "ND"]},
            {"name": "bias", "param_type": "optional", "type": "half", "format": "ND"},
        ],
        "output_desc": [{"name": "y", "param_type": "required", "type": ["fp16", "float"]}],
        "attr": [
            {"name": "axes", "param_type": "optional", "type": "list_int", "default_value": "[1, 2]"},
            {"name": "factor", "type": "float"},
        ],
    }
]


@pytest.fixture(autouse=True)
def forgotten_afterwards(monkeypatch):
    monkeypatch.delenv("ASCEND_OPP_PATH", raising=False)
    with catalog.scope():
        yield


def declaration(name, body=""):
    return f"REG_OP({name}).INPUT(x, T).OUTPUT(y, T){body}.OP_END_FACTORY_REG({name})\n"


def names(ports):
    return " ".join(port.name + "?" * port.optional + "*" * port.variadic for port in ports)


def saved_node(model, type, folder):
    model.save(folder / "g.air")
    return next(node for node in ge_message(folder / "g.air").graph[0].op if node.type == type)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "gbk"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_a_header_with_typos(tmp_path, encoding, newline):
    path = tmp_path / "算子 ops.H"
    path.write_text(HEADER, encoding=encoding, newline=newline)
    found = gerewrite.load_prototypes(path)
    assert list(found) == ["AcmeBlend", "AcmeLoop", "AcmeIdle"]
    blend = found["AcmeBlend"]
    assert (names(blend.inputs), names(blend.outputs)) == ("left right gate?", "y spread")
    assert (blend.kinds, blend.defaults) == ({"width": "i", "epsilon": "f"}, {"epsilon": 1e-6})
    assert blend.required == ("width",)
    assert names(found["AcmeLoop"].subgraphs) == "body branches*"


@pytest.mark.parametrize(
    ("kind", "text", "expected"),
    [
        ("Int", "-1", -1),
        ("Int", "0x1", 1),
        ("Int", "DT_INT8", 2),
        ("Float", "1E-8", 1e-8),
        ("Float", "3", 3.0),
        ("Bool", "0", False),
        ("String", '","', ","),
        ("String", '"a)//b"', "a)//b"),
        ("Type", "DT_BFLOAT16", np.dtype("bfloat16")),
        ("ListInt", "{}", []),
        ("ListInt", "ge::UNKNOWN_RANK", [-2]),
        ("ListListInt", "{{}, {}}", [[], []]),
        ("ListFloat", "{1.f / 4}", [0.25]),
        ("Tensor", "Tensor()", None),
    ],
)
def test_defaults(tmp_path, kind, text, expected):
    header = write(tmp_path / "a.h", declaration("Acme", f".ATTR(a, {kind}, {text})"))
    default = gerewrite.load_prototypes(header)["Acme"].defaults.get("a")
    assert default == expected
    assert isinstance(default, type(expected))


@pytest.mark.parametrize("fault", [".ATRR(a, Int, 0)", ".INPUT(z, TensorType({DT_FLOAT})", ".ATTR(a, Integer, 0)"])
def test_a_declaration_that_cannot_be_read_is_skipped(tmp_path, fault):
    header = write(tmp_path / "a.h", declaration("Before") + declaration("Broken", fault) + declaration("After"))
    with pytest.warns(GerewriteWarning, match=r"a\.h: line 2: Broken is skipped"):
        assert list(gerewrite.load_prototypes(header)) == ["Before", "After"]


def test_the_json_of_msopgen(tmp_path):
    scale = gerewrite.load_prototypes(write(tmp_path / "op.json", json.dumps(MSOPGEN)))["AcmeScale"]
    assert (names(scale.inputs), scale.defaults, scale.required) == ("x bias?", {"axes": [1, 2]}, ("factor",))


@pytest.mark.parametrize(("text", "cause"), [("int main() {}", "declares no operator"), ("[{", "invalid JSON")])
def test_a_file_without_prototypes(cli, text, cause):
    build("ge", op.Relu, "float32[2]").save("g.air")
    outcome = cli("info", "g.air", "--prototypes", write("ops.h", text))
    assert outcome.status == 2
    assert "ops.h" in outcome.err
    assert cause in outcome.err


def test_an_install_is_found_and_its_vendors_come_first(tmp_path, monkeypatch):
    for folder, default in (("built-in/op_graph/inc", 1), ("vendors/acme/op_proto/inc", 2)):
        (tmp_path / folder).mkdir(parents=True)
        write(tmp_path / folder / "ops.h", declaration("Acme", f".ATTR(a, Int, {default})"))
    monkeypatch.setenv("ASCEND_OPP_PATH", str(tmp_path))
    assert build("ge", op.ge.Acme, "float32[2]").graph.outputs[0].producer.attrs["a"] == 2


def test_a_node_gets_its_ports_and_outputs_from_the_prototype(tmp_path):
    gerewrite.load_prototypes(write(tmp_path / "a.h", HEADER))
    node = saved_node(build("ge", lambda x: op.ge.AcmeBlend(x, x, width=3), "float16[2]"), "AcmeBlend", tmp_path)
    slots = dict(zip(node.attr["_input_name_key"].list.s, node.attr["_input_name_value"].list.i, strict=True))
    assert slots == {b"left": 0, b"right": 1, b"gate": 2}
    assert len(node.output_desc) == 2


def test_without_a_prototype_nothing_is_invented(tmp_path):
    node = saved_node(build("ge", lambda x: op.ge.AcmeBlend(x, x), "float16[2]"), "AcmeBlend", tmp_path)
    assert "_input_name_key" not in node.attr
    assert (node.output_desc[0].dtype, list(node.output_desc[0].shape.dim)) == (0, [-2])


def test_check_holds_a_file_against_the_prototypes_that_are_given(cli):
    build("ge", lambda x: op.ge.AcmeBlend(x, x), "float16[2]").save("g.air")
    assert cli("check", "g.air").status == 0
    outcome = cli("check", "g.air", "--prototypes", write("a.h", HEADER))
    assert outcome.status == 1
    assert "'width' is required" in outcome.out + outcome.err
    assert "left" in cli("info", "g.air", "--graph", "--prototypes", Path("a.h")).out


def test_a_prototype_gives_no_meaning(tmp_path):
    gerewrite.load_prototypes(write(tmp_path / "a.h", declaration("AcmeRelu")))

    @rule(lambda x: op.Relu(x))
    def swap(x):
        return op.ge.AcmeRelu(x)

    (report,) = gerewrite.apply(build("ge", op.Relu, "float32[2]"), [swap], require_verified=False).passes
    assert (report.applied, report.verified) == (1, 0)


@pytest.mark.parametrize(("level", "is_known"), [(0, True), (1, False)])
def test_an_attribute_of_a_later_release_is_harmless_only_at_its_default(tmp_path, level, is_known):
    gerewrite.load_prototypes(write(tmp_path / "a.h", declaration("Relu", ".ATTR(level, Int, 0)")))
    node = build("ge", lambda x: op.ge.Relu(x, level=level), "float32[2]").graph.outputs[0].producer
    assert node.is_a(op.Relu) == is_known
