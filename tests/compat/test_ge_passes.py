"""Passes written against GE's own API: one for each kind of sample that GE ships, and the traps of its matcher."""

import copy
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from ge.es import GraphBuilder
from ge.es.custom import AddCustom
from ge.es.math import GEMM, Add, ConcatV2, Identity, MatMul, TensorMove
from ge.es.nn import BatchMatMulV2, Relu
from ge.graph import DataType, Format, Shape, Tensor, TensorDesc
from ge.passes import DecomposePass, FusionBasePass, PatternFusionPass, PatternMatcherConfigBuilder, can_fuse, pattern

import gerewrite
from gerewrite import op
from gerewrite.ir.internals import graph_attrs_of
from gerewrite.plugins.registry import Registry
from gerewrite.testing import check_pass
from helpers import ROOT, build, ops, write

EXAMPLES = ROOT / "examples/ge_passes"
CLASSES = {each.item.name: each.item.function for each in Registry([EXAMPLES]).hooked if each.item.dialect}
SQUARES = ["float32[2,2]"] * 3


class Forgetful(PatternFusionPass):
    @pattern
    def plain(self, inputs):
        return MatMul(inputs[0], inputs[1], None) + inputs[2]

    @pattern
    def batched(self, inputs):
        return BatchMatMulV2(*inputs[:2]) + inputs[2]

    def replacement(self, inputs):
        return GEMM(*inputs[:3], 1.0, 1.0)


class OnlyTransposes(Forgetful):
    """Right in all but `transpose_x2`."""

    @pattern
    def plain(self, inputs):
        return MatMul(inputs[0], inputs[1], None) + inputs[2]

    def meet_requirements(self, match):
        product = match.get_matched_nodes()[0]
        descs = [node.get_output_desc(0) for node in match.get_matched_nodes()]
        return descs[0].shape == descs[1].shape and -1 not in descs[0].shape and not product.get_attr("transpose_x1")


class Strict(PatternFusionPass):
    def __init__(self):
        super().__init__(PatternMatcherConfigBuilder().enable_const_value_match().enable_ir_attr_match().build())

    @pattern
    def tenths(self, inputs):
        return MatMul(*inputs[:2]) + inputs[0].get_owner_builder().create_const_float([0.1] * 4, [2, 2])

    def replacement(self, inputs):
        return GEMM(*inputs[:2], [[0.1, 0.1], [0.1, 0.1]], 1.0, 1.0)


def is_zero(node):
    return node.type == "Const" and node.get_attr("value").shape == [] and node.get_attr("value").data == 0


class AddZero(PatternFusionPass):
    def patterns(self):
        builder = GraphBuilder()
        yield builder.build_and_reset([builder.create_input(0) + 0.0])

    def meet_requirements(self, match_result, context):
        print("checking", context.get_pass_name())
        return any(map(is_zero, match_result.get_matched_nodes()))

    def replacement(self, match_result):
        builder = GraphBuilder()
        return builder.build_and_reset([builder.create_input(0)])


class CustomZero(PatternFusionPass):
    @pattern
    def copied(self, inputs):
        zero = inputs[0].get_owner_builder().create_scalar_float(0.0)
        return AddCustom(AddCustom(inputs[0], TensorMove(Identity(zero))), inputs[1])

    def replacement(self, inputs):
        return AddCustom(*inputs[:2])


class ToNhwc(FusionBasePass):
    """Drops the Transposes after a convolution, and leaves its descs as they were."""

    def run(self, graph, context):
        for node in graph.get_direct_nodes():
            if node.type == "Conv2D":
                node.set_attr("data_format", "NHWC")
            elif node.type == "Transpose":
                (source, port), (perm, _) = (node.get_in_data_nodes_and_port_indexes(k) for k in (0, 1))
                for reader, index in node.get_out_data_nodes_and_port_indexes(0):
                    graph.remove_edge(node, 0, reader, index)
                    graph.add_data_edge(source, port, reader, index)
                graph.remove_node(node)
                graph.remove_node(perm)
        return True


def linear(x, w, c, **attrs):
    return op.ge.MatMul(x, w, **attrs) + c


def applied(cls, function, *types, **keywords):
    model = build("ge", function, *types)
    (entry,) = gerewrite.apply(model, cls, **keywords).passes
    return ops(model), entry.verified, entry.unverified


