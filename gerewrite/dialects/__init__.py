"""ONNX, GE and Caffe: their formats, and how each writes the portable operators."""
