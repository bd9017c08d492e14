"""Runs a throwaway model: in onnxruntime where that is installed and can, else in ONNX's reference evaluator."""

from __future__ import annotations

import functools
import re
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import onnx

from gerewrite.ir.desc import Array

Feeds = Mapping[str, Array]
Runner = Callable[[Feeds], list[Array]]


class RunError(Exception):
    """A model does not load, or fails on these inputs."""


@functools.cache
def onnxruntime() -> Any:
    """The module, or None if it is not installed."""
    try:
        import onnxruntime
    except ImportError:
        return None
    return onnxruntime


def in_onnxruntime(model: onnx.ModelProto, *, threads: int = 1) -> Runner:
    """Load a model with all optimisation off, since that is rewriting too."""
    runtime, count = onnxruntime(), len(model.graph.output)
    options = runtime.SessionOptions()
    options.graph_optimization_level = runtime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = threads, 4
    options.enable_cpu_mem_arena = options.enable_mem_pattern = False
    # Even so it drops a Cast that a second one undoes, unless the value between them is an output.
    casts = {node.output[0] for node in model.graph.node if node.op_type == "Cast"}
    if between := [node.input[0] for node in model.graph.node if node.op_type == "Cast" and node.input[0] in casts]:
        original, model = model, onnx.ModelProto()
        model.CopyFrom(original)
        model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in dict.fromkeys(between))
    try:
        session = runtime.InferenceSession(model.SerializeToString(), options, providers=["CPUExecutionProvider"])
    except Exception as error:
        raise RunError(_cause(error)) from None
    inputs, outputs = [info.name for info in model.graph.input], [info.name for info in model.graph.output[:count]]

    def run(feeds: Feeds) -> list[Array]:
        try:
            return _tensors(session.run(outputs, {name: feeds[name] for name in inputs}))
        except Exception as error:
            raise RunError(_cause(error)) from None

    return run


def in_reference(model: onnx.ModelProto, numpy_ops: Mapping[str, Any]) -> Runner:
    """Load a model in the evaluator that ships with `onnx`, with its known faults mended."""
    from onnx.reference import ReferenceEvaluator

    from gerewrite.analysis.numeric import reference

    try:
        evaluator = ReferenceEvaluator(model, new_ops=reference.overrides(model, numpy_ops))
    except Exception as error:
        raise RunError(_cause(error)) from None
    inputs = [info.name for info in model.graph.input]

    def run(feeds: Feeds) -> list[Array]:
        try:
            with np.errstate(all="ignore"), warnings.catch_warnings():
                warnings.simplefilter("ignore")
                return _tensors(evaluator.run(None, {name: feeds[name] for name in inputs}))
        except Exception as error:
            raise RunError(_cause(error.__cause__ or error)) from None

    return run


def _tensors(results: Any) -> list[Array]:
    if not all(isinstance(result, np.ndarray | np.generic) for result in results):
        raise RunError("a result is not a tensor")
    return [np.asarray(result) for result in results]


def _cause(error: BaseException) -> str:
    text = " ".join(str(error).split())
    text = re.sub(r"^\[ONNXRuntimeError\] : \d+ : \w+ : |Non-zero status code returned.*?Status Message: ", "", text)
    return re.sub(r"\S*/\S+\.(cc|h):\d+ .*?\)( const)?( \[with .*?\])? ", "", text)[:240] or type(error).__name__