def test_each_kind_of_sample():
    assert applied(Forgetful, lambda x, w, c: op.ge.BatchMatMulV2(linear(x, w, c), w) + c, *SQUARES) == (
        ["GEMM"] * 2,
        2,
        0,
    )
    assert applied(CLASSES["MatMulAddToGemm"], lambda *xs: linear(*xs, transpose_x2=True), *SQUARES) == (["GEMM"], 1, 0)
    tenths = np.full((2, 2), 0.1, "f")
    assert applied(Strict, lambda x, w, _: linear(x, w, tenths), *SQUARES) == (["GEMM"], 1, 0)
    assert (
        applied(Strict, lambda x, w, _: (linear(x, w, tenths * 2), linear(x, w, tenths, transpose_x1=True)), *SQUARES)[
            1
        ]
        == 0
    )
    assert applied(AddZero, lambda x: op.Tanh(x + 0) + 1, "float32[N]") == (["Tanh", "Add"], 1, 0)
    custom = op.ge.AddCustom
    doubled = applied(
        CustomZero,
        lambda x: custom(custom(x, op.ge.TensorMove(op.Identity(x.graph.add_const(0.0)))), x),
        "float32[2]",
        require_verified=False,
    )
    assert doubled == (["AddCustom"], 0, 1)
    grouped = applied(
        CLASSES["UngroupConv"],
        lambda x: op.Conv(x, np.arange(32, dtype="f").reshape(4, 2, 2, 2), np.ones(4, "f"), group=2),
        "float32[1,4,5,5]",
    )
    assert grouped == (["Split"] * 3 + ["Conv2D"] * 2 + ["Concat"], 1, 0)
    moved = applied(CLASSES["ReluBeforeConcat"], lambda x, y: op.Relu(op.ge.ConcatV2(x, y, np.array(1))), *SQUARES[:2])
    assert moved == (["Relu", "Relu", "ConcatV2"], 1, 0)


def test_a_pass_is_held_to_values_unless_told_otherwise():
    def graph(x):
        y = op.Transpose(op.Conv(x, np.ones((3, 3, 1, 1), "f")), perm=[0, 2, 3, 1])
        return op.Transpose(op.Softmax(y, axis=-1), perm=[0, 3, 1, 2])

    with pytest.raises(gerewrite.PassError, match="changed the values"):
        applied(ToNhwc, graph, "float32[1,3,4,4]")
    assert applied(ToNhwc, graph, "float32[1,3,4,4]", preserves="signature")[0] == ["Conv2D", "SoftmaxV2"]


def test_a_forgotten_transpose_is_refused_and_found():
    with pytest.raises(gerewrite.PassError, match=r"'Forgetful'.* changed the values"):
        applied(Forgetful, lambda *xs: linear(*xs, transpose_x2=True), *SQUARES)
    for seed in range(3):
        with pytest.raises(AssertionError, match=r"transpose_x2=(True|1)"):
            check_pass(OnlyTransposes, seed=seed)


@pytest.mark.parametrize("cls", [*CLASSES.values(), AddZero])
def test_sound_classes_pass(cls):
    check_pass(cls, firings=40, seed=0)


def test_the_fixtures_take_a_class(rewrites, declines):
    rewrites(AddZero, lambda b: op.Tanh(b.input("x", "float32[2]") + 0), lambda b: op.Tanh(b.input("x", "float32[2]")))
    declines(AddZero, lambda b: op.Tanh(0 + b.input("x", "float32[2]")), because="swapped")


class Dynamic(PatternFusionPass):
    @pattern
    def joined(self, inputs):
        return Relu(ConcatV2(inputs[:2], 1, N=2))


class Raising(Forgetful):
    patterns = lambda self: Forgetful().patterns()  # noqa: E731

    def meet_requirements(self, match):
        return match.get_matched_nodes()[0].get_attr("missing")


class NoPatterns(PatternFusionPass):
    def patterns(self):
        return [1 / 0]


@pytest.mark.filterwarnings("ignore::gerewrite.GerewriteWarning")
@pytest.mark.parametrize(
    ("cls", "function", "trap"),
    [
        (Forgetful, lambda x, w, c: c + op.ge.MatMul(x, w), "operands of Add 'Add' are swapped"),
        (Forgetful, lambda x, w, c: x @ w + c, "MatMul never matches MatMulV2"),
        (Forgetful, lambda x, w, c: op.ge.MatMul(x, w, np.ones(2, "f")) + c, "such as a bias"),
        (AddZero, lambda x, y, _: (x + (zero := x.graph.add_const(0.0)), y * zero), "shared Const"),
        (Dynamic, lambda x, y, _: op.Relu(op.ge.ConcatV2(x, y, np.array(1))), "ConcatV2 has a dynamic input"),
        (Raising, linear, "no attribute 'missing'; GE swallows"),
        (NoPatterns, linear, "ZeroDivisionError: division by zero; GE swallows"),
    ],
)
def test_explain_names_the_trap(cls, function, trap):
    assert trap in str(gerewrite.explain(build("ge", function, *SQUARES), cls))
    assert applied(cls, function, *SQUARES)[1:] == (0, 0)


