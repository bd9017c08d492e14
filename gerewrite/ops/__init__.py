"""Portable operators: what each one means, apart from any file format. `library` declares them."""

from gerewrite.ops import library
from gerewrite.ops.portable import OPERATORS, op

__all__ = ["OPERATORS", "library", "op"]
