"""The kinds of operators, as far as they differ in what rounding does to them."""

from __future__ import annotations

from collections.abc import Collection, Iterator

from gerewrite import Graph, Node, Trait

# They compute nothing in float32 that could be halved: no result has the dtype of an operand.
NEUTRAL = frozenset({"Cast", "Const", "Constant", "ConstantOfShape", "Data", "IsNaN", "NetOutput", "Shape", "Size"})
PRODUCTS = frozenset({"Attention", "Conv", "ConvTranspose", "Einsum", "Gemm", "Linear", "MatMul"})
# These bring any number back into range.
BOUNDED = frozenset({"Cos", "Erf", "HardSigmoid", "Sigmoid", "Sign", "Sin", "Softmax", "Softsign", "Tanh"})
SUMS = frozenset({"ReduceL1", "ReduceProd", "ReduceSum", "ReduceSumSquare"})
REDUCTIONS = SUMS | {"GlobalAveragePool", "ReduceMax", "ReduceMean", "ReduceMin"}
COPIES = frozenset({"Cast", "Expand", "Identity", "Reshape", "Slice", "Squeeze", "Tile", "Transpose", "Unsqueeze"})
_OTHER_ARITHMETIC = frozenset({"CumSum", "Mod", "Pad", "PRelu", "Scatter", "ScatterElements", "ScatterND", "Trilu"})
# The operators whose floats, from this port on, are sizes, bounds or indices.
_FIRST_SIZE_PORT = {"OneHot": 0, "Range": 0, "Resize": 1, "Upsample": 1}


def name_of(node: Node) -> str:
    """The name of its portable operator, or else its own type."""
    call = node.portable()
    return node.type if call is None else call.op.name


def is_named(node: Node, words: Collection[str]) -> bool:
    """Whether one of the words is its operator, its name or that of a result."""
    names = {name_of(node), node.type, node.name, *(value.name for value in node.outputs)}
    return not names.isdisjoint(words)


def is_arithmetic(node: Node) -> bool:
    """Whether its results are about as large, and as exact, as its operands let them be."""
    name = name_of(node)
    is_local = bool(node.traits & (Trait.ELEMENTWISE | Trait.REARRANGES))
    return is_local or name in REDUCTIONS or name in _OTHER_ARITHMETIC


def is_opaque(node: Node) -> bool:
    """Whether nothing is known here of what it does with its operands."""
    return node.portable() is None and node.type not in NEUTRAL and not node.subgraphs


def is_outer_product(node: Node) -> bool:
    """Whether it multiplies each number of one operand by each of the other, and sums nothing."""
    return name_of(node) == "MatMul" and (node.in_ports[0].value.shape or ())[-1:] == (1,)


def size_ports(node: Node) -> range:
    """The ports at which a float is a size, a bound or an index, and so is never halved."""
    first = _FIRST_SIZE_PORT.get(name_of(node))
    return range(0) if first is None else range(first, len(node.inputs))


def running_order(graph: Graph) -> Iterator[Node]:
    """The nodes of a subgraph come just before the node that runs it."""
    for node in graph.topological_order():
        for subgraph in node.subgraphs:
            yield from running_order(subgraph)
        yield node