def test_there_is_no_fixpoint_but_new_nodes_join_the_sweep():
    class Twice(PatternFusionPass):
        @pattern
        def first(self, inputs):
            return Relu(Relu(inputs[0]))

        @pattern
        def second(self, inputs):
            return Identity(inputs[0])

        def replacement(self, inputs, match):
            return Relu(inputs[0]) if "first" in match.get_pattern_graph_name() else inputs[0]

    class Again(DecomposePass):
        op_types = ("Add",)

        def replacement(self, inputs):
            return Add(inputs[1], inputs[0])

    class Forever(Again, PatternFusionPass):
        @pattern
        def same(self, inputs):
            return inputs[0] + inputs[1]

    assert applied(Twice, lambda x: op.Relu(op.Identity(op.Relu(op.Relu(op.Relu(x))))), "float32[2]")[0] == ["Relu"] * 2
    assert applied(Again, op.Add, *SQUARES[:2])[1] == 1
    with pytest.raises(gerewrite.PassError, match="keeps matching its own result"):
        applied(Forever, op.Add, *SQUARES[:2])


@pytest.mark.parametrize(
    ("result", "fails"), [(None, False), (0, False), (1343242304, False), (1, True), (False, True), ("ok", True)]
)
def test_what_run_returns(result, fails):
    class Returning(FusionBasePass):
        def run(self, graph, context):
            graph.set_attr("seen", 1)
            context.set_error_message("because")
            return result

    model = build("ge", op.Abs, "float32[2]")
    with pytest.warns(gerewrite.GerewriteWarning, match="because") if fails else np.errstate():
        assert gerewrite.apply(model, Returning, on_error="skip").passes[0].undone == fails
    assert bool(graph_attrs_of(model.graph)) != fails


def test_the_small_print_of_the_api():
    builder = GraphBuilder("g")
    x = builder.create_input(0, data_type=DataType.DT_FLOAT16, shape=[-1, 2], format=Format.FORMAT_NC)
    y = 1 - (2.5 + x)
    graph = builder.build_and_reset([y])
    add, sub = (node for node in graph.get_all_nodes() if node.type in ("Add", "Sub"))
    assert [node.get_in_data_nodes_and_port_indexes(0)[0].type for node in (add, sub)] == ["Data", "Const"]
    one = sub.get_in_data_nodes_and_port_indexes(0)[0].get_attr("value")
    assert (one.data, one.data_type, one.shape.get_shape_size()) == (1, DataType.DT_INT64, 0)
    assert (add.get_input_desc(0).shape, add.get_input_desc(0).format) == ([-1, 2], Format.FORMAT_NC)
    add.set_input_attr("note", 0, [1, 2])
    add.set_attr("t", Tensor([1, 2, 3, 4], shape=[2, 2]))
    assert (add.get_input_attr("note", 0), add.get_attr("t").data) == ([1, 2], [[1, 2], [3, 4]])
    assert graph.find_node_by_name(add.name) != add
    assert (can_fuse([add, sub]).ok, can_fuse([]).ok, Shape([-2]).is_unknown_shape()) == (True, False, True)
    for error, call in [
        (RuntimeError, lambda: add.get_attr("missing")),
        (RuntimeError, lambda: copy.copy(TensorDesc())),
        (RuntimeError, lambda: builder.create_input(1)),
        (RuntimeError, lambda: graph.add_data_edge(add, 0, sub, 0)),
        (TypeError, lambda: graph.remove_node("add")),
        (ValueError, lambda: add.set_attr("nested", [[1]])),
        (ValueError, lambda: GraphBuilder().create_input(0) + GraphBuilder().create_input(0)),
        (TypeError, lambda: type("Bad", (PatternFusionPass,), {"run": lambda self, graph, context: 0})),
    ]:
        with pytest.raises(error):
            call()


