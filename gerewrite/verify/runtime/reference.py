"""ONNX's reference evaluator, with our own operators for those that it gets wrong, and custom ones in NumPy."""

from __future__ import annotations

import math
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import onnx
from onnx.reference import ReferenceEvaluator
from onnx.reference.op_run import OpRun

from gerewrite.ir.attrs import plain
from gerewrite.ir.desc import Array


def load(model: onnx.ModelProto, numpy_ops: Mapping[str, Any]) -> Callable[[dict[str, Any]], list[Any]]:
    """The model as a function of its inputs."""
    evaluator = ReferenceEvaluator(model, new_ops=_overrides(model, numpy_ops))

    def run(arrays: dict[str, Any]) -> list[Any]:
        with np.errstate(all="ignore"), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return list(evaluator.run(None, arrays))

    return run


def _overrides(model: onnx.ModelProto, numpy_ops: Mapping[str, Any]) -> list[Any]:
    """The classes that replace or extend the evaluator's own for this model."""
    opset = next((entry.version for entry in model.opset_import if not entry.domain), 0)
    classes = [_operator("Erf", "", _erf), _operator("Gelu", "", _gelu), _operator("Div", "", _divide)]
    classes.append(_operator("AveragePool", "", _average_pool))
    if opset < 13:
        classes += [_operator(name, "", _flattening(name)) for name in ("Softmax", "LogSoftmax", "Hardmax")]
    if opset < 7:
        classes.append(_operator("Dropout", "", _old_dropout))
    if 7 <= opset < 14:
        classes.append(_operator("BatchNormalization", "", _batch_norm))
    for name, (op, attrs) in numpy_ops.items():
        classes.append(
            _operator(name, op.domain, lambda _, *inputs, op=op, attrs=attrs: op.numpy(*inputs, **plain(attrs)))
        )
    return classes


def _operator(name: str, domain: str, function: Callable[..., Any]) -> type:
    """`function` takes the attributes that the node states, then its inputs."""

    def run(self: Any, *inputs: Array, **attrs: Any) -> tuple[Array, ...]:
        spelled = {each.name: attrs.get(each.name) for each in self.onnx_node.attribute}
        results = function(spelled, *inputs)
        return tuple(map(np.asarray, results if isinstance(results, tuple | list) else [results]))

    return type(name, (OpRun,), {"op_domain": domain, "op_schema": None, "_run": run})


def _average_pool(attrs: Mapping[str, Any], x: Array) -> Array:
    """The evaluator's own takes a NaN for padding, and leaves it out of the mean."""
    pool = ReferenceEvaluator(onnx.helper.make_node("AveragePool", ["x"], ["y"], **attrs))
    is_nan = np.isnan(x)
    (mean,) = pool.run(None, {"x": x})
    if is_nan.any():
        (share_of_nans,) = pool.run(None, {"x": is_nan.astype(x.dtype)})
        mean = np.where(np.asarray(share_of_nans) > 0, np.nan, mean)
    return np.asarray(mean, x.dtype)


def _erf(attrs: Mapping[str, Any], x: Array) -> Any:
    """The evaluator's own has only single precision."""
    return np.vectorize(math.erf, otypes=["d"])(x.astype("d")).astype(x.dtype)


def _gelu(attrs: Mapping[str, Any], x: Array) -> Any:
    wide = x.astype("d")
    tanh = attrs.get("approximate") == "tanh"
    step = np.tanh(math.sqrt(2 / math.pi) * (wide + 0.044715 * wide**3)) if tanh else _erf({}, wide / math.sqrt(2))
    return (0.5 * wide * (1 + step)).astype(x.dtype)


def _divide(attrs: Mapping[str, Any], x: Array, y: Array) -> Any:
    """Integers divide towards zero, exactly."""
    if x.dtype.kind not in "iu":
        return (x / y).astype(x.dtype)
    if not y.all():
        raise ZeroDivisionError("integer division by zero")
    return (x - np.fmod(x, y)) // y


def _flattening(name: str) -> Callable[..., Any]:
    """Before opset 13 these work on all the axes from `axis` on."""

    def run(attrs: Mapping[str, Any], x: Array) -> Any:
        if not x.size:
            return x
        rows = x.reshape(math.prod(x.shape[: attrs.get("axis", 1)]), -1)
        if name == "Hardmax":
            return (np.arange(rows.shape[1]) == rows.argmax(1)[:, None]).astype(x.dtype).reshape(x.shape)
        shifted = rows - rows.max(1, keepdims=True)
        total = np.exp(shifted).sum(1, keepdims=True)
        return (np.exp(shifted) / total if name == "Softmax" else shifted - np.log(total)).reshape(x.shape)

    return run


def _old_dropout(attrs: Mapping[str, Any], x: Array) -> Any:
    """Neither the evaluator nor onnxruntime has the Dropout from before opset 7."""
    if not attrs.get("is_test"):
        raise NotImplementedError("without is_test=1 a Dropout trains, and is random")
    return x


def _batch_norm(attrs: Mapping[str, Any], x: Array, *statistics: Array) -> Any:
    """The evaluator takes a `momentum` to mean training."""
    scale, bias, mean, variance = (each.reshape(each.shape + (1,) * (x.ndim - 1 - each.ndim)) for each in statistics)
    return ((x - mean) / np.sqrt(variance + attrs.get("epsilon", 1e-5)) * scale + bias).astype(x.dtype)
