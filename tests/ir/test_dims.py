"""Symbolic dims: what a name means, what is known of a size, and how sizes behave in integer tensors."""

import copy
import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import gerewrite
from gerewrite import Graph, Symbol, TensorDesc, op
from gerewrite.ir.dims import ANY_SIZE, apply_function, atom, bounds_of, least_difference, substitute
from gerewrite.verify import regions
from helpers import build, model_of, parse, run

A, B, N = map(Symbol, ("a", "b", "N"))


def test_a_text_is_the_arithmetic_that_it_spells():
    assert Symbol("b + a") == A + B
    assert Symbol("a+b") * N == N * A + N * B != N * A + B
    assert Symbol("(a - 1)//2").atoms() == {A}
    assert substitute(copy.deepcopy(Symbol("2*a + Min(b, 4)")), {A: 3, B: 9}) == 10


@pytest.mark.parametrize("name", ["a+b c", "seq-len", "onnx::Add_1", "a+"])
def test_an_odd_name_stays_one_size(name):
    odd = Symbol(name)
    assert (odd, odd.atoms()) == (name, {name})
    assert substitute(Symbol(str(odd * N + 1)), {odd: 3, N: 5}) == 16


@pytest.mark.parametrize("name", ["dynamic", "Dynamic", "unk", "<unk>", "None", "-1", "3", "?", "*", "unk + 1"])
def test_a_placeholder_is_no_name(name):
    (x,) = model_of(f'g (float["{name}","{name}"] x) => (float[?,?] y) {{ y = Relu(x) }}').graph.inputs
    assert x.shape[0].is_unknown
    assert x.shape[0] != x.shape[1]


def test_saving_keeps_the_files_own_words_for_dims():
    model = model_of('g (float["seq + past","dynamic"] x) => (float["seq + past",?] y) { t = Identity(x) y = Relu(t) }')
    gerewrite.optimize(model)
    assert model.graph.inputs[0].shape[0] == Symbol("past") + Symbol("seq")
    dims = model.to_onnx().graph.input[0].type.tensor_type.shape.dim
    assert [dim.dim_param for dim in dims] == ["seq + past", "dynamic"]


def test_a_size_may_be_zero():
    assert not N.is_positive
    assert (N + 1).is_positive


def _combine(parts):
    def apply(function, left, right):
        if function == "floordiv":
            return apply_function(function, left, 3)
        return apply_function(function, left, right)

    return st.one_of(
        st.builds(lambda a, b: a + b, parts, parts),
        st.builds(lambda a, b: a - b, parts, parts),
        st.builds(lambda a, b: a * b, parts, parts),
        st.builds(apply, st.sampled_from(["min", "max", "floordiv"]), parts, parts),
    )


@settings(max_examples=150)
@given(st.recursive(st.sampled_from([A, B, 0, 1, -2, 5]), _combine, max_leaves=6))
def test_bounds_hold_and_a_text_reads_back(dim):
    least, most = bounds_of(dim)
    for a, b in itertools.product([0, 1, 2, 900], repeat=2):
        assert least <= substitute(dim, {A: a, B: b}) <= most
    if isinstance(dim, Symbol):
        assert Symbol(str(dim)) == dim


@pytest.mark.parametrize(
    ("compute", "expected"),
    [
        (lambda n: op.Cast(n, to=np.int32), N),
        (lambda n: op.Cast(n - 5, to=np.int32), N - 5),
        (lambda n: op.Cast(n, to=np.uint32), N),
        (lambda n: op.Cast(n - 5, to=np.uint32), None),
        (lambda n: op.Cast(n, to=np.int16), None),
        (lambda n: op.Cast(n, to=np.int32) * 100_000, None),
        (lambda n: n * 2**40, None),
        (lambda n: op.Max(n, 1), "max(1,N)"),
        (lambda n: op.Equal(n, 0), None),
        (lambda n: op.Less(n, 0), False),
    ],
)
def test_size_arithmetic_respects_its_type(compute, expected):
    (result,) = build("onnx", lambda x: compute(op.Shape(x)), "float32[N]").graph.outputs
    assert (result.elements or [None])[0] == expected


@pytest.mark.parametrize(
    ("target", "inferred"),
    [
        ("a b four", "[A,B,4]"),
        ("ab four", "[A*B,4]"),
        ("a rest", "[A,4*B]"),
        ("b a four", "[B,A,4]"),
        ("b rest", "[nonzero(B,A),floordiv(4*A*B,nonzero(B,A))]"),
        ("less rest", None),
        ("four a b", None),
        ("a less rest", None),
    ],
)
@pytest.mark.parametrize("allowzero", [0, 1])
def test_a_computed_zero_in_a_reshape_target(target, inferred, allowzero):
    message = parse(f"""g (float[A,B,4] x) => (float[] y) <int64[1] four = {{4}}, int64[1] rest = {{-1}}> {{
        a = Shape <end = 1> (x)  b = Shape <start = 1, end = 2> (x)  ab = Mul(a, b)  less = Add(b, rest)
        target = Concat <axis = 0> ({", ".join(target.split())})
        y = Reshape <allowzero = {allowzero}> (x, target) }}""")
    message.graph.output[0].type.tensor_type.ClearField("shape")
    shape = gerewrite.load(message).graph.outputs[0].shape
    if inferred and not allowzero:
        assert f"[{','.join(map(str, shape))}]" == inferred
    runs = 0
    for a, b in itertools.product(range(4), repeat=2):
        try:
            (y,) = run(message, x=np.zeros((a, b, 4), "f"))
        except Exception:
            continue
        runs += 1
        for dim, actual in zip(shape, y.shape, strict=True):
            if isinstance(dim, int) or not dim.is_unknown:
                assert substitute(dim, {"A": a, "B": b}) == actual, (a, b)
    assert runs


@given(st.lists(st.tuples(st.integers(-9, 9), st.integers(1, 5)), min_size=2, max_size=4), st.integers(0, 500))
def test_stacked_divisions_become_one(steps, size):
    dim, number = Symbol("n"), size
    for offset, divisor in steps:
        dim, number = (dim + offset) // divisor, (number + offset) // divisor
    assert substitute(dim, {"n": size}) == number
    assert dim.count("floordiv") <= 1


@settings(max_examples=50)
@given(
    st.recursive(st.sampled_from([A, B, 0, 1, -2, 5]), _combine, max_leaves=6),
    st.recursive(st.sampled_from([A, B, 0, 1, -2, 5]), _combine, max_leaves=6),
)
def test_a_difference_has_the_same_bound_without_being_written(left, right):
    assert least_difference(left + N, right) == bounds_of(left + N - right).least


def test_regions_differ_by_the_conditions_among_their_sizes():
    def structure(*conditions):
        graph = Graph("g", "onnx")
        x = graph.add_input("x", TensorDesc(np.float32, [atom("a", ANY_SIZE, conditions), B]))
        region = regions.collect([op.Relu(x)], lambda node: True)
        return regions.structure([region], region.leaves)

    assert len({structure(), structure(A - B), structure(B - A), structure(A - B, 2 * B - A)}) == 4
    # No check sees a condition that has a size from outside the region.
    assert structure(A - N) == structure()
