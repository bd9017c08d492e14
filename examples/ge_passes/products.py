"""MatMul + Add -> GEMM, in GE's own API. This file also runs under CANN."""

from typing import Any

from ge.es import GraphBuilder
from ge.es.math import GEMM, MatMul
from ge.graph import DataType
from ge.passes import PassStage, PatternFusionPass, create_pattern, register_fusion_pass

FLOATS = (DataType.DT_FLOAT, DataType.DT_FLOAT16)


@register_fusion_pass(name="MatMulAddToGemm", stage=PassStage.AFTER_INFER_SHAPE)
class MatMulAddToGemm(PatternFusionPass):
    """Fuse a MatMul and the Add after it."""

    def patterns(self) -> Any:
        builder = GraphBuilder("matmul_add")
        a, b, c = builder.create_inputs(3)
        product = MatMul(a, b, None)
        total = product + c
        yield create_pattern(builder.build_and_reset([total])).capture_tensor(product).capture_tensor(total)

    def meet_requirements(self, match_result: Any) -> bool:
        product, total = (match_result.get_captured_tensor(k).node.get_output_desc(0) for k in (0, 1))
        return bool(product.data_type in FLOATS and product.shape == total.shape and -1 not in total.shape)

    def replacement(self, inputs: Any, match_result: Any) -> Any:
        matmul = match_result.get_captured_tensor(0).node
        flags = {"transpose_a": matmul.get_attr("transpose_x1"), "transpose_b": matmul.get_attr("transpose_x2")}
        return GEMM(*inputs[:3], 1.0, 1.0, **flags)
