"""`summarize`: GE's worked numbers, streams and events, and plans that hold on random graphs."""

import itertools
from pathlib import Path

import networkx
import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import gerewrite
from gerewrite import DynamicGraphError, graph_pass, op, summarize
from gerewrite.ir import order
from gerewrite.planning import streams
from helpers import DIALECTS, ROOT, build, model_of, snapshot, write

LIGHT = sorted((Path(onnx.__file__).parent / "backend/test/data/light").glob("*.onnx"))
both = pytest.mark.parametrize("dialect", DIALECTS)


def chain(x, count=3):
    for _ in range(count):
        x = op.Abs(x)
    return x


def marked(value, **attrs):
    value.producer.attrs.update(attrs)
    return value


@both
@pytest.mark.parametrize(("size", "block"), [(1, 512), (480, 512), (481, 1024), (512, 1024), (993, 1536)])
def test_the_size_of_a_block(dialect, size, block):
    assert summarize(build(dialect, lambda x: chain(x, 2), f"int8[{size}]")).get_feature_memory_size() == block
    assert summarize(build(dialect, lambda x: chain(x, 9), f"int8[{size}]")).get_feature_memory_size() == 2 * block


@both
@pytest.mark.parametrize(
    ("arrays", "size"),
    [
        ([], 1024),
        ([np.ones(128, "f")], 1536),
        ([np.ones(129, "f")], 2048),
        ([np.ones(4, "f"), np.zeros(4, "f")], 2048),
        ([np.zeros((2, 2), "f"), np.zeros(2, "q")], 1536),
    ],
)
def test_const_memory(dialect, arrays, size):
    model = build(dialect, lambda x: (op.Neg(x), *(op.Cast(x, to=each.dtype) + each for each in arrays)), "float32[1]")
    assert summarize(model).get_const_memory_size() == size


@both
def test_zero_copy_and_aliases(dialect):
    def feature(function, **keywords):
        return summarize(build(dialect, function, "float32[1000]"), **keywords).estimate.feature

    assert feature(op.Abs) == feature(lambda x: op.Reshape(op.Abs(op.Unsqueeze(x, axes=[0])), [10, 100])) == 0
    assert feature(lambda x: [op.Abs(x)] * 2) == feature(lambda x: op.Abs(op.Reshape(op.Abs(x), [10, 100]))) == 4096
    assert feature(lambda x: chain(x, 5), options={"ge.exec.disableReuseMemory": "1"}) == 4 * 4096
    summary = summarize(build(dialect, lambda x, y: (op.Abs(x), op.Flatten(y)), "float32[2]", "int32[2,3]"))
    assert (summary.get_feature_memory_size(), summary.get_refreshable_feature_memory_size()) == (512, 512)
    assert summary.get_io_indexes_with_same_addr() == [(1, 1)]
    assert (summary.get_output_shapes(), summary.get_output_dtypes()) == ([[2], [2, 3]], [np.float32, np.int32])


def test_references_and_fixed_memory():
    def graph(x):
        state = x.graph.add_node("RefData", index=1).outputs[0]
        state.dtype, state.shape = np.float32, (1000,)
        return op.ge.Assign(state, chain(marked(op.Neg(x), _is_fixed_addr_prior=True)))

    summary = summarize(build("ge", graph, "float32[1000]"), options={"ge.featureBaseRefreshable": "1"})
    assert summary.get_io_indexes_with_same_addr() == [(1, 0)]
    assert (summary.get_fixed_feature_memory_size(), summary.get_refreshable_feature_memory_size()) == (4096, 8192)
    (memory,) = summary.get_all_feature_memory_type_size()
    assert (memory.get_type().name, memory.get_size(), memory.is_fixed()) == ("MEMORY_TYPE_DEFAULT", 4096, True)
    assert summary.get_feature_memory_base_refreshable()


def test_a_dynamic_graph_names_its_cause(cli):
    model = model_of("g (float[4] x) => (int64[1,?] y) { a = Abs(x) [select] y = NonZero(a) }")
    with pytest.raises(DynamicGraphError, match="NonZero 'select'"):
        summarize(model).get_feature_memory_size()
    model.save("m.onnx")
    answered = {key: value for key, value in cli("summary", "m.onnx", "--json").json.items() if value is not None}
    assert set(answered) == {
        "is_static",
        "fixed_feature_memory_size",
        "feature_memories",
        "stream_num",
        "source",
        "dynamic_because",
    }
    assert not summarize(build("ge", lambda x: marked(op.Abs(x), _force_unknown_shape=True), "float32[2]")).is_static()


