"""How a node of each standard operator is written at an earlier opset, so that it computes what it did.

`calls` does what follows from the schemas alone. The other modules have the changes that take more, by operator.
"""

from gerewrite.dialects.onnx.downgrades import arithmetic, fourier, indexing, layers, quantization, shapes
from gerewrite.dialects.onnx.downgrades.calls import respell

__all__ = ["arithmetic", "fourier", "indexing", "layers", "quantization", "respell", "shapes"]
