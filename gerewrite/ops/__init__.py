"""Portable operators: what each one means, apart from any file format."""

from gerewrite.ops import elementwise, movement, neural, reductions
from gerewrite.ops.portable import OPERATORS

__all__ = ["OPERATORS", "elementwise", "movement", "neural", "reductions"]
