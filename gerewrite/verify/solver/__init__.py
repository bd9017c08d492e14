"""Proves two regions equal for all inputs, or suggests an input on which they differ. Needs `z3-solver`."""
