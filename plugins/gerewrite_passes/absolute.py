"""The two edits of GE's guide to graph modification. They change results, and say so."""

from gerewrite import Graph, graph_pass, op


@graph_pass(preserves="signature")
def insert_abs(graph: Graph) -> None:
    """Put an Abs on every edge from a Const to an Add."""
    for add in graph.find(op.Add):
        for port in add.in_ports:
            if port.value.is_const:
                graph.insert(op.Abs, before=port)


@graph_pass(preserves="signature")
def remove_abs(graph: Graph) -> None:
    """Take out every Abs that stands between a Const and an Add."""
    for add in graph.find(op.Add):
        for port in add.in_ports:
            node = port.value.producer
            if node is None or not node.is_a(op.Abs) or not any(each.value.is_const for each in node.in_ports):
                continue
            # An Abs that has other readers stays for them.
            if all(use.node.is_a(op.Add) for use in port.value.uses):
                node.graph.bypass(node)
            else:
                graph.reconnect(port, node.in_ports[0].value)
