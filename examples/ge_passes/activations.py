"""Relu(ConcatV2(xs)) -> ConcatV2(Relu(x) for each x), in GE's own API. A pattern cannot hold a dynamic operator."""

from typing import Any

from ge.es import GraphBuilder
from ge.es.math import ConcatV2
from ge.es.nn import Relu
from ge.passes import (
    FusionBasePass,
    PassStage,
    SubgraphBoundary,
    SubgraphInput,
    SubgraphOutput,
    SubgraphRewriter,
    register_fusion_pass,
)


@register_fusion_pass(name="ReluBeforeConcat", stage=PassStage.BEFORE_INFER_SHAPE)
class ReluBeforeConcat(FusionBasePass):
    """Move a Relu up through a ConcatV2."""

    def run(self, graph: Any, context: Any) -> None:
        for concat in [node for node in graph.get_direct_nodes() if node.type == "ConcatV2"]:
            readers = [node for node, _ in concat.get_out_data_nodes_and_port_indexes(0)]
            if [node.type for node in readers] != ["Relu"]:
                continue
            boundary, builder = SubgraphBoundary(), GraphBuilder("moved")
            for port in range(concat.get_inputs_size()):
                boundary.add_input(port, SubgraphInput([(concat, port)]))
            boundary.add_output(0, SubgraphOutput(readers[0], 0))
            *xs, axis = builder.create_inputs(concat.get_inputs_size())
            moved = ConcatV2([Relu(x) for x in xs], axis, N=len(xs))
            SubgraphRewriter.replace(boundary, builder.build_and_reset([moved]), context=context)
