"""What follows from a graph: its types, its invariants, its numbers."""
