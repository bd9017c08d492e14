"""GE's formats, which say what the axes of a tensor mean."""

from __future__ import annotations

from gerewrite import Graph, Node, Value, graph_pass, is_movable

_SENSITIVE = ("Conv2D", "Conv2DV2", "DepthwiseConv2D", "MaxPool", "MaxPoolV3", "AvgPool", "AvgPoolV2", "BatchNorm")
_IMAGES = ("NCHW", "NHWC")


@graph_pass
def spread_formats(graph: Graph) -> None:
    """Carry NCHW or NHWC from convolutions and poolings through the elementwise operators around them."""
    if graph.dialect != "ge":
        return
    stack: list[tuple[Value, str]] = []
    for node in (node for type in _SENSITIVE for node in graph.find(type)):
        if node.in_ports and is_movable(node) and (format := node.get_input_desc(0).format) in _IMAGES:
            stack += [(node.in_ports[0].value, format), (node.outputs[0], format)]
    seen = set()
    while stack:
        value, format = stack.pop()
        if value in seen or value.rank != 4 or value.format not in ("ND", format):
            continue
        seen.add(value)
        for node in filter(None, (value.producer, *(use.node for use in value.uses))):
            if _is_elementwise(node):
                stack += [(each, format) for each in (*node.outputs, *(port.value for port in node.in_ports))]
                _label(node, format)


def _is_elementwise(node: Node) -> bool:
    call = node.portable()
    # A desc wins over an operator's own `data_format`, so a new one could change what another reader computes.
    is_read_freely = all(
        "data_format" not in use.node.attrs or use.node.type in _SENSITIVE
        for value in node.outputs
        for use in value.uses
    )
    return call is not None and call.op.elementwise and is_read_freely and is_movable(node)


def _label(node: Node, format: str) -> None:
    """Give the node's images that format, unless a convolution or a pooling reads its result in another."""
    readers = [use.node.get_input_desc(use.index).format for use in node.outputs[0].uses if use.node.type in _SENSITIVE]
    if any(each != format for each in readers):
        return
    for port in node.in_ports:
        if port.value.rank == 4 and (desc := node.get_input_desc(port.index)).format == "ND":
            node.update_input_desc(port.index, desc.replace(format=format, origin_format=format))
    if node.outputs[0].rank == 4 and (desc := node.get_output_desc(0)).format == "ND":
        node.update_output_desc(0, desc.replace(format=format, origin_format=format))
