"""What inference states of onnxruntime's own operators is what onnxruntime gives."""

import re

import numpy as np
import onnx
import pytest

import gerewrite
from gerewrite.dialects.onnx import contrib_types
from gerewrite.ir.dims import format_shape, is_unknown, substitute
from gerewrite.ir.internals import facts_of, type_fault_of
from gerewrite.ops.declaration import NATIVES
from helpers import model_of, ops, parse
from runtime_process import FUZZ, Runtime

CONTRIB = ', "com.microsoft" : 1'
DTYPES = {"f": "float32", "h": "float16", "u": "uint8", "s": "int8", "i": "int32", "l": "int64", "b": "bool"}
# A scale and a zero point.
Q = "f[] u[]"
GQA = "GroupQueryAttention<num_heads=4, kv_num_heads=2>"
NBITS = "MatMulNBits<K=16, N=3, bits=4, block_size=16>"
POOL = "QLinearAveragePool<kernel_shape=[2,2], strides=[2,2]"

# The operator, its operands and its results. An operand is a letter of DTYPES and a shape, or - if it is left out.
# Its elements are 1, or the size after `=`. A result of - is not asked for.
CASES = [
    ("Gelu", "f[B,S]", "f[B,S]"),
    ("FastGelu", "f[B,S,4] f[4]", "f[B,S,4]"),
    ("BiasGelu", "f[B,4] f[4]", "f[B,4]"),
    ("QuickGelu<alpha=1.0>", "h[B,S]", "h[B,S]"),
    ("RotaryEmbedding", "f[B,2,S,4] l[B,S] f[9,2] f[9,2]", "f[B,2,S,4]"),
    ("RotaryEmbedding<num_heads=2, rotary_embedding_dim=2>", "f[B,S,8] l[B,S] f[9,1] f[9,1]", "f[B,S,8]"),
    (".SimplifiedLayerNormalization<axis=-1>", "f[B,S,4] f[4]", "f[B,S,4]"),
    (".LayerNormalization<axis=-1>", "h[B,S,4] h[4] h[4]", "h[B,S,4]"),
    ("SkipLayerNormalization", "f[B,S,4] f[1,S,4] f[4] f[4]", "f[B,S,4] - - f[B,S,4]"),
    ("SkipSimplifiedLayerNormalization", "h[B,S,4] h[B,S,4] h[4]", "h[B,S,4] - - h[B,S,4]"),
    ("EmbedLayerNormalization", "i[B,S] i[B,S] f[5,4] f[9,4] f[2,4] f[4] f[4] i[B,S]", "f[B,S,4] i[B] f[B,S,4]"),
    (NBITS, "f[B,S,16] u[3,1,8] f[3]", "f[B,S,3]"),
    (NBITS, "h[S,16] u[3,1,8] h[3] - - h[3]", "h[S,3]"),
    (NBITS, "f[16] u[3,1,8] f[3]", "f[3]"),
    ("MatMulBnb4<K=16, N=3, block_size=16, quant_type=1>", "f[B,S,16] u[24] f[3]", "f[B,S,3]"),
    ("DynamicQuantizeMatMul", "f[B,S,4] s[4,3] f[]", "f[B,S,3]"),
    ("MatMulIntegerToFloat", "u[B,S,4] s[4,3] f[] f[3]", "f[B,S,3]"),
    ("FusedMatMul<transB=1>", "f[B,S,4] f[B,5,4]", "f[B,S,5]"),
    ("FusedMatMul<transA=1>", "f[B,4,S] f[4,5]", "f[B,S,5]"),
    ("FusedMatMul<transBatchA=1>", "f[S,B,2,4] f[B,2,4,5]", "f[B,2,S,5]"),
    ("FusedMatMul<transBatchB=1, transB=1>", "f[B,2,5,4] f[S,B,2,4]", "f[B,2,5,S]"),
    ("FusedMatMul<transA=1>", "f[4] f[4,5]", "f[...]"),
    ('FusedGemm<activation="Relu", transB=1>', "f[B,4] f[3,4] f[3]", "f[B,3]"),
    ("QGemm<transA=1>", f"u[4,B] {Q} u[4,3] {Q}", "f[B,3]"),
    ("QGemm", f"u[B,4] {Q} u[4,3] {Q} - {Q}", "u[B,3]"),
    ('FusedConv<activation="Relu", pads=[1,1,1,1], strides=[1,2]>', "f[B,2,S,8] f[3,2,3,3]", "f[B,3,S,4]"),
    ("Attention<num_heads=2>", "f[B,S,5] f[5,12] f[12]", "f[B,S,4]"),
    ("Attention<num_heads=2, qkv_hidden_sizes=[4,4,6]>", "f[B,S,5] f[5,14] f[14]", "f[B,S,6]"),
    ("Attention<num_heads=2>", "f[B,S,4] f[4,12] f[12] - f[2,B,2,3,2]", "f[B,S,4] f[...]"),
    ("QAttention<num_heads=2>", "u[B,S,4] u[4,12] f[12] f[] f[]", "f[B,S,4]"),
    ("MultiHeadAttention<num_heads=2>", "f[B,S,4] f[B,5,4] f[B,5,6]", "f[B,S,6]"),
    ("MultiHeadAttention<num_heads=2>", "f[B,S,4] f[B,2,5,2] f[B,2,5,2]", "f[B,S,4]"),
    (
        "MultiHeadAttention<num_heads=2>",
        "f[B,S,4] f[B,S,4] f[B,S,4] - - - f[B,2,3,2] f[B,2,3,2]",
        "f[B,S,4] f[B,2,?,?] f[B,2,?,?]",
    ),
    (GQA, "f[B,S,32] f[B,S,16] f[B,S,16] f[B,2,0,8] f[B,2,0,8] i[B]=S-1 i[]=S", "f[B,S,32] f[B,2,?,8] f[B,2,?,8]"),
    (GQA, "f[B,1,64] - - f[B,2,S,8] f[B,2,S,8] i[B]=S i[]=S+1", "f[B,1,32] f[B,2,?,8] f[B,2,?,8]"),
    ("QuantizeLinear", "f[B,S] f[] s[]", "s[B,S]"),
    ("DequantizeLinear", f"u[B,S] {Q}", "f[B,S]"),
    ("GatherBlockQuantized<block_size=16>", "u[5,8] l[B,S] f[5,1]", "f[B,S,16]"),
    ("GatherBlockQuantized<block_size=16, bits=8>", "u[5,16] l[S] h[5,1]", "h[S,16]"),
    ("QLinearSigmoid", f"u[B,S] {Q} {Q}", "u[B,S]"),
    ("QLinearLeakyRelu<alpha=0.5>", f"u[B,S] {Q} {Q}", "u[B,S]"),
    ("QLinearSoftmax<opset=13>", f"u[B,4] {Q} {Q}", "u[B,4]"),
    ("QLinearAdd", f"u[B,1] {Q} u[S] {Q} {Q}", "u[B,S]"),
    ("QLinearMul", f"u[4] {Q} u[B,S,4] {Q} {Q}", "u[B,S,4]"),
    ("QLinearWhere", f"b[B,1] u[S] {Q} u[1] {Q} {Q}", "u[B,S]"),
    ("QLinearConcat<axis=-1>", f"{Q} u[B,S] {Q} u[B,2] {Q}", "u[B,S+2]"),
    ("QLinearGlobalAveragePool", f"u[B,3,S,4] {Q} {Q}", "u[B,3,1,1]"),
    ("QLinearGlobalAveragePool<channels_last=1>", f"u[B,3,S,4] {Q} {Q}", "u[B,1,1,4]"),
    (f"{POOL}>", f"u[B,3,5,4] {Q} {Q}", "u[B,3,2,2]"),
    (f"{POOL}, channels_last=1>", f"u[B,3,5,4] {Q} {Q}", "u[?,?,?,?]"),
    (
        'DynamicQuantizeLSTM<hidden_size=3, direction="bidirectional">',
        "f[S,B,4] u[2,4,12] u[2,3,12] - - - - - f[2] u[2] f[2] u[2]",
        "f[S,2,B,3] f[2,B,3] f[2,B,3]",
    ),
]


