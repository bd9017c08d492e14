"""Steps with subgraphs, and local functions."""

import math

from onnx import helper

from . import layout, sizes
from .builder import BOOL, FLOAT, INT64, Builder, Size, declare, is_small, labels, most, replaced


def own(b, value):
    """A subgraph's output has to be made by one of its nodes."""
    return b.add("Identity", value, span=value.span)


def work(b, x, depth):
    """One or two steps of a body."""
    b.tensors.append(x)
    steps = layout.STEPS + sizes.STEPS + [branch] * 4 * (depth == 0)
    for _ in range(b.pick(1, 1, 2)):
        step = b.pick(*steps)
        result = branch(b, x, depth + 1) if step is branch else step(b, x)
        if result and is_small(result):
            x = result
            b.tensors.append(x)
    return x


def condition(b):
    exact = b.tensor(lambda x: not x.rounded)
    if b.chance(0.25):
        return b.const(b.chance(0.5), BOOL)
    if not b.in_function and b.chance(0.15):
        return b.input([], BOOL)
    if exact and b.chance(0.25):
        total = b.add("ReduceSum", exact, keepdims=0, dims=[])
        return b.add("Greater", total, b.const(0.1, FLOAT), dtype=BOOL)
    return sizes.compare(b, sizes.expression(b))


def branch(b, x, depth=0):
    """An If that gives a tensor and a size. Before opset 11, its branches must agree on shapes."""
    test = condition(b)
    builders = [b.nested(), b.nested()]
    results = [work(inner, x, depth) if b.opset >= 11 else layout.clip(inner, x) for inner in builders]
    if results[0].rank != results[1].rank:
        results = [layout.flatten(inner, result) for inner, result in zip(builders, results, strict=True)]
    # One name in two branches does not make their sizes equal.
    stated = ["s0"] + [None] * (results[0].rank - 1) if b.chance(0.3) else None
    graphs = []
    for inner, result in zip(builders, results, strict=True):
        outputs = [declare(own(inner, result), stated), declare(own(inner, sizes.expression(inner)), [1])]
        graphs.append(inner.graph([], outputs))
    pairs = zip(results[0].dims, results[1].dims, strict=True)
    dims = [left if left == right else b.unknown(max(most(left), most(right))) for left, right in pairs]
    tensor = b.value("v", dims, rounded=any(result.rounded for result in results))
    size = b.value("v", [1], INT64, span=sizes.WIDE)
    b.node("If", [test], [tensor, size], then_branch=graphs[0], else_branch=graphs[1])
    b.sizes.append(size)
    return tensor


def next_carried(body, carried, x, axis, change):
    if change == "grow":
        return body.add("Concat", carried, body.pick(x, carried), axis=axis)
    if change == "shrink":
        return body.add_with("Slice", carried, {"starts": [1], "ends": [sizes.INT_MAX], "axes": [axis]})
    return body.add("Add", layout.clip(body, carried), x)


