"""Work grows in proportion to the graph. It is counted in lines run, which unlike time do not depend on the machine."""

import gc
import sys
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import gerewrite
from gerewrite import Graph, Model, op
from gerewrite.files.prototext import syntax
from gerewrite.ir.bulk import bulk_work
from gerewrite.planning import packing
from helpers import DIALECTS, build, ops, write


def scaled(x, count):
    return [x * (k + 2.0) for k in range(count)]


def wide_concat(graph, x, count):
    return [op.Concat(*map(op.Identity, scaled(x, count)), axis=0)]


def chain_of_concats(graph, x, count):
    result = x
    for part in scaled(x, count):
        result = op.Concat(result, part, axis=0)
    return [result]


def concat_of_concats(graph, x, count):
    return [op.Concat(*(op.Concat(part, x, axis=0) for part in scaled(x, count)), axis=0)]


def shared_constant(graph, x, count):
    constant = graph.add_const(np.ones(3, "f"))
    for part in scaled(constant, count):
        x = op.Tanh(x) / part
    return [x]


def shared_input(graph, x, count):
    return [op.Tanh(op.Identity(x) * (k + 2.0)) for k in range(count)]


def repeated_operand(graph, x, count):
    return [op.Concat(*(op.Tanh(x) for _ in range(count)), axis=0)]


def wide_split(graph, x, count):
    parts = op.Split(graph.add_input("rows", f"float32[{count},3]"), split=[1] * count, axis=0)
    return [op.Concat(*map(op.Tanh, parts), axis=1)]


def many_outputs(graph, x, count):
    return [op.Identity(part) for part in scaled(x, count)]


def model_with(function, dialect, count):
    graph = Graph("g", dialect)
    return Model(graph.set_outputs(function(graph, graph.add_input("x", "float32[2,3]"), count)))


def line_counter():
    """A trace function, and one that says how often it was called."""
    lines = 0

    def count(frame, event, argument):
        nonlocal lines
        lines += 1
        return count

    return count, lambda: lines


def lines_run(work, model):
    """By function, so that a quadratic one shows long before it outweighs the others."""
    tracers = {}

    def trace(frame, event, argument):
        # Hashing a code object reads all of it, so each has a counter that is found once for a call, by its id.
        if (key := id(frame.f_code)) not in tracers:
            tracers[key] = frame.f_code, *line_counter()
        return tracers[key][1](frame, event, argument)

    earlier = sys.gettrace()
    sys.settrace(trace)
    try:
        work(model)
    finally:
        sys.settrace(earlier)
    counts = Counter()
    for code, _, total in tracers.values():
        counts[code] += total()
    return counts


def assert_linear(work, function, dialect, count=60):
    few, many = (lines_run(work, model_with(function, dialect, each)) for each in (count, 2 * count))
    quadratic = [code for code, lines in many.items() if lines > 3 * few[code] and lines > count**2]
    assert [f"{code.co_filename}: {code.co_name}" for code in quadratic] == []


@pytest.mark.slow
@pytest.mark.parametrize("dialect", DIALECTS)
@pytest.mark.parametrize(
    "function",
    [
        wide_concat,
        chain_of_concats,
        concat_of_concats,
        shared_constant,
        shared_input,
        repeated_operand,
        wide_split,
        many_outputs,
    ],
)
def test_optimize_is_linear(function, dialect):
    assert_linear(lambda model: gerewrite.optimize(model, verify=False), function, dialect)


def test_a_quadratic_pass_is_noticed():
    def work(model):
        return [value.uses for node in model.graph.get_direct_nodes() for value in node.inputs]

    with pytest.raises(AssertionError, match=r"value\.py"):
        assert_linear(work, shared_input, "onnx")


def test_a_long_chain_of_concats_is_flattened_and_checked_at_once():
    model = model_with(chain_of_concats, "onnx", 100)
    (entry, *_) = gerewrite.apply(model, "merge_concats").passes
    assert (entry.applied, entry.verified, ops(model).count("Concat")) == (1, 1, 1)