@pytest.fixture(scope="module")
def runtime():
    with Runtime() as runtime:
        yield runtime


def model_with(operator, operands, results):
    """A model of one node. An operator that starts with a dot is in the standard's domain."""
    inputs = ["" if operand == "-" else f"x{port}" for port, operand in enumerate(operands.split())]
    outputs = ["" if result == "-" else f"y{port}" for port, result in enumerate(results.split())]
    name = operator[1:] if operator.startswith(".") else f"com.microsoft.{operator}"
    model = parse(f"g () => () {{ y = {name}() }}", opset=16, imports=CONTRIB)
    model.graph.node[0].input[:] = inputs
    model.graph.node[0].output[:] = outputs
    for name, (dtype, shape, _) in described(operands).items():
        code = onnx.helper.np_dtype_to_tensor_dtype(dtype)
        model.graph.input.append(onnx.helper.make_tensor_value_info(name, code, shape))
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in outputs if name)
    return model


def described(operands):
    """The dtype, the shape and the element of each operand, by name."""
    found = {}
    for port, operand in enumerate(operands.split()):
        if match := re.fullmatch(r"(\w)\[(.*)\](?:=(.*))?", operand):
            shape = [int(dim) if dim.isdigit() else dim for dim in match[2].split(",") if dim]
            found[f"x{port}"] = np.dtype(DTYPES[match[1]]), shape, match[3] or "1"
    return found


