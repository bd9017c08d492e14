"""Proofs over the reals: what is proved, what is not, and what the checks make of either."""

import numpy as np
import onnx
import pytest
from real_pairs import NOT_EQUAL, PAIRS, Pair, ints, normal
from test_solver_meanings import in_onnxruntime

import gerewrite
from gerewrite import Graph, Model, PassError, custom_op, op, require, rule
from gerewrite.ir.internals import facts_of
from gerewrite.testing import check_pass
from gerewrite.verify import regions
from gerewrite.verify.exporting import draft
from gerewrite.verify.reals import coefficients
from gerewrite.verify.reals.proof import RealProver
from gerewrite.verify.rewrites.comparison import RegionPair
from gerewrite.verify.solver.logic import Workspace

WORKSPACE = Workspace()
SLIPS = [(name, slip) for name, pair in PAIRS.items() for slip in pair.slips]


def model_of(pair):
    model = onnx.parser.parse_model(
        f'<ir_version: 10, opset_import: ["" : 23]> g ({pair.inputs}) => (old, new) {{ {pair.nodes} }}'
    )
    constants = (onnx.numpy_helper.from_array(np.array(array), name) for name, array in pair.constants.items())
    model.graph.initializer.extend(constants)
    return model


def answer(pair):
    """The prover's alone. No sample is run."""
    sides = [regions.collect([value], lambda node: True) for value in gerewrite.load(model_of(pair)).graph.outputs]
    site = RegionPair(*sides, list(dict.fromkeys(leaf for side in sides for leaf in side.leaves)))
    facts = list(map(facts_of, site.leaves))
    prover = RealProver(WORKSPACE, *(draft(side, site.numbers, facts).graph for side in sides), facts)
    return prover.answer(site.constants(), {site.numbers[leaf] for leaf in site.leaves if regions.is_weight(leaf)})


def slipped(pair, slip):
    if isinstance(slip, tuple):
        assert slip[0] in pair.nodes
        return pair._replace(nodes=pair.nodes.replace(*slip))
    array = np.array(pair.constants[slip])
    array.flat[-1] = array.flat[-1] * 1.0001 or 1e-4
    return pair._replace(constants={**pair.constants, slip: array})


def agree_in_onnxruntime(pair):
    model, rng, feeds = model_of(pair), np.random.default_rng(0), {}
    for info in model.graph.input:
        tensor = info.type.tensor_type
        shape = [dim.dim_value or 6 for dim in tensor.shape.dim]
        numbers = {1: rng.normal(size=shape), 7: rng.integers(0, 500, shape), 9: np.indices(shape).sum(0) % 2}
        feeds[info.name] = numbers[tensor.elem_type].astype(onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type))
    old, new = in_onnxruntime(model, feeds)
    return old.shape == new.shape and np.allclose(old, new, rtol=1e-5, atol=2e-5)


@pytest.mark.parametrize("name", PAIRS)
def test_equal_forms_are_proved(name):
    assert agree_in_onnxruntime(PAIRS[name])
    assert answer(PAIRS[name]).is_proved


@pytest.mark.parametrize(("name", "slip"), SLIPS, ids=str)
def test_a_slip_is_not_proved(name, slip):
    pair = slipped(PAIRS[name], slip)
    assert isinstance(slip, str) or not agree_in_onnxruntime(pair)
    assert not answer(pair).is_proved


@pytest.mark.parametrize("name", NOT_EQUAL)
def test_what_only_looks_like_algebra_is_not_proved(name):
    assert not answer(NOT_EQUAL[name]).is_proved


def test_weights_that_both_sides_read_are_not_listed(monkeypatch):
    monkeypatch.setattr(coefficients.Equation, "failure", lambda *_: pytest.fail("a weight was read"))
    wide = {"w": np.broadcast_to(normal(2048), (2048, 2048)), "b": normal(2048)}
    assert answer(Pair("float[N,2048] x", "a = MatMul(x, w)  old = Add(a, b)  new = Gemm(x, w, b)", wide)).is_proved


def test_a_mismatch_gives_the_sizes_at_which_the_forms_part():
    nodes = "old = ReduceSum(x)  a = Slice(x, z, k)  new = ReduceSum(a)"
    samples = answer(Pair("float[N] x", nodes, {"z": ints(0), "k": ints(777)})).samples()
    assert [(list(each.sizes.values()), each.pinned[-1].place) for each in samples] == [([778], (777,))]


def graph_of(build, *types, dialect="onnx"):
    graph = Graph("g", dialect)
    results = build(*(graph.add_input(f"x{number}", type) for number, type in enumerate(types)))
    graph.set_outputs(results if isinstance(results, list) else [results])
    return Model(graph)


def counts(model, item, **keywords):
    entry = gerewrite.apply(model, item, **keywords).passes[0]
    return entry.verified, entry.proved, entry["proved_over_reals"]


def scaling_into_table(wrong_from):
    """It slips in one row of the table of that length."""

    @rule(lambda table, ids, k: op.Gather(table, ids) * k)
    def scale_table(table, ids, k):
        scaled = table.const * k.const
        scaled[61_803] *= 1.01 if table.const[0, 0] >= wrong_from else 1
        return op.Gather(scaled, ids)

    return scale_table


def test_one_wrong_row_is_found_at_the_site_that_has_it():
    def lookups(ids):
        tables = [normal(100_000, 2) for _ in range(3)]
        for number, table in enumerate(tables):
            table[0, 0] = number
        return [op.Gather(table, ids) * 0.3 for table in tables]

    assert counts(graph_of(lookups, "int64[1,2]"), scaling_into_table(wrong_from=3)) == (3, 0, 3)
    for wrong_from in (0, 2):
        with pytest.raises(PassError, match=r"x0\[0,\d\] = (61803|-38197)"):
            gerewrite.apply(graph_of(lookups, "int64[1,2]"), scaling_into_table(wrong_from))


