"""The files that GE and TorchAir write: a reader and a writer for each."""
