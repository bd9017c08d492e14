"""Whether a node is what its operator's declaration describes."""

from __future__ import annotations

from abc import ABC, abstractmethod

from gerewrite.ir.node import Node


class Declarations(ABC):
    """What one dialect declares of its operators. A node of an undeclared operator departs from nothing."""

    @abstractmethod
    def is_note(self, node: Node, name: str) -> bool:
        """Whether an attribute is a note for some tool, which has no say in what any node computes."""

    @abstractmethod
    def has_unknown_attribute(self, node: Node) -> bool:
        """Whether an attribute may change the result in a way that nothing here knows. Such a node is opaque."""

    @abstractmethod
    def is_malformed(self, node: Node) -> bool:
        """Whether it has the wrong ports, lacks a required attribute, or has one of the wrong kind."""
