"""All that follows from an operator's declaration, for our operators and for a plugin's."""

import itertools
import random
import sys

import numpy as np
import onnx
import pytest

import gerewrite
from gerewrite import PassError, Trait, custom_op, op, rule
from gerewrite.dialects.onnx import spellings
from gerewrite.dialects.onnx.schemas import schema_of
from gerewrite.errors import EvaluationError, SpellingError
from gerewrite.ir.desc import Facts
from gerewrite.ir.internals import definition_of
from gerewrite.ops import OPERATORS
from gerewrite.ops.declaration import NATIVES, ONNX, declare
from gerewrite.ops.portable import REQUIRED, Derived
from gerewrite.ops.sites import Unbuildable
from gerewrite.testing import check_pass, generators
from gerewrite.testing.choices import Choices, seeded
from helpers import build, model_of, ops, run, write
from operator_cases import untruth

STANDARD = [name for name, each in OPERATORS.items() if each.in_onnx]
# Attributes and ports of the standard that a declaration leaves out. A node that uses them is no instance.
UNDECLARED = {
    "Attention": {"softmax_precision", "qk_matmul_output_mode"},
    "Cast": {"saturate", "round_mode"},
    "MaxPool": {"storage_order"},
    "Pad": {"axes"},
}


@pytest.mark.parametrize("name", STANDARD)
def test_a_declaration_agrees_with_onnxs_schema(name):
    declared = OPERATORS[name]
    schema = schema_of(name, "", 23) or schema_of(name, "", onnx.defs.onnx_opset_version())
    ports, further = schema.ports[: len(declared.ports)], schema.ports[len(declared.ports) :]
    assert [port[1:3] for port in declared.ports] == [port[1:3] for port in ports], "optional or variadic"
    assert declared.defaults.keys() == {*schema.kinds, *(port.name for port in further)} - UNDECLARED.get(name, set())
    for key, default in declared.defaults.items():
        assert default is REQUIRED or key not in schema.required
        if key in schema.defaults and not isinstance(default, Derived):
            assert default == pytest.approx(schema.defaults[key]), key
    for port, (_, dtypes) in zip(declared.ports, schema.input_types, strict=False):
        assert port.dtype is None or port.dtype in dtypes
    assert schema.min_outputs == sum(not port.optional for port in declared.outputs)
    assert len(declared.outputs) <= schema.max_outputs


def grown_calls(operator):
    """Calls of the operator on inputs and constants, as the test kit grows them from its declaration."""
    opset, rng = max(23, first_opset(operator.name)), random.Random(0)
    generate = generators.from_operators([operator], ["onnx"], opset)
    for _ in range(60):
        try:
            nodes = generate(Choices(seeded(rng), {"operators": 0})).graph.find(operator)
        except Unbuildable:
            continue
        for node in nodes:
            call = node.portable(operator)
            operands = [value for value in call.inputs if value is not None]
            is_plain = all(value.is_const or value.producer.type == "Data" for value in operands)
            if is_plain and all(value.shape is not None and 0 not in value.shape for value in operands):
                yield call, len(node.outputs), opset


def written_anew(call, outputs, dialect, opset):
    """A model of nothing but the call, and inputs for it. Each symbolic dim becomes 2."""
    graph, feeds, operands = gerewrite.Graph("g", dialect, opset=opset), {}, []
    for port, value in enumerate(call.inputs):
        if value is None or value.is_const:
            operands.append(value and graph.add_const(value.const))
            continue
        shape = [dim if isinstance(dim, int) else 2 for dim in value.shape]
        # An integer may be an index, so it comes out as 0.
        feeds[f"x{port}"] = np.random.default_rng(port).uniform(0.1, 0.9, shape).astype(value.dtype)
        operands.append(graph.add_input(f"x{port}", gerewrite.TensorDesc(value.dtype, shape)))
    results = call.op(*operands, **call.attrs, **call.op.asking_for(outputs))
    return gerewrite.Model(graph.set_outputs(results if isinstance(results, tuple) else [results])), feeds


