"""Runs models for the checks, in onnxruntime or in ONNX's reference evaluator."""
