"""A grouped Conv2D -> one Conv2D per group, in GE's own API."""

from typing import Any

from ge.es import GraphBuilder
from ge.es.math import Concat, Split
from ge.es.nn import Conv2D
from ge.passes import DecomposePass, PassStage, infer_shape, register_decompose_pass


@register_decompose_pass(name="UngroupConv", stage=PassStage.AFTER_INFER_SHAPE, op_types=["Conv2D"])
class UngroupConv(DecomposePass):
    """Run each group of a convolution apart."""

    def meet_requirements(self, node: Any) -> bool:
        return bool(node.get_attr("groups") > 1 and node.get_attr("data_format") == "NCHW")

    def replacement(self, node: Any) -> Any:
        builder, groups = GraphBuilder("groups"), node.get_attr("groups")
        attrs = {key: node.get_attr(key) for key in ("strides", "pads", "dilations", "data_format")}
        # The image splits along its channels, and the filter and any bias along their first axis.
        operands = builder.create_inputs(node.get_inputs_size())
        parts = [Split(int(k == 0), each, groups, num_split=groups) for k, each in enumerate(operands)]
        graph = builder.build_and_reset(
            [Concat(1, [Conv2D(*group, **attrs) for group in zip(*parts, strict=True)], N=groups)]
        )
        infer_shape(graph, node)
        return graph
