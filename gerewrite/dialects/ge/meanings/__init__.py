"""What the GE operators that are no single portable operator compute, written in portable ones.

A meaning runs on stand-ins to infer a node's types, and on a scratch ONNX graph to check its numbers.
"""

# The modules are imported for the meanings that they register.
from gerewrite.dialects.ge.meanings import attention, device_formats, images, pytorch, quantisation, transformer  # noqa: F401
from gerewrite.dialects.ge.meanings.general import infer_in_any_format
from gerewrite.dialects.ge.meanings.registry import MEANINGS

__all__ = ["MEANINGS", "infer_in_any_format"]