def loop(b, x):
    """A Loop of up to three trips that carries a tensor and a total of sizes, and lists a size for each trip."""
    if b.chance(0.35):
        x = b.weights(*b.pick([0], [1], [2], [1, 2], [0, 2], [3, 1]))
    axis = b.axis(x)
    change = b.pick("grow", "grow", "shrink", "keep")
    dims = x.dims if change == "keep" else replaced(x.dims, axis, b.unknown(8 * most(x.dims[axis]) + 8))
    trips = b.scalar(sizes.count(b, 3)) if b.chance(0.5) else b.const(b.pick(0, 1, 2, 3, 3))

    body = b.nested()
    trip, going = body.value("trip", [], INT64), body.value("going", [], BOOL)
    carried = body.value("carried", dims, rounded=x.rounded)
    total = body.value("total", [1], INT64, span=sizes.WIDE)
    seen = work(body, carried, depth=1) if is_small(carried) and b.chance(0.5) else carried
    size = sizes.read_dim(body, seen, axis if seen is carried else body.axis(seen))
    body.sizes += [size, total]
    go_on = body.add("Less", trip, body.const(1), dtype=BOOL) if b.chance(0.2) else own(body, going)
    # The shape of the start, which holds in the first trip at least.
    stated = labels(x.dims) if b.chance(0.6) else None
    outputs = [
        declare(go_on),
        declare(next_carried(body, carried, x, axis, change)),
        declare(body.add("Add", total, size), [1]),
        declare(own(body, sizes.expression(body)), [1]),
    ]
    graph = body.graph([declare(trip), declare(going), declare(carried, stated), declare(total, [1])], outputs)

    final = b.value("v", dims, rounded=x.rounded)
    final_total = b.value("v", [1], INT64, span=sizes.WIDE)
    listed = b.value("v", [b.unknown(3), 1], INT64)
    b.node("Loop", [trips, b.const(b.chance(0.95), BOOL), x, b.const([0])], [final, final_total, listed], body=graph)
    b.sizes.append(final_total)
    b.outputs.append(listed)
    return final


def scan(b, x):
    """A running sum along an axis, scaled by a captured size."""
    if x.rank < 2 or math.prod(map(most, x.dims)) > 2000:
        return None
    axis = b.axis(x)
    # onnxruntime crashes on a Scan of an empty tensor.
    pads = [int(dim == 0 or isinstance(dim, Size)) for dim in x.dims]
    if any(pads):
        dims = [b.unknown(most(dim) + 1) if pad else dim for dim, pad in zip(x.dims, pads, strict=True)]
        x = b.add_with("Pad", x, {"pads": pads + [0] * x.rank}, dims=dims)
    row_dims = replaced(x.dims, axis)
    start = b.add_with("ReduceSum", x, {"axes": [axis]}, keepdims=0, dims=row_dims)
    factor = sizes.read_dim(b, x, b.axis(x))

    body = b.nested()
    state, row = body.value("state", row_dims, rounded=True), body.value("row", row_dims, rounded=x.rounded)
    scaled = body.add("Mul", layout.clip(body, row), body.cast(factor, FLOAT))
    summed = body.add("Add", state, scaled)
    emitted = body.add("Mul", summed, body.cast(sizes.read_dim(body, row, body.axis(row)), FLOAT))
    stated = labels(row_dims) if b.chance(0.5) else None
    graph = body.graph([declare(state, stated), declare(row, stated)], [declare(summed), declare(emitted)])

    final = b.value("v", row_dims, rounded=True)
    stacked = b.value("v", [x.dims[axis], *row_dims], rounded=True)
    attributes = {"num_scan_inputs": 1, "scan_input_axes": [axis], "scan_input_directions": [b.pick(0, 1)]}
    b.node("Scan", [start, x], [final, stacked], body=graph, **attributes)
    b.keep(final)
    return stacked


def call(b, x):
    """Define a function and call it, perhaps a second time on a tensor of another length."""
    body = Builder(b.rng, b.opset, b.shared, in_function=True)
    dims = [b.unknown(2 * most(x.dims[0])), *x.dims[1:]]
    parameter = body.value("parameter", dims, rounded=x.rounded)
    result = own(body, work(body, parameter, depth=0))
    name = b.name("Function")
    imports = [helper.make_opsetid("", b.opset)]
    b.shared.functions.append(helper.make_function("local", name, [parameter.name], [result.name], body.nodes, imports))

    def apply(argument):
        result_dims = [dim if isinstance(dim, int) else b.unknown(dim.most) for dim in result.dims]
        return b.add(name, argument, domain="local", dims=result_dims, rounded=result.rounded)

    if b.chance(0.5):
        b.keep(apply(b.add("Concat", x, x, axis=0, dims=dims)))
    return apply(x)


STEPS = [branch, branch, branch, loop, loop, loop, scan, call]
