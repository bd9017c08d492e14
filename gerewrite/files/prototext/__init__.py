"""Protobuf's text format, in which GE writes its dumps and Caffe its networks.

Protobuf's own parser is slow, and refuses a field that the schema lacks. Ours goes straight to the wire format, and
keeps such a field as text under a spare field number, where the printer finds it again.
"""

from gerewrite.files.prototext.encoder import from_tree, parse
from gerewrite.files.prototext.printer import write

__all__ = ["from_tree", "parse", "write"]