def hold_against_the_runtime(operator):
    """Its inferred types are true, and it gives the same numbers wherever else it can be written."""
    compared = 0
    for call, outputs, opset in grown_calls(operator):
        model, feeds = written_anew(call, outputs, "onnx", opset)
        try:
            expected = gerewrite.evaluate(model, feeds)
        except EvaluationError:
            # The kit may give a Pad more to reflect than there is.
            continue
        for value, result in zip(model.graph.outputs, expected, strict=True):
            assert untruth(value, result, {}) is None
        # GE's graphs run as ONNX, and runtimes lack some of its kernels for integers.
        in_ge = [("ge", None)] if expected[0].dtype.kind == "f" else []
        for target in [("onnx", 9), ("onnx", 17), *in_ge]:
            try:
                other, _ = written_anew(call, outputs, *target)
            except SpellingError:
                continue
            for ours, theirs in zip(gerewrite.evaluate(other, feeds), expected, strict=True):
                tolerance = 2e-2 if theirs.dtype == np.float16 else 1e-4
                np.testing.assert_allclose(ours, theirs, rtol=tolerance, atol=tolerance, err_msg=str(other.graph))
        if (compared := compared + 1) == 4:
            break
    assert compared, "the test kit builds no graph with it that runs"


@pytest.mark.parametrize("name", sorted(OPERATORS.keys() - {"Const", "Data"}))
def test_every_operator_is_tested_from_its_declaration(name):
    hold_against_the_runtime(OPERATORS[name])


def first_opset(name):
    return next((opset for opset in range(1, onnx.defs.onnx_opset_version() + 1) if schema_of(name, "", opset)), 1)


@pytest.mark.parametrize(
    ("operator", "pattern"),
    [
        (op.Trilu, lambda x, k=None, **attrs: op.Trilu(x, k, **attrs)),
        (op.Resize, lambda x, scales=None, sizes=None, **attrs: op.Resize(x, None, scales, sizes, **attrs)),
        (op.RotaryEmbedding, lambda x, cos, sin, ids=None, **attrs: op.RotaryEmbedding(x, cos, sin, ids, **attrs)),
    ],
)
def test_check_pass_refutes_a_wrong_rule_on_a_new_operator(operator, pattern):
    with pytest.raises(AssertionError, match=rf"(?s)The graph.* = {operator.name}\("):
        check_pass(rule(pattern)(lambda x: -x), dialects="onnx", opset=23, seed=0)


@pytest.mark.parametrize(("is_flat", "has_ids", "interleaved"), list(itertools.product((0, 1), repeat=3)))
def test_the_body_of_rotary_embedding_computes_what_the_runtime_does(is_flat, has_ids, interleaved):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(2, 3, 12) if is_flat else (2, 2, 3, 6)).astype("f")
    cos, sin = rng.normal(size=(2, 5, 2) if has_ids else (2, 2, 3, 2)).astype("f")
    ids = rng.integers(0, 5, (2, 3)) if has_ids else None

    def rotate(x):
        return op.RotaryEmbedding(x, cos, sin, ids, interleaved=interleaved, num_heads=2, rotary_embedding_dim=4)

    native, spelled_out = (build("onnx", rotate, f"float32{list(x.shape)}", opset=opset) for opset in (23, 17))
    assert (ops(native), "RotaryEmbedding" in ops(spelled_out)) == (["RotaryEmbedding"], False)
    np.testing.assert_allclose(run(spelled_out, x0=x), run(native, x0=x), atol=1e-6)


@pytest.mark.parametrize(("is_flat", "mask_dtype", "is_causal"), list(itertools.product((0, 1), "f?", (0, 1))))
def test_the_body_of_attention_computes_what_the_runtime_does(is_flat, mask_dtype, is_causal):
    rng = np.random.default_rng(0)
    q = rng.normal(size=(2, 3, 8) if is_flat else (2, 4, 3, 2)).astype("f")
    k, v = rng.normal(size=(2, 2, 3, 4) if is_flat else (2, 2, 2, 3, 2)).astype("f")
    past = rng.normal(size=(2, 2, 2, 1, 2)).astype("f")
    seen = np.array([[1, 1, 0, 1], [0, 0, 0, 0], [0, 1, 1, 1]], bool)
    mask = seen if mask_dtype == "?" else np.where(seen, rng.normal(size=(3, 4)), -np.inf).astype("f")
    heads = {"q_num_heads": 4, "kv_num_heads": 2} if is_flat else {}

    def attend(q):
        return op.Attention(q, k, v, mask, *past, is_causal=is_causal, softcap=2.0, outputs=3, **heads)

    native, spelled_out = (build("onnx", attend, f"float32{list(q.shape)}", opset=opset) for opset in (23, 17))
    assert (ops(native), "Attention" in ops(spelled_out)) == (["Attention"], False)
    for ours, theirs in zip(run(spelled_out, x0=q), run(native, x0=q), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-6)