def test_many_blocks_are_not_compared_in_pairs(monkeypatch):
    monkeypatch.setattr(packing, "_FEW_BLOCKS_PER_LANE", 10)
    monkeypatch.delattr(packing._Clashes, "of")
    assert_linear(gerewrite.summarize, wide_split, "onnx")


@pytest.mark.parametrize("name", ["unet_AfterInsertEventNodes.txt", None])
def test_both_ways_of_placing_blocks_agree(name, monkeypatch, request):
    model = gerewrite.load(request.getfixturevalue("real") / name) if name else model_with(wide_concat, "ge", 30)
    monkeypatch.setattr(packing, "_MAX_TRIES", 1)
    found, place = [], packing._place
    monkeypatch.setattr(packing, "_place", lambda *arguments: found.append(arguments) or place(*arguments))
    gerewrite.summarize(model, passes=[] if name else ["parallelize_branches"])
    assert found
    for arguments in found:
        assert packing._place_many(*arguments).tolist() == place(*arguments).tolist()


def test_a_variable_is_seen_among_many_readers():
    model = model_with(shared_input, "ge", 50)
    (x,) = model.graph.inputs
    assert not gerewrite.may_be_overwritten(x)
    writer = op.ge.AcmeUpdate(x, outputs=1).producer
    assert gerewrite.may_be_overwritten(x)
    model.graph.remove_node(writer)
    assert not gerewrite.may_be_overwritten(x)
    x.uses[0].node.outputs[0].format = "FRACTAL_NZ"
    assert gerewrite.may_be_overwritten(x)


def test_a_weight_in_a_dump_is_read_without_a_step_for_each_escape(tmp_path):
    def lines_for(size):
        weights = np.random.default_rng(0).normal(size=(size, 4)).astype("f")
        with pytest.warns(gerewrite.GerewriteWarning):
            build("ge", lambda x: x + weights, "float32[4]").save(path := tmp_path / "dump.pbtxt", format="ge_onnx")
        loaded = []
        lines = lines_run(lambda path: loaded.append(gerewrite.load(path)), path).total()
        assert np.array_equal(loaded[0].graph.find("Const")[0].outputs[0].const, weights)
        return lines

    lines_for(10)
    assert lines_for(50_000) < 1.1 * lines_for(5_000)


@given(
    st.lists(
        st.sampled_from(["\\", "\\\\", '"', "'", "0", "3", "4", "7", "8", "n", "x", "u", "?", "é"]), min_size=1
    ).map("".join)
)
def test_the_quick_reading_of_a_string_agrees_with_the_grammar(text):
    quick = syntax.printed_string(text)
    if quick is not None:
        ((_, scalar, _),) = syntax.read_tree(f'a: "{text}"')
        assert quick == syntax.unquote(scalar)


PLUGIN = """
    from gerewrite import custom_op, hookimpl, op, rule

    @custom_op(domain="threads")
    def Twice(x):
        return x + x

    @rule(lambda x: x * 2)
    def double(x):
        return Twice(x)

    @hookimpl
    def run_custom_pass_after_infer_shape():
        return [double]
"""


@pytest.mark.slow
def test_two_threads_optimize_at_once(tmp_path):
    plugin = write(tmp_path / "plugin.py", PLUGIN)

    def work(number):
        model = model_with(wide_concat, DIALECTS[number % 2], 3 + number)
        report = gerewrite.optimize(model, plugins=[plugin])
        return report.model_check.verdict, ops(model).count("Twice"), ops(model).count("Identity")

    before = gc.get_threshold(), gc.isenabled(), gc.get_freeze_count()
    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(work, range(6))) == [("equal", 1, 0)] * 6
    assert (gc.get_threshold(), gc.isenabled(), gc.get_freeze_count()) == before


def test_the_collector_is_restored_whichever_thread_ends_first():
    before = gc.get_threshold()
    has_started, may_end = threading.Event(), threading.Event()

    def outlast():
        with bulk_work():
            has_started.set()
            may_end.wait()

    thread = threading.Thread(target=outlast)
    with bulk_work():
        thread.start()
        has_started.wait()
    may_end.set()
    thread.join()
    assert gc.get_threshold() == before
