"""Kinds of fault that small, plain samples miss. Each has a wrong rewrite, and a right one that is much like it."""

import gc

import numpy as np
import pytest
from hard_rewrites import Case, const

import gerewrite
from gerewrite import PassError, op, rule
from gerewrite.ir import dims
from gerewrite.verify import regions
from gerewrite.verify.rewrites import comparison
from gerewrite.verify.rewrites.rewrite_check import Checker
from gerewrite.verify.solver import proof
from helpers import build, model_of

RNG = np.random.default_rng(0)
KERNEL = RNG.normal(size=(2, 1, 3, 3)).astype("f")
IMAGE, ROWS = "float32[1,1,H,W]", "float32[N,16]"
ROW, COLUMN = np.indices((40, 40))


def verdict(types, old, new, *, before=None, after=lambda y: y, finite=False, opset=None):
    """Of the region from the results of `before` to the operand of `after`."""
    found = {}

    def both(*inputs):
        leaves = inputs if before is None else [before(*inputs)]
        found["outside"] = set(regions.collect(leaves, lambda node: True).nodes)
        found["pair"] = old(*leaves), new(*leaves)
        return after(found["pair"][0])

    build("onnx", both, *types.split(), opset=opset)
    return Checker(finite=finite).compare([found["pair"]], lambda node: node not in found["outside"])


def conv(kernel=KERNEL, **attrs):
    return lambda x: op.onnx.Conv(x, kernel, **attrs)


def corner(table):
    return lambda x: op.Softmax(x + op.Slice(table.astype("f"), [0, 0], op.Shape(x)))


def mean(x):
    return op.ReduceMean(x, axes=[-1])


def variance(x):
    return mean((x - mean(x)) ** 2)


def frames(x):
    return op.Reshape(x, [-1, 250])