def feeds_for(operands, sizes):
    return {
        name: np.full([sizes.get(dim, dim) for dim in shape], eval(element, dict(sizes)), dtype)
        for name, (dtype, shape, element) in described(operands).items()
    }


def test_every_operator_has_a_case():
    tested = {re.match(r"\.?(\w+)", operator)[1] for operator, _, _ in CASES}
    assert tested == {
        name for (_, name), each in NATIVES.items() if each.infer and each.infer.__module__ == contrib_types.__name__
    }


@pytest.mark.parametrize(("operator", "operands", "results"), CASES)
def test_the_types_are_stated_and_true(operator, operands, results, runtime):
    model = model_with(operator, operands, results)
    values = gerewrite.load(model).graph.outputs
    expected = [DTYPES[result[0]] + result[1:] for result in results.split() if result != "-"]
    assert [str(facts_of(value)).replace(" ", "") for value in values] == expected
    # Without shapes the kernel decides, and not the inference that the runtime does when it loads a model.
    for info in model.graph.input:
        if any(dim.dim_param for dim in info.type.tensor_type.shape.dim):
            info.type.tensor_type.ClearField("shape")
    # An empty tensor crashes some of these kernels, and a new process takes seconds: only the long run tries one.
    empty = [(0, 3), (2, 0), (0, 0)] if FUZZ > 1 else []
    for batch, length in [(2, 3), (1, 1), *empty]:
        sizes = {"B": batch, "S": length}
        arrays = runtime.run(model, feeds_for(operands, sizes))
        if arrays is None:
            assert 0 in sizes.values(), runtime.failure
            continue
        for value, array in zip(values, arrays, strict=True):
            assert value.dtype == array.dtype
            for dim, size in zip(array.shape if value.shape is None else value.shape, array.shape, strict=True):
                assert is_unknown(dim) or substitute(dim, sizes) == size, (sizes, value.shape, array.shape)


def test_a_table_of_four_bit_numbers_is_not_unpacked(runtime):
    model = parse(
        "g (int64[S] x, float[5,1] scales) => (float y) {"
        "y = com.microsoft.GatherBlockQuantized<block_size=16>(table, x, scales) }",
        opset=21,
        ir=10,
        imports=CONTRIB,
    )
    model.graph.output[0].ClearField("type")
    model.graph.initializer.append(onnx.helper.make_tensor("table", onnx.TensorProto.UINT4, [5, 16], [1] * 80))
    assert format_shape(gerewrite.load(model).graph.outputs[0].shape) == "[S,16]"
    assert runtime.run(model, {"x": np.int64([1, 2]), "scales": np.ones((5, 1), "f")})[0].shape == (2, 16)


@pytest.mark.parametrize(
    ("operator", "operands"),
    [
        ("MatMulNBits<K=16, N=3, bits=4, block_size=16, novel=1>", "f[B,16] u[3,1,8] f[3]"),
        ("MatMulNBits<K=16>", "f[B,16] u[3,1,8] f[3]"),
        ('MatMulNBits<K=16, N="three">', "f[B,16] u[3,1,8] f[3]"),
        ("FusedMatMul", "f[B,4] f[5,3]"),
        ("GroupQueryAttention<num_heads=0, kv_num_heads=0>", "f[B,S,8]"),
        ("QLinearConcat<axis=0>", "f[]"),
    ],
)
def test_a_node_that_is_not_understood_has_no_shape_and_no_fault(operator, operands):
    (value,) = gerewrite.load(model_with(operator, operands, "f[]")).graph.outputs
    assert (value.shape, type_fault_of(value.producer)) == (None, None)


def test_a_normalization_behind_four_bit_weights_is_fused():
    text = """g (float[B,S,16] x) => (float[B,S,2] y)
        <uint8[2,1,8] w = {1,2,3,4,5,6,7,8,9,10,11,12,13,14,15,16}, float[2] scales = {0.5,0.25},
         float two = {2}, float epsilon = {0.00001}, int64[1] last = {-1}> {
        h = com.microsoft.MatMulNBits<K=16, N=2, bits=4, block_size=16>(x, w, scales)
        square = Pow(h, two)  mean = ReduceMean(square, last)  shifted = Add(mean, epsilon)
        root = Sqrt(shifted)  y = Div(h, root) }"""
    model = model_of(text, opset=23, ir=10, imports=CONTRIB)
    report = gerewrite.optimize(model)
    assert (ops(model), report.assumptions) == (["MatMulNBits", "RMSNormalization"], [])
