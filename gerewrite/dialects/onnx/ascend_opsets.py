"""Where GE's ONNX importer registers the operators that the standard does not define.

The importer looks a node up by its domain, the model's version of that domain, and its type. This goes by the published
source of its plugins, and by msit's list where a plugin is not published.
"""

from __future__ import annotations

# torch_npu exports its operators to this domain. Their types start with NPU.
NPU_DOMAIN = "npu"


def _span(first: int, last: int) -> tuple[int, ...]:
    return tuple(range(first, last + 1))


# The types that are in the default domain, by their opsets.
_PLAIN = {
    _span(8, 16): """AdaptiveAvgPool2d AdaptiveMaxPool2d BatchMatMul BatchMultiClassNMS Bucketize Corr DynSeqOuter
        EmbeddingBag GroupNormRelu Int8Conv Int8ConvRelu Int8Dequantize Int8FC Int8GivenIntTensorFill
        Int8GivenTensorFill Int8Quantize Int8Transpose MovingSumWithSigmoid PSROIPooling QuantBatchMatMul RoiExtractor
        Yolo YoloPreDetection YoloV3DetectionOutputV2 YoloV5DetectionOutput YoloxBoundingBoxDecode""",
    _span(8, 18): """AdaCast BasicGRUInplaceFillWindowCache BasicLSTMInplaceFillWindowCache BoundingBoxDecode Col2im
        PhonyConcat PhonySplit RepeatWithPad SparseToDense TransArgb""",
    _span(8, 22): "AscendAntiQuant AscendDequant AscendDequantS16 AscendQuant AscendRequant AscendRequantS16",
    _span(9, 16): "DeformableConv2D DeformableOffsets",
    _span(11, 18): "NMSRotated RoiAlignRotated",
    _span(13, 16): "Triu",
    (*_span(8, 16), 18): "LSTMP",
    (11,): "BlendFaceBgPartTwo",
    (11, 16, 17, 18): "GridSample3D GridSampleV2",
    (17,): "ResizeBicubic SwinAttentionFFN SwinAttentionScore SwinTransformerLnQKV",
}
# torch_npu's types, without their prefix, by their opsets in the default domain. All are in its own domain too.
_TORCH_NPU = {
    _span(11, 18): """AddRmsNorm AnchorResponseFlags AntiQuant AscendQuantV2 BatchNms BoundingBoxDecode
        BoundingBoxEncode Ciou Diou DropoutWithAddSoftmax DtypeCast DynamicQuant DynamicQuantV2 FastGelu FormatCast
        FusedAddRmsNorm FusedAttentionScore FusedAttentionScoreFwd Geglu Giou GridAssignPositive GroupNormSilu Gru
        Indexing Iou Lstm LstmCell Mish MultiHeadAttention NmsV4 NmsWithMask OneHot PsRoiPooling Quantize RmsNorm
        RoiAlign RotaryMul RotatedIou RotatedOverlaps ScaledMaskedSoftmax Scatter SignBitsPack SignBitsUnpack Slice
        SoftmaxCrossEntropyWithLogits YoloBoxesEncode""",
    _span(8, 18): "GroupQuant",
    _span(9, 16): "DeformableConv2d",
    (*_span(11, 16), 19): "PromptFlashAttention",
}
# The versions of its domain at which each is registered, by domain and type.
OPSETS: dict[tuple[str, str], tuple[int, ...]] = {
    **{("", type): opsets for opsets, types in _PLAIN.items() for type in types.split()},
    **{("", f"NPU{type}"): opsets for opsets, types in _TORCH_NPU.items() for type in types.split()},
    **{(NPU_DOMAIN, f"NPU{type}"): (1,) for types in _TORCH_NPU.values() for type in types.split()},
    ("", "NPUWeightQuantBatchMatmulV2"): _span(11, 19),
    (NPU_DOMAIN, "WeightQuantBatchMatmulV2"): (1,),
    (NPU_DOMAIN, "NPUGeluV2"): (1,),
    ("mmdeploy", "NMSRotated"): (1,),
    ("mmdeploy", "RoiAlignRotated"): (1,),
    ("onnxinfer", "LSTMP"): (1,),
}


def importer_opsets(type: str, domain: str = "") -> tuple[int, ...] | None:
    """The versions of `domain` at which atc's ONNX importer takes an operator that is not in ONNX's standard.

    They are in order, and may have gaps. None for a type that it does not register there, and for a standard one.
    """
    return OPSETS.get(("" if domain == "ai.onnx" else domain, type))


def why_refused(type: str, domain: str, opset: int) -> str | None:
    """Why the importer would not find its plugin for one of these types."""
    opsets = OPSETS[domain, type]
    if opset in opsets:
        return None
    if domain:
        return f"GE's importer takes {type} only at version 1 of the domain {domain}"
    is_span = len(opsets) > 1 and opsets == _span(opsets[0], opsets[-1])
    listed = f"{opsets[0]} to {opsets[-1]}" if is_span else ", ".join(map(str, opsets))
    return f"GE's importer takes {type} at opset{'s' * (len(opsets) > 1)} {listed}, and the model has {opset}"