# The types of the inputs, the original, a wrong replacement, and a right one.
CASES = {
    "even sizes": (
        IMAGE,
        conv(auto_pad="SAME_LOWER", strides=[2, 2]),
        conv(auto_pad="SAME_UPPER", strides=[2, 2]),
        lambda x: -conv(-KERNEL, auto_pad="SAME_LOWER", strides=[2, 2])(x),
    ),
    "one remainder of a stride": (
        "float32[1,1,L]",
        lambda x: op.onnx.MaxPool(x, kernel_shape=[31], strides=[30], pads=[0, 29], outputs=1),
        lambda x: op.onnx.MaxPool(x, kernel_shape=[31], strides=[30], pads=[0, 28], outputs=1),
        lambda x: op.onnx.MaxPool(x * 1, kernel_shape=[31], strides=[30], pads=[0, 29], outputs=1),
    ),
    "the reach of a dilated kernel": (
        IMAGE,
        conv(dilations=[24, 24], pads=[24] * 4),
        conv(KERNEL[:, :, 1:2, 1:2]),
        lambda x: -conv(-KERNEL, dilations=[24, 24], pads=[24] * 4)(x),
    ),
    "the far end of a table": (
        "float32[S,S]",
        corner(ROW - COLUMN < 38),
        corner(ROW >= 0),
        corner((ROW - COLUMN < 38) + 1.0),
    ),
    "whole frames": ("float32[L]", lambda x: mean(frames(x)), lambda x: mean(frames(-x)), lambda x: -mean(frames(-x))),
    "an unknown rank": (
        "float32",
        lambda x: op.onnx.Softmax(x, axis=-1),
        lambda x: op.onnx.Softmax(x, axis=1),
        lambda x: op.onnx.Softmax(x + 1, axis=-1),
    ),
    "integers that overflow": ("int32[N]", lambda x: x / 4, lambda x: x * 2 / 8, lambda x: x / 2 / 2),
    "a sum of integers that overflows": (
        "int32[N,8]",
        lambda x: op.CumSum(x / 8, 1),
        lambda x: op.CumSum(x / 8 * 8, 1) / 8,
        lambda x: -op.CumSum(-x / 8, 1),
    ),
    "floats that overflow": ("float32[N]", lambda x: x * 1, lambda x: op.Sign(x) * op.Sqrt(x * x), lambda x: x * 3 / 3),
    "halves that overflow": ("float16[N]", lambda x: x * 1, lambda x: (x + x) / 2, lambda x: x / 2 + x / 2),
    "digits that cancel": (
        ROWS,
        variance,
        lambda x: mean(x * x) - mean(x) ** 2,
        lambda x: op.ReduceSum((mean(x) - x) ** 2, axes=[-1]) / 16,
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_the_wrong_one_is_refused_and_the_right_one_is_not(name):
    types, old, wrong, right = CASES[name]
    assert verdict(types, old, wrong).different
    assert verdict(types, old, right).is_equal


def test_a_later_site_runs_on_its_own_weights():
    """The fourth weight is too large for the detour through float16."""
    weights = [np.full(16, each, "f") for each in (1, 2, 3, 1e6)]
    model = build("onnx", lambda x: [x @ np.diag(each) for each in weights], ROWS)
    detour = rule(lambda x, w: x @ w)(lambda x, w: op.Gemm(x, op.Cast(op.Cast(w, to="float16"), to="float32")))
    with pytest.warns(gerewrite.GerewriteWarning, match="inf"):
        (entry,) = gerewrite.apply(model, detour, on_error="skip").passes
    assert (entry.verified, entry.undone) == (3, 1)


def test_samples_of_a_wider_region_do_not_overrule_a_difference():
    def clip(x):
        return op.Clip(x, -9, 9)

    def norm(x):
        return x / op.Sqrt(mean(x * x) + 1e-6)

    assert verdict("float32[N,512]", clip, op.Identity, before=norm).different
    assert verdict("float32[N,512]", clip, op.Identity, before=op.Tanh).is_equal
    assert verdict(ROWS, op.Abs, op.Identity, before=lambda x: mean(x * x) + 1).is_proved
    assert verdict(ROWS, op.Relu, op.Identity, before=lambda x: op.ReduceMax(op.Relu(x), axes=[1])).is_equal


@pytest.mark.parametrize(
    ("after", "is_seen"),
    [
        (lambda y: 1 / y, True),
        (lambda y: op.Reciprocal(op.Transpose(op.Tanh(y)) * 2), True),
        (lambda y: y**-3, True),
        (lambda y: y / 2, False),
        (lambda y: 1 / (y + 1), False),
        (lambda y: 1 / op.Sqrt(y * y), False),
    ],
)
def test_the_sign_of_a_zero_counts_where_it_is_seen(after, is_seen):
    assert verdict(ROWS, lambda x: 0 - x, op.Neg, after=after).is_equal is not is_seen


def test_a_nan_key_counts_unless_values_are_assumed_finite():
    def attend(hide):
        return lambda q, k, keep: op.Softmax(hide(q @ k, op.Or(keep, np.arange(4) == 0))) @ op.Transpose(op.Sign(q))

    chosen = attend(lambda scores, keep: op.Where(keep, scores, -np.inf))
    added = attend(lambda scores, keep: scores + op.Where(keep, np.float32(0), -np.inf))
    types = "float32[4,4] float32[4,4] bool[4,4]"
    assert "nan" in verdict(types, chosen, added).different
    assert verdict(types, chosen, added, finite=True).is_equal


def test_a_mask_is_infinite_even_if_values_are_assumed_finite():
    def cancel(mask):
        return mask - mask

    def zeros(mask):
        return op.ConstantOfShape(op.Shape(mask))

    assert verdict(ROWS, cancel, zeros, finite=True).is_equal
    assert verdict(ROWS, cancel, zeros, finite=True, after=op.Softmax).different


def test_noise_that_both_sides_read_is_an_input():
    pattern = rule(lambda x: x + gerewrite.named("noise", op.onnx.RandomNormalLike(x)))

    def model():
        return build("onnx", lambda x: x + op.onnx.RandomNormalLike(x), ROWS)

    assert gerewrite.apply(model(), pattern(lambda x, noise: op.Sum(noise, x))).passes[0].verified == 1
    with pytest.raises(PassError, match="changed the values"):
        gerewrite.apply(model(), pattern(lambda x, noise: noise - x))


def test_a_fault_of_the_check_leaves_the_rewrite_unverified(monkeypatch):
    monkeypatch.setattr(comparison, "draft", lambda *_: {}["leaf"])
    assert verdict(ROWS, op.Abs, op.Relu).unverified == "its check failed with KeyError: 'leaf'"


def test_strings_are_compared():
    def text(x):
        return op.onnx.Cast(x, to=8)

    assert "'" not in verdict("int64[N]", text, lambda x: text(x + 1)).reason


def test_an_empty_operand_does_not_give_a_concat_its_shape():
    signature = "(float[A,P] a, float[B,S] b) => (int64[1] y)"
    with pytest.raises(PassError, match="changed the values"):
        Case(signature, "c = Concat<axis=1>(a, b) y = Shape<end=1>(c)", "y = Shape<end=1>(a)").apply()


def test_the_solver_suggests_no_negative_size():
    model = model_of(
        f"""g (float[L] x, float[M] z) => (float[?] y) {{ {const(k=[20], one=[1])}
        n = Shape(x) d = Div(n, k) e = Sub(d, one) c = ConstantOfShape(e) s = Add(c, z) y = Abs(s) }}""",
        opset=18,
    )
    assert gerewrite.apply(model, rule(lambda x: op.Abs(x))(lambda x: op.Max(x, -x))).passes[0].verified == 1


def test_the_solver_answers_alike_whatever_came_before(monkeypatch):
    answers = []
    ask = proof.ask
    monkeypatch.setattr(proof, "ask", lambda *args, **more: answers.append(ask(*args, **more)) or answers[-1])
    checker = Checker()

    def pinned(first, second):
        graph = build("onnx", lambda a, b: (first(a, b), second(a, b)), "int32[?,?]", "int32[?,?]").graph
        answers.clear()
        checker._known.clear()
        checker.compare([graph.outputs], lambda node: True)
        return [(list(sample.sizes.values()), sample.pinned) for sample in answers[0].samples]

    question = (lambda a, b: op.Less(a * 3, b + 7), lambda a, b: op.Less(a * 3, b))
    expected = pinned(*question)
    assert expected
    pinned(lambda a, b: op.Max(b, a) * 5, lambda a, b: a + b)
    monkeypatch.setattr(dims, "_serial", iter(range(9_999_998, 10**8)))
    assert pinned(*question) == expected


def test_no_instance_of_the_solver_waits_for_the_cycle_collector():
    @rule(lambda mask, a, b: op.Where(op.Not(mask), a, b))
    def swap_branches(mask, a, b):
        return op.Where(mask, b, a)

    model = build("onnx", lambda mask, a, b: op.Where(op.Not(mask), a, b), "bool[N]", "float32[M]", "float32[K]")
    gc.collect()
    gc.disable()
    try:
        assert gerewrite.apply(model, swap_branches).passes[0].proved == 1
        assert not [each for each in gc.get_objects() if type(each).__name__ == "_Prover"]
    finally:
        gc.enable()