def test_a_body_that_cannot_stand_in_says_why():
    with pytest.raises(SpellingError, match=r"needs opset 23.*width of a head is not known"):
        build("onnx", lambda x, c: op.RotaryEmbedding(x, c, c), "float32[1,1,2,W]", "float32[1,2,2]", opset=17)


def test_resize_follows_computed_sizes():
    body = "lead = Constant<value=int64[2] {1, 8}>() g = Shape<start=2>(p) s = Concat<axis=0>(lead, g)"
    model = model_of(f"g (float[1,8,4,4] x, float[B,8,H,W] p) => (float[?,?,?,?] y) {{ {body} y = Resize(x, , , s) }}")
    (node,) = model.graph.find(op.Resize)
    assert list(map(str, node.outputs[0].shape)) == ["1", "8", "H", "W"]


@pytest.fixture
def declaring(monkeypatch):
    """Gives what a test declares its regular ONNX spelling, and forgets it afterwards."""
    for field in ("readers", "types", "writers"):
        monkeypatch.setattr(spellings.TABLE, field, dict(getattr(spellings.TABLE, field)))
    known = set(OPERATORS)

    def spelled(name):
        spellings._spell_regularly(OPERATORS[name])
        return OPERATORS[name]

    yield spelled
    for name in OPERATORS.keys() - known:
        del OPERATORS[name]


def outcome(model, wrong_rule):
    try:
        return "verified" if gerewrite.apply(model, wrong_rule).passes[0].verified else "not verified"
    except PassError:
        return "refused"


@pytest.mark.parametrize(("known", "expected"), [(Trait.NONE, "verified"), (Trait.THRESHOLD, "refused")])
def test_one_declaration_teaches_the_checks_where_an_operator_jumps(declaring, monkeypatch, known, expected):
    monkeypatch.delitem(NATIVES, (ONNX, "ThresholdedRelu"))

    def body(x, *, alpha):
        return op.Where(op.Greater(x, alpha), x, 0)

    @declare("ThresholdedRelu", Trait.ELEMENTWISE | known, body=body)
    def shape(x: Facts, *, alpha: float = 1.0) -> Facts:
        return Facts(x.dtype, x.shape)

    thresholded = declaring("ThresholdedRelu")
    hold_against_the_runtime(thresholded)
    # The two differ only between their thresholds, where no random number falls.
    nudge = rule(lambda x: thresholded(x, alpha=7777.25))(lambda x: thresholded(x, alpha=7777.26))
    assert outcome(build("onnx", lambda x: thresholded(x, alpha=7777.25), "float32[N]"), nudge) == expected


@pytest.mark.parametrize(
    ("steps_at", "inverse", "expected"), [((), None, "verified"), ((1234.0,), lambda y: y - 1000, "refused")]
)
def test_so_does_that_of_a_plugins_operator(steps_at, inverse, expected):
    @custom_op(domain="acme", numpy=lambda x: np.where(x == 1234, 0, x), steps_at=steps_at)
    def Notch(x): ...

    @custom_op(domain="acme", numpy=lambda x: x + 1000, inverse=inverse)
    def Shift(x): ...

    drop_notch = rule(lambda x: Notch(Shift(x)))(lambda x: Shift(x))
    assert outcome(build("onnx", lambda x: Notch(Shift(x)), "float32[N]"), drop_notch) == expected