def test_loading_by_flag_and_by_variable(cli, monkeypatch):
    build("ge", linear, *SQUARES).save("m.air")
    build("onnx", op.Abs, "float32[2]").save("m.onnx")
    command = "apply", "m.air", "--pass", "MatMulAddToGemm", "-o", "out.air", "--json"
    (entry,) = cli(*command, "--plugin", EXAMPLES / "products.py").json["passes"]
    assert (entry["stage"], entry["matched"], entry["verified"]) == ("after_infer_shape", 1, 1)
    monkeypatch.setenv("ASCEND_GE_PY_PASS_PATH", f"{EXAMPLES}:{EXAMPLES / 'products.py'}")
    assert cli(*command, "--preserves", "structure").json["passes"][0]["preserves"] == "structure"
    listed = [each["name"] for each in cli("passes", "--json").json["passes"] if each["name"] in CLASSES]
    assert listed == ["ReluBeforeConcat", "MatMulAddToGemm", "UngroupConv"]
    assert cli("optimize", "m.air", "-o", "out.air", "--json").json["ops_after"] == {"GEMM": 1}
    assert "is left out" in cli("optimize", "m.onnx", "-o", "out.onnx").err
    outcome = cli("apply", "m.onnx", "--pass", "UngroupConv", "-o", "no.onnx")
    assert (outcome.status, "--dialect ge" in outcome.err) == (2, True)
    monkeypatch.setenv("ASCEND_GE_PY_PASS_PATH", "nowhere")
    assert cli("passes").status == 2


@pytest.mark.slow
def test_a_real_ge_is_never_hidden(tmp_path):
    write(tmp_path / "ge.py", "REAL = True")
    code = f"""
import ge, gerewrite, sys
from gerewrite import op
graph = gerewrite.Graph("g", dialect="ge")
x = graph.add_input("x", "float32[2,2]")
model = gerewrite.Model(graph.set_outputs([op.ge.MatMul(x, x) + x]))
assert gerewrite.apply(model, "MatMulAddToGemm", plugins=[{str(EXAMPLES)!r}]).passes[0].applied
assert sys.modules["ge"].REAL and "ge.passes" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True)
    assert subprocess.run([sys.executable, "-c", "import gerewrite.compat.passes, ge"], capture_output=True).returncode


def test_networks_convert_to_ge(cli, minilm):
    resnet = Path(onnx.__file__).parent / "backend/test/data/light/light_resnet50.onnx"
    for path, expected in (
        (minilm, {"BatchMatMulV2": 48, "SoftmaxV2": 6, "ConcatD": 24}),
        (resnet, {"Conv2D": 53, "BatchNorm": 53, "MatMulV2": 1}),
    ):
        assert cli("convert", path, "m.air", "--dialect", "ge").status == cli("check", "m.air").status == 0
        assert expected.items() <= cli("info", "m.air", "--json").json["ops"].items()
        assert cli("diff", path, "m.air", "--values").out == "equal on the samples\n"


def test_operators_without_a_mapping_are_all_listed(cli):
    write(
        "m.onnxtxt",
        '<ir_version: 8, opset_import: ["" : 17]> g (float[2] x) => (float[2] y)'
        "{ a = Sinh(x) b = Sinh(a) n = Cosh(b) y = Cast<to=1>(n) }",
    )
    outcome = cli("convert", "m.onnxtxt", "m.air", "--dialect", "ge")
    assert (outcome.status, Path("m.air").exists()) == (2, False)
    assert "Cosh (1 node)" in outcome.err
    assert "Sinh (2 nodes)" in outcome.err


def test_what_converts_of_the_suite_of_onnx_keeps_its_outputs(onnx_suite):
    from gerewrite.transforms.translation import translate

    wrong, compared = {}, 0
    # Before 1.24, ONNX expects other values of these than onnxruntime and its own later releases give.
    is_old = tuple(map(int, onnx.__version__.split(".")[:2])) < (1, 24)
    mistaken = [f"test_resize_downsample_scales_{mode}_align_corners" for mode in ("cubic", "linear") if is_old]
    for case in onnx_suite[::2]:
        if case.name in mistaken:
            continue
        inputs, expected = case.data_sets[0]
        if "expanded" in case.name or not all(
            isinstance(each, np.ndarray | np.generic) for each in (*inputs, *expected)
        ):
            continue
        try:
            graph = translate(gerewrite.load(case.model).graph, "ge")
            actual = gerewrite.evaluate(
                graph, {value.name: array for value, array in zip(graph.inputs, inputs, strict=True)}
            )
        except (gerewrite.WriteError, gerewrite.EvaluationError):
            continue
        compared += 1
        if gerewrite.check(graph) or not all(
            a.shape == b.shape and np.allclose(a, b, case.rtol, case.atol, equal_nan=True)
            for a, b in zip(actual, expected, strict=True)
            if b.dtype != object
        ):
            wrong[case.name] = gerewrite.check(graph)
    assert wrong == {}
    assert compared > 200
