"""GE graphs: their operators, and the files that GE and TorchAir write."""
