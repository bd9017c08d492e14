"""A whole plugin: gerewrite apply model.onnx --plugin abs_plugin.py --pass abs_before_add -o out.onnx"""

from gerewrite import Graph, Pass, graph_pass, hookimpl, op


@graph_pass(preserves="signature")
def abs_before_add(graph: Graph) -> None:
    """Put an Abs on every edge from a Const to an Add."""
    for add in graph.find(op.Add):
        for port in add.in_ports:
            if port.value.is_const:
                graph.insert(op.Abs, before=port)


@hookimpl
def run_custom_pass_before_infer_shape() -> list[Pass]:
    return [abs_before_add]