@pytest.mark.parametrize(("old", "new"), [(1, 8), (2, 8), (1, "N")])
def test_a_new_batch_reaches_the_constants_at_ports_that_have_the_batch(old, new):
    weights = np.float32([0.5, -1, 2, 1]).reshape(1, 4, 1)

    def lstm(x):
        state = np.full((1, x.shape[0], 1), 0.25, "f")
        lengths = np.full(x.shape[0], 3, np.int32)
        steps = op.Transpose(x, perm=[1, 0, 2])
        outputs = op.onnx.LSTM(steps, weights, weights, None, lengths, state, state, hidden_size=1, outputs=2)
        return op.Squeeze(outputs[1], axes=[0])

    model = build("onnx", lstm, f"float32[{old},3,1]")
    gerewrite.optimize(model, batch=new)
    x = np.random.default_rng(0).normal(size=(8, 3, 1)).astype("f")
    np.testing.assert_allclose(run(model, x0=x), run(build("onnx", lstm, "float32[8,3,1]"), x0=x), atol=1e-6)


def test_a_native_operator_is_declared_once_too():
    with pytest.raises(ValueError, match="Celu is declared twice"):
        declare("Celu", native=ONNX)


@pytest.mark.parametrize(
    ("dialect", "function", "expected"),
    [
        ("ge", lambda x: op.ge.Maximum(x, x), op.Max.traits),
        ("ge", lambda x: op.ge.Add(x, x, unheard_of=1), Trait.NONE),
        ("onnx", op.onnx.RandomNormalLike, Trait.RANDOM | Trait.NOISE),
        ("onnx", op.onnx.domain("acme").Relu, Trait.NONE),
    ],
)
def test_the_traits_of_a_node(dialect, function, expected):
    assert build(dialect, function, "float32[2]").graph.outputs[0].producer.traits == expected


def test_a_plugins_operator_has_traits_and_outputs():
    @custom_op(domain="acme", traits=Trait.COMMUTATIVE, outputs="low high")
    def Ordered(x, y):
        return op.Min(x, y), op.Max(x, y)

    @rule(lambda x: Ordered(op.Abs(x), x)[1])
    def high(x):
        return op.Abs(x)

    model = build("onnx", lambda x: Ordered(x, op.Abs(x))[1], "float32[N]")
    assert (gerewrite.apply(model, high).passes[0].verified, ops(model)) == (1, ["Abs"])


def test_finding_a_custom_operator_changes_nothing(tmp_path):
    @custom_op(domain="acme")
    def Twice(x):
        return x + x

    build("ge", Twice, "float32[2]").save(tmp_path / "g.air")
    model = gerewrite.load(tmp_path / "g.air")
    node = model.graph.outputs[0].producer
    before = node.is_stateful, definition_of(node)
    assert model.graph.find(Twice) == [node]
    assert (node.is_stateful, definition_of(node)) == before
    assert gerewrite.apply(model, rule(lambda x: Twice(x))(lambda x: x * 2)).passes[0].verified == 1


PLUGIN = """
from gerewrite import hookimpl, op, reads, rule

@reads(op.Softsign, op.ge.AcmeSoftsign)
def read(node):
    return node.inputs, {}

@rule(lambda x: op.Softsign(x))
def spell_out(x):
    return x / (op.Abs(x) + 1)

@hookimpl
def run_stage_passes():
    return {STAGE: [spell_out]}
"""


@pytest.mark.parametrize("is_module", [False, True])
def test_what_a_plugin_registers_ends_with_its_run(tmp_path, monkeypatch, is_module):
    from gerewrite.plugins.stages import PORTABLE

    path = write(tmp_path / "acme_softsign.py", PLUGIN.replace("STAGE", repr(PORTABLE[0])))
    monkeypatch.syspath_prepend(tmp_path)
    for _ in range(2):
        model = build("ge", op.ge.AcmeSoftsign, "float32[2]")
        assert not model.graph.find(op.Softsign)
        gerewrite.apply(model, "spell_out", plugins=[path.stem if is_module else path])
        assert ops(model) == ["Abs", "Add", "Div"]
    sys.modules.pop(path.stem, None)


def test_check_pass_varies_a_loaded_ge_model_without_its_old_descs(tmp_path):
    build("ge", lambda x, y: op.Neg(op.Neg(x)) + y, "float32[2,2]", "float32[2,2]").save(tmp_path / "g.air")
    double_neg = rule(lambda x: op.Neg(op.Neg(x)))(lambda x: x)
    check_pass(double_neg, examples=[gerewrite.load(tmp_path / "g.air")], firings=60, seed=1)
