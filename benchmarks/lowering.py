"""Lowers ONNX's node tests to an older opset, with gerewrite and with `onnx.version_converter`.

    python benchmarks/lowering.py [--opset 13] [--only REGEX] [--list]

A test counts if its model has a later opset, has only tensors, sequences and dtypes that the older opset knows, and has
only operators that the older opset could express. Those are all but the ones in `INEXPRESSIBLE`, which is written by
hand and leaves in several that gerewrite cannot lower. The `_expanded` twins are left out: they repeat their tests.

A result is *right* if it has that opset, passes ONNX's full check and gives the expected outputs. It is run in
onnxruntime. ONNX's reference evaluator stands in for bfloat16, and where onnxruntime can run neither the original nor
the result.
"""

import argparse
import collections
import re
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import onnx
import onnxruntime
from onnx import numpy_helper, version_converter
from onnx.backend.test.case.node import collect_testcases
from onnx.reference import ReferenceEvaluator

import gerewrite

Model = onnx.ModelProto
Feeds = dict[str, Any]
Lower = Callable[[Model, int], Model]

INEXPRESSIBLE = {
    "BitCast": "no older operator reads the bits of a float",
    "DequantizePacked": "the same",
    "ImageDecoder": "it decodes files",
    "RegexFullMatch": "no older operator reads a string's characters",
    "StringConcat": "the same",
    "StringSplit": "the same",
    "Optional": "there are no optionals",
    "OptionalGetElement": "the same",
    "OptionalHasElement": "the same",
}
# Their results are random, so the expected ones cannot be had again.
RANDOM = re.compile(r"bernoulli|training_dropout(?!_zero)")
# Inputs that real models have as constants, by the names that the schemas give them.
PARAMETERS = frozenset(
    "axes axis shape size sizes scales roi split pads k K starts ends steps repeats depth dft_length frame_step "
    "frame_length window ratio training_mode image_shape block_shape count".split()
)
VERDICTS = ("right", "refused", "invalid", "wrong")


def opset_of(model: Model) -> int:
    return next((entry.version for entry in model.opset_import if entry.domain in ("", "ai.onnx")), 0)


def is_expressible(model: Model, opset: int) -> bool:
    known = onnx.defs.get_schema("Cast", opset).type_constraints[0].allowed_type_strs
    for info in (*model.graph.input, *model.graph.output):
        type = info.type.sequence_type.elem_type if info.type.HasField("sequence_type") else info.type
        if f"tensor({onnx.TensorProto.DataType.Name(type.tensor_type.elem_type).lower()})" not in known:
            return False
    return not any(node.domain or node.op_type in INEXPRESSIBLE for node in model.graph.node)


def as_array(given: Any) -> Any:
    if isinstance(given, list):
        return list(map(as_array, given))
    return numpy_helper.to_array(given) if isinstance(given, onnx.TensorProto) else np.asarray(given)


def with_constants(model: Model, feeds: Feeds) -> tuple[Model, Feeds]:
    """The model with its axes, shapes and the like as initializers, and the feeds that are left."""
    names = set()
    for node in model.graph.node:
        ports = onnx.defs.get_schema(node.op_type, opset_of(model)).inputs
        names |= {name for name, port in zip(node.input, ports, strict=False) if port.name in PARAMETERS}
    fixed = onnx.ModelProto()
    fixed.CopyFrom(model)
    del fixed.graph.input[:]
    fixed.graph.input.extend(info for info in model.graph.input if info.name not in names)
    fixed.graph.initializer.extend(numpy_helper.from_array(feeds[name], name) for name in feeds if name in names)
    return fixed, {name: feed for name, feed in feeds.items() if name not in names}


def in_onnxruntime(model: Model, feeds: Feeds) -> Any:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.log_severity_level = 4
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, feeds)


def failure_of(model: Model, feeds: Feeds) -> str:
    try:
        in_onnxruntime(model, feeds)
    except Exception as error:
        return str(error)
    return ""


