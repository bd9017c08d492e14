"""Whose fault it is when a shape function raises: the model's, nobody's, ours or a plugin's."""

from __future__ import annotations

from collections.abc import Sequence

from gerewrite.dialects.declarations import Declarations
from gerewrite.errors import InferenceError, SpellingError, SymbolicDimError
from gerewrite.ir.desc import Facts
from gerewrite.ir.node import Node
from gerewrite.ops.portable import Inapplicable, Mismatch

# Each says on purpose that too little is known: of the node, of a dtype for a literal, or of a size.
DECLINED = (Inapplicable, SpellingError, SymbolicDimError)


def unknown_or_raise(error: Exception, node: Node, declarations: Declarations) -> Sequence[Facts]:
    """No facts, if a built-in shape function declined or was given a malformed node. Anything else is raised.

    A node is compared with its declaration only here, so that the well-formed ones pay nothing.
    """
    if isinstance(error, Mismatch | InferenceError):
        raise error
    if isinstance(error, DECLINED) or declarations.is_malformed(node):
        return ()
    raise failure(error, node.type, node.label, "gerewrite") from error


def failure(error: Exception, operator: str, site: str, culprit: str) -> InferenceError:
    """The error for a shape function that raised."""
    return InferenceError(
        f"the shape function of {operator} raised {type(error).__name__} at {site}: {error}; "
        f"this is a fault of {culprit}, not of the model"
    )