def test_profiles_shards_and_an_unchanged_model(cli):
    model = build("onnx", lambda x: op.Tanh(op.Exp(op.Identity(x))), "float32[N,256]")
    before = snapshot(model.graph)
    assert summarize(model, shapes=[{"x0": (8, 256)}, {"x0": "1,256"}], optimize=True).get_feature_memory_size() == 8704
    assert snapshot(model.graph) == before
    model.save("m.onnx")
    data = cli(
        "summary",
        "m.onnx",
        "--json",
        "--shape",
        "x0=2,256",
        "--shape",
        "x0=8,256",
        "--option",
        "shard.x0=0:0-1,0-256;1:1-2,0-256",
    ).json
    assert (data["output_shapes"], data["input_shard_method"]) == (
        [[8, 256]],
        {"x0": {"0": [[0, 1], [0, 256]], "1": [[1, 2], [0, 256]]}},
    )
    assert cli("summary", "m.onnx", "--shape", "x0=2,256", "--option", "shard.x0=0:0-9,0-1").status == 2


def test_branches_share_their_memory():
    model = model_of("""g (float[1000] x, bool c) => (float[1000] y) { t = Abs(x) y = If(c) <
        then_branch = long () => (float[1000] p) { a = Exp(t) p = Tanh(a) },
        else_branch = short () => (float[1000] q) { q = Neg(t) }> }""")
    sizes = [summarize(model, subgraph=name).get_feature_memory_size() for name in (None, "long", "short")]
    assert sizes == [3 * 4096, 2 * 4096, 4096]


def diamond(x, **attrs):
    start = op.Abs(x)
    return chain(marked(op.Exp(start), **attrs), 1) + op.Tanh(start)


def test_labels_and_engines():
    def counts(function, **keywords):
        summary = summarize(build("ge", function, "float32[8]"), **keywords)
        return summary.get_stream_num(), summary.get_event_num()

    assert counts(diamond) == (1, 0)
    assert counts(lambda x: diamond(x, _stream_label="a")) == (2, 2)
    # After a stream apart, a cluster with no other predecessor gets a new one.
    assert counts(lambda x: op.Abs(marked(op.Exp(op.Abs(x)), _user_stream_label="a"))) == (3, 2)
    assert counts(diamond, passes="parallelize_branches") == (2, 2)
    assert counts(diamond, passes="parallelize_branches", options={"ge.enableSingleStream": "true"}) == (1, 0)
    with pytest.raises(gerewrite.UsageError, match="E10055"):
        counts(lambda x: diamond(x, _stream_label="a"), options={"ge.enableSingleStream": "true"})