@rule(lambda x, w, k: op.MatMul(x, w) * k)
def scale_weights(x, w, k):
    require(w.is_const and k.is_const and k.rank == 0 and x.dtype == np.float32, "it cannot be folded")
    return op.MatMul(x, w.const * k.const)


@pytest.mark.parametrize("dialect", ["onnx", "ge"])
def test_the_report_counts_it_apart_from_exact_proofs(dialect):
    model = graph_of(lambda x: op.MatMul(x, normal(4, 3)) * 0.3, "float32[N,4]", dialect=dialect)
    assert counts(model, scale_weights) == (1, 0, 1)


def test_a_graph_pass_is_proved_too():
    @gerewrite.graph_pass
    def fuse(graph):
        (add,) = graph.find(op.Add)
        product, bias = add.inputs
        graph.replace_uses(add.outputs[0], op.Gemm(*product.producer.inputs, bias))

    assert counts(graph_of(lambda x: op.MatMul(x, normal(4, 3)) + normal(3), "float32[N,4]"), fuse) == (1, 0, 1)


def test_a_custom_operator_has_the_form_of_its_body():
    @custom_op(domain="real_proofs")
    def Centred(x):
        return x - op.ReduceSum(x, axes=[1]) * 0.2

    fuse = rule(lambda x: x - op.ReduceMean(x, axes=[1]))(lambda x: Centred(x))
    assert counts(graph_of(lambda x: x - op.ReduceMean(x, axes=[1]), "float32[N,5]"), fuse) == (1, 0, 1)


def test_a_proof_does_not_excuse_lost_digits():
    def variance(x):
        return op.ReduceMean((x - op.ReduceMean(x, axes=[1])) ** 2, axes=[1])

    @rule(variance)
    def by_moments(x):
        return op.ReduceMean(x * x, axes=[1]) - op.ReduceMean(x, axes=[1]) ** 2

    nodes = """m = ReduceMean(x, a)  d = Sub(x, m)  q = Mul(d, d)  old = ReduceMean(q, a)
    s = Mul(x, x)  t = ReduceMean(s, a)  u = Mul(m, m)  new = Sub(t, u)"""
    assert answer(Pair("float[N,16] x", nodes, {"a": ints(1)})).is_proved
    with pytest.raises(PassError, match="changed the values"):
        gerewrite.apply(graph_of(variance, "float32[N,16]"), by_moments)


@pytest.mark.parametrize(("ids", "site"), [("int64[1,2]", 0), ("int64[1,2]", 2), ("int64[N]", 2)])
def test_digits_that_only_one_row_of_a_table_loses(ids, site):
    def variance(table, ids):
        x = op.Gather(table, ids)
        return op.ReduceMean((x - op.ReduceMean(x, axes=[-1])) ** 2, axes=[-1])

    @rule(variance)
    def by_moments(table, ids):
        x = op.Gather(table, ids)
        return op.ReduceMean(x * x, axes=[-1]) - op.ReduceMean(x, axes=[-1]) ** 2

    tables = normal(3, 50_000, 16)
    tables[site, 31_416] += 3000
    with pytest.raises(PassError, match=r"changed the values"):
        gerewrite.apply(graph_of(lambda x: [variance(table, x) for table in tables], ids), by_moments)


def test_check_pass_counts_its_proofs(capsys):
    example = [lambda graph: op.MatMul(graph.input("x", "float32[2,4]"), normal(4, 3)) * 0.3]
    tally = check_pass(scale_weights, examples=example, firings=4, seed=0, assume="usual", require_proved=True)
    assert tally.proved + tally.proved_over_reals == 4
    assert "scale_weights: of 4 graphs, " in capsys.readouterr().out


def test_check_pass_can_require_proofs():
    @rule(lambda x: op.Sin(-x))
    def odd(x):
        require(x.dtype == np.float32, "another type")
        return -op.Sin(x)

    with pytest.raises(AssertionError, match=r"(?s)[1-9] tested on samples.*The graph.*Sin"):
        check_pass(odd, firings=3, seed=0, require_proved=True)


def test_a_product_of_two_matrices_is_compared_matrix_by_matrix(monkeypatch):
    monkeypatch.setattr(coefficients, "_MAX_POINTS", 32 * 32)
    gate, up = normal(2, 32, 32)
    nodes = """a = MatMul(x, gate)  b = MatMul(x, up)  old = Mul(a, b)
        p = MatMul(x, both)  c, d = Split<axis = 1, num_outputs = 2>(p)  new = Mul(c, d)"""
    pair = Pair("float[N,32] x", nodes, {"gate": gate, "up": up, "both": np.hstack([gate, up])})
    assert answer(pair).is_proved
    assert not any(answer(slipped(pair, name)).is_proved for name in pair.constants)


def test_a_float16_input_does_not_excuse_the_rounding_of_another():
    def total(x, half):
        return x + op.Cast(half, to="float32")

    @rule(lambda x, half: x + op.Cast(half, to="float32"))
    def rounded(x, half):
        require(not x.producer.is_operator)
        return total(op.Cast(op.Cast(x, to="float16"), to="float32"), half)

    with pytest.raises(PassError, match="changed the values"):
        gerewrite.apply(graph_of(total, "float32[N]", "float16[N]"), rounded)
