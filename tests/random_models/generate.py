"""Makes the model of a seed, and the inputs to run it on."""

import random
from dataclasses import dataclass

import numpy as np
import onnx
from onnx import helper, numpy_helper

from . import control, layers, layout, masks, sizes
from .builder import BOOL, FLOAT, INT64, LARGEST_SYMBOL, Builder, Shared, Size, declare, labels

OPSETS = [*range(9, 24), 13, 17, 17, 18, 18, 20, 21, 23, 23]
FEWEST_NODES, MOST_NODES = 5, 40


@dataclass(frozen=True)
class Sample:
    sizes: dict
    feeds: dict


@dataclass(frozen=True)
class Case:
    seed: int
    model: onnx.ModelProto
    samples: list
    values: dict  # What the generator knows of each value, by name.


def generate(seed):
    rng = random.Random(seed)
    opset = rng.choice(OPSETS)
    while True:
        b = Builder(rng, opset, Shared())
        take_steps(b)
        outputs = choose_outputs(b)
        if outputs and FEWEST_NODES <= operators(b) <= MOST_NODES:
            break
    model = assemble(b, outputs)
    return Case(seed, model, draw_samples(rng, b.shared.inputs), b.shared.values)


def operators(b):
    return sum(node.op_type != "Constant" for node in b.nodes)


def take_steps(b):
    for _ in range(b.pick(1, 1, 2)):
        b.tensors.append(b.input([b.any_dim() for _ in range(b.pick(1, 2, 2, 3, 3))]))
    # Each model leans its own way, so that some are dense in one kind of step.
    families = [sizes.STEPS, layout.STEPS, layers.STEPS, masks.STEPS, control.STEPS]
    weights = [weight * b.pick(0.3, 1, 3) for weight in (4, 3.5, 2, 0.5, 1.5)]
    goal = b.rng.randint(4, 24)
    while operators(b) < goal:
        [family] = b.rng.choices(families, weights)
        result = b.rng.choice(family)(b, b.tensor())
        if result:
            b.keep(result)


def choose_outputs(b):
    """Nearly all that nothing reads, a little of what is read, and shapes."""
    made = {name for node in b.nodes for name in node.output}
    read = {name for node in b.nodes for name in node.input}
    outputs = list(b.outputs)
    for value in b.tensors + b.sizes:
        if b.chance(0.1 if value.name in read else 0.95):
            outputs.append(value)
    outputs = [value for value in outputs if value.name in made]
    shapes = [b.shape(x) for x in b.tensors if x.name in made and b.chance(0.4)]
    return list(dict.fromkeys(outputs + shapes))


def stale_shape(b, value):
    """What an exporter may leave behind: the sizes of its trace, or an input's name on another size."""
    if b.chance(0.5):
        traced = b.pick(1, 2)
        return [traced if isinstance(dim, Size) else dim for dim in value.dims]
    return borrowed_names(b, value)


def borrowed_names(b, value):
    return [dim.label or b.pick("N", "M") if isinstance(dim, Size) else dim for dim in value.dims]


def assemble(b, outputs):
    borrows = b.chance(0.25)
    declared = [declare(value, borrowed_names(b, value) if borrows else None) for value in outputs]
    graph = b.graph([declare(value, labels(value.dims)) for value in b.shared.inputs], declared)
    for value in b.shared.inputs:
        # A default that each run overrides.
        if value.dtype == INT64 and b.chance(0.5):
            graph.initializer.append(numpy_helper.from_array(np.array([2], np.int64), value.name))
    if b.chance(0.25):
        inner = [x for x in dict.fromkeys(b.tensors) if x not in outputs and x not in b.shared.inputs]
        graph.value_info.extend(declare(x, stale_shape(b, x)) for x in inner if b.chance(0.6))
    if b.chance(0.5):
        for index, node in enumerate(graph.node):
            node.name = f"node{index}"
    imports = [helper.make_opsetid("", b.opset)]
    ir_version = max(8, helper.find_min_ir_version_for(imports))
    if b.shared.functions:
        imports.append(helper.make_opsetid("local", 1))
    return helper.make_model(graph, opset_imports=imports, functions=b.shared.functions, ir_version=ir_version)


def terms(dim):
    return dim.name.split(" + ")


def draw_samples(rng, inputs):
    """Sizes that differ, all 1, all 0, small ones, even ones, and each symbol in turn at 0."""
    symbols = {term for value in inputs for dim in value.dims if isinstance(dim, Size) for term in terms(dim)}
    symbols = sorted(symbols | {value.name for value in inputs if value.dtype == INT64})
    different = rng.sample(range(2, LARGEST_SYMBOL + 1), LARGEST_SYMBOL - 1)
    assignments = [{symbol: different[index % len(different)] for index, symbol in enumerate(symbols)}]
    assignments += [dict.fromkeys(symbols, size) for size in (1, 0)]
    assignments.append({symbol: rng.randint(1, 3) for symbol in symbols})
    assignments.append({symbol: rng.randrange(2, LARGEST_SYMBOL + 1, 2) for symbol in symbols})
    for empty in symbols:
        assignments.append({symbol: rng.randint(1, LARGEST_SYMBOL) for symbol in symbols} | {empty: 0})
    numbers = np.random.default_rng(rng.getrandbits(32))
    return [Sample(each, {value.name: draw(numbers, value, each) for value in inputs}) for each in assignments]


def size_of(numbers, dim, assignment):
    if not isinstance(dim, Size):
        return dim
    if dim.stretches and numbers.random() < 0.5:
        return 1
    return min(sum(assignment[term] for term in terms(dim)), dim.most)


def draw(numbers, value, assignment):
    if value.dtype == BOOL:
        return np.array(numbers.random() < 0.5)
    if value.dtype == INT64:
        return np.array([assignment[value.name]], np.int64)
    assert value.dtype == FLOAT
    shape = [size_of(numbers, dim, assignment) for dim in value.dims]
    return (numbers.integers(-12, 13, shape) / 4).astype(np.float32)