@pytest.mark.parametrize(("dialect", "name"), [("onnx", "m.onnx"), ("ge", "m.air")])
def test_streams_are_saved_without_gaps(cli, dialect, name):
    plugin = write(
        "p.py",
        """
        from gerewrite import graph_pass, hookimpl, op
        @graph_pass
        def aside(graph, context):
            assert context.get_stream_id(graph.inputs[0].producer) == -1
            context.allocate_next_stream_id()
            context.set_stream_id(graph.find(op.Tanh)[0], context.allocate_next_stream_id())
        @hookimpl
        def run_custom_pass_after_assign_logic_stream():
            return [aside]
    """,
    )
    build(dialect, diamond, "float32[1000]").save(name)
    data = cli("summary", name, "--plugin", plugin, "--pass", "aside", "--compare", "--json").json
    assert [
        (each["stream_num"], each["event_num"], each["feature_memory_size"] // 4096)
        for each in (data["baseline"], data)
    ] == [(1, 0, 3), (2, 2, 4)]
    assert "+100.0%" in cli("summary", name, "--plugin", plugin, "--pass", "aside", "--compare").out
    assert cli("optimize", name, "--plugin", plugin, "-o", name).status == 0
    model = gerewrite.load(name)
    assert streams.streams_of(model.graph, {})[model.graph.find(op.Tanh)[0]] == 1
    assert summarize(model).to_dict() == {key: value for key, value in data.items() if key != "baseline"}


@pytest.mark.slow
@settings(max_examples=200)
@given(st.data(), st.sampled_from(DIALECTS))
def test_plans_hold_on_random_graphs_with_random_streams(data, dialect):
    def graph(x):
        values = [x]
        for _ in range(data.draw(st.integers(1, 14))):
            a, b = (data.draw(st.sampled_from(values[-5:])) for _ in "ab")
            values.append(
                data.draw(
                    st.sampled_from(
                        [
                            op.Abs,
                            lambda a: op.Reshape(a, [-1]),
                            lambda a, b=b: op.Concat(a, b, axis=0),
                            lambda a: op.Slice(a, [0], [50]),
                        ]
                    )
                )(a)
            )
        return data.draw(st.lists(st.sampled_from(values), max_size=2)) + values[-1:]

    @graph_pass
    def scatter(graph, context):
        highest = [context.allocate_next_stream_id() for _ in range(3)][-1]
        for node in graph.get_direct_nodes():
            if context.get_stream_id(node) >= 0:
                context.set_stream_id(node, data.draw(st.integers(0, highest)))

    model = build(dialect, graph, "float32[200]")
    gerewrite.apply(model, scatter, stage="after_assign_logic_stream")
    nodes, assigned = model.graph.topological_order(), streams.streams_of(model.graph, {})
    ordered = networkx.DiGraph(events := streams.events_of(nodes, assigned))
    for stream in set(assigned.values()) - {-1}:
        networkx.add_path(ordered, [node for node in nodes if assigned[node] == stream])
    for node in nodes:
        assert all(
            assigned[before] < 0 or networkx.has_path(ordered, before, node) for before in order.predecessors(node)
        )
    for side in (0, 1):
        assert len({(event[side], assigned[event[1 - side]]) for event in events}) == len(events)

    def is_over_before(block, other):
        values, writer = list(map(model.graph.value, block.tensors)), model.graph.value(other.tensors[0]).producer
        users = {
            node
            for value in values
            for node in (value.producer, *(use.node for use in value.uses))
            if assigned[node] >= 0 or node.is_output
        }
        return writer in ordered and all(
            not node.is_output and node is not writer and networkx.has_path(ordered, node, writer) for node in users
        )

    summary = summarize(model)
    assert summary.get_event_num() == len(events)
    assert (
        max((block.offset + block.size for block in summary.blocks), default=0)
        == summary.estimate.feature
        >= summary.lower_bound
    )
    for a, b in itertools.combinations(summary.blocks, 2):
        assert (
            a.offset + a.size <= b.offset
            or b.offset + b.size <= a.offset
            or is_over_before(a, b)
            or is_over_before(b, a)
        )


def most_alive(graph):
    """The lower bound, from the graph alone."""
    nodes, owner, last = graph.topological_order(), {}, {}
    for step, node in enumerate(nodes):
        last.update({owner[port.value]: step for port in node.in_ports if port.value in owner})
        for value in (
            node.outputs[:1] if any(port.value in owner or port.value in graph.inputs for port in node.in_ports) else ()
        ):
            is_view = node.type in ("Reshape", "Flatten", "Squeeze", "Unsqueeze")
            owner[value] = owner.get(node.inputs[0], (node.inputs[0], None)) if is_view else (value, step)
    load = np.zeros(len(nodes), int)
    for (value, first), step in last.items():
        if first is not None and not nodes[step].is_output:
            load[first : step + 1] += (int(np.prod(value.shape)) * value.dtype.itemsize + 32 + 511) // 512 * 512
    return load.max()


@pytest.mark.parametrize("path", LIGHT, ids=lambda path: path.stem)
def test_networks_are_planned_near_their_lower_bound(path):
    model = gerewrite.load(path)
    assert 1 <= summarize(model).get_feature_memory_size() / most_alive(model.graph) <= 1.05


def test_minilm_is_planned_near_its_lower_bound(minilm):
    model = gerewrite.load(minilm)
    gerewrite.optimize(model, verify=False, shapes={value.name: (1, 128) for value in model.graph.inputs})
    assert 1 <= summarize(model).get_feature_memory_size() / most_alive(model.graph) <= 1.05


def test_the_table_in_the_docs_is_current(cli, real):
    page = (ROOT / "docs/summary.md").read_text()
    for name in (
        "a3c_pong_model.om",
        "autoencoder.om",
        "resnet50_om_model.json",
        "ge_proto_00035_GenerateTaskAfter.txt",
        "unet_AfterInsertEventNodes.txt",
    ):
        data = cli("summary", real / name, "--json").json
        cells = [f"{data[key]:,}" if data["source"] == "recorded" else "none" for key in data["estimate"]]
        pairs = (f"{a} / {b:,}" for a, b in zip(cells, data["estimate"].values(), strict=True))
        assert f"| `{name}` | {' | '.join(pairs)} |" in page
    assert "recorded by GE" in cli("summary", real / "autoencoder.om").out
