"""The random inputs of a check: their sizes and their elements."""
