"""Portable operators: what each one means, apart from any file format."""

import types
from typing import Any

from gerewrite.ops import elementwise, movement, neural, reductions, reshape
from gerewrite.ops.portable import OPERATORS

# Each portable operator as an attribute, for code that is written in them.
op: Any = types.SimpleNamespace(**OPERATORS)

__all__ = ["OPERATORS", "elementwise", "movement", "neural", "op", "reductions", "reshape"]