def run(model: Model, feeds: Feeds, original: Model) -> Any:
    try:
        return in_onnxruntime(model, feeds)
    except Exception as error:
        failure = failure_of(original, feeds)
        lacks_kernel = "NOT_IMPLEMENTED" in str(error) and bool(failure)
        # NumPy has no bfloat16 that onnxruntime takes.
        if not (lacks_kernel or str(error) == failure or "bfloat16" in onnx.printer.to_text(model)):
            raise
        return ReferenceEvaluator(model).run(None, feeds)


def agree(actual: Any, expected: Any, case: Any) -> bool:
    if isinstance(expected, list):
        return len(actual) == len(expected) and all(agree(*pair, case) for pair in zip(actual, expected, strict=True))
    actual = np.asarray(actual)
    if expected.dtype.kind in "OU":
        return bool(actual.tolist() == expected.tolist())
    if (actual.dtype, actual.shape) != (expected.dtype, expected.shape):
        return False
    if expected.dtype.kind in "biu":
        return bool((actual == expected).all())
    # As in ONNX's own runner, bfloat16 may be off by two units in the last place. So may float16, here.
    rtol = max(case.rtol, {"bfloat16": 2**-6, "float16": 2**-9}.get(expected.dtype.name, 0))
    # The tests' own 1e-7 is too little: for the inverse DFT they expect 2e-7 where the exact result is 0.
    atol = max(case.atol, 1e-6)
    return np.allclose(actual.astype("d"), expected.astype("d"), rtol, atol, equal_nan=True)


def judge(lower: Lower, model: Model, feeds: Feeds, case: Any, opset: int) -> tuple[str, str]:
    """A verdict, and what is known of its cause."""
    try:
        lowered = lower(model, opset)
    except (gerewrite.GerewriteError, RuntimeError, version_converter.ConvertError) as error:
        return "refused", str(error)
    try:
        onnx.checker.check_model(lowered, full_check=True)
        actual = run(lowered, feeds, model)
    except Exception as error:
        return "invalid", str(error)
    if opset_of(lowered) != opset:
        return "invalid", f"it has opset {opset_of(lowered)}"
    return "right" if agree(actual, as_array(list(case.data_sets[0][1])), case) else "wrong", ""


def by_gerewrite(model: Model, opset: int) -> Model:
    return gerewrite.convert(gerewrite.load(model), opset=opset).to_onnx()


TOOLS: dict[str, Lower] = {"gerewrite": by_gerewrite, "onnx.version_converter": version_converter.convert_version}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--opset", type=int, default=13)
    parser.add_argument("--only", default="", help="the tests whose names match")
    parser.add_argument("--list", action="store_true", help="name each test that gerewrite does not get right")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    cases: list[Any] = [case for case in collect_testcases(None) if "_expanded" not in case.name]
    later = [case for case in cases if opset_of(case.model) > arguments.opset]
    counted = [case for case in later if is_expressible(case.model, arguments.opset) and not RANDOM.search(case.name)]
    print(f"ONNX {onnx.__version__}: {len(cases)} tests, {len(later)} at a later opset, {len(counted)} expressible")
    counts: dict[tuple[str, str], collections.Counter[str]] = collections.defaultdict(collections.Counter)
    for case in (case for case in counted if re.search(arguments.only, case.name)):
        names = [info.name for info in case.model.graph.input]
        feeds = dict(zip(names, as_array(list(case.data_sets[0][0])), strict=False))
        fixed, others = with_constants(case.model, feeds)
        for tool, lower in TOOLS.items():
            given = judge(lower, case.model, feeds, case, arguments.opset)
            constant = given if len(others) == len(feeds) else judge(lower, fixed, others, case, arguments.opset)
            counts[tool, "as given"][given[0]] += 1
            counts[tool, "constants"][constant[0]] += 1
            if arguments.list and tool == "gerewrite" and {given[0], constant[0]} != {"right"}:
                print(case.name, given[0], "/", constant[0], " ".join((constant[1] or given[1]).split())[:200])
    print("| Tool | Parameters |", " | ".join(VERDICTS), "| Share that is right |")
    for (tool, form), count in counts.items():
        row = " | ".join(str(count[verdict]) for verdict in VERDICTS)
        print(f"| {tool} | {form} | {row} | {count['right'] / count.total():.1%} |")


if __name__ == "__main__":
    main()
