"""ONNX: binary and text files, with external data, subgraphs and functions."""
