"""The same edit with GE's own calls, step by step as its guide to graph modification makes it."""

from gerewrite import Graph, Pass, graph_pass, hookimpl, op


@graph_pass(preserves="signature")
def wire_in_abs(graph: Graph) -> None:
    """Cut each edge from a Const to an Add, and join its ends through a new Abs."""
    for add in graph.find(op.Add):
        for port in add.in_ports:
            value = port.value
            if not value.is_const or (const := value.producer) is None:
                continue
            graph.remove_edge(const, value.index, add, port.index)
            absolute = graph.add_node(op.Abs)
            # Optional: descs that are left unset are inferred.
            desc = const.get_output_desc(value.index)
            absolute.update_input_desc(0, desc)
            absolute.update_output_desc(0, desc)
            graph.add_data_edge(const, value.index, absolute, 0)
            graph.add_data_edge(absolute, 0, add, port.index)


@graph_pass(preserves="signature")
def wire_out_abs(graph: Graph) -> None:
    """Remove each Abs of a Const. That cuts its edges, so join the ends again."""
    for absolute in graph.find(op.Abs):
        value, readers = absolute.in_ports[0].value, absolute.outputs[0].uses
        if value.is_const and value.producer is not None:
            graph.remove_node(absolute)
            for port in readers:
                graph.add_data_edge(value.producer, value.index, port.node, port.index)


@hookimpl
def run_custom_pass_before_infer_shape() -> list[Pass]:
    return [wire_in_abs, wire_out_abs]
