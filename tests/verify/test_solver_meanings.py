"""The solver's meaning of each operator, held against onnxruntime, so that no proof rests on a wrong formula.

A meaning is written down for inputs of unknown sizes and elements. Then the inputs are given values, and
whatever the runtime does on those must be something that the formulas allow.
"""

import os
import zlib

import numpy as np
import onnx
import onnxruntime
import pytest
from solver_cases import Cases, Fixed, Listed

import gerewrite
from gerewrite.dialects.onnx import natives
from gerewrite.ir.dims import ANY_SIZE
from gerewrite.ir.internals import facts_of
from gerewrite.verify.solver.interpreter import Interpreter
from gerewrite.verify.solver.logic import UndecidedError, Workspace, all_of, negation
from gerewrite.verify.solver.operations import MEANINGS
from gerewrite.verify.solver.tensors import Theory

ROUNDS = 16 * int(os.environ.get("GEREWRITE_FUZZ", "1"))
# The operators of which the solver knows only that they work element by element.
UNINTERPRETED = natives.types_with(gerewrite.Trait.ELEMENTWISE) - MEANINGS.keys() | {"PRelu"}


def model_and_feeds(type, case):
    inputs, initializers, names, feeds = [], [], [], {}
    for port, operand in enumerate(case.operands):
        if operand is None:
            names.append("")
        elif isinstance(operand, Fixed):
            names.append(f"constant{port}")
            initializers.append(onnx.numpy_helper.from_array(operand.array, names[-1]))
        else:
            names.append(f"leaf{len(inputs)}")
            array = feeds[names[-1]] = operand.array if isinstance(operand, Listed) else operand
            shape = array.shape if isinstance(operand, Listed) else [f"n{port}_{axis}" for axis in range(array.ndim)]
            code = onnx.helper.np_dtype_to_tensor_dtype(array.dtype)
            inputs.append(onnx.helper.make_tensor_value_info(names[-1], code, shape))
    outputs = [f"y{number}" for number in range(case.outputs)]
    node = onnx.helper.make_node(type, names, outputs, **case.attrs)
    results = map(onnx.helper.make_empty_tensor_value_info, outputs)
    graph = onnx.helper.make_graph([node], "g", inputs, list(results), initializers)
    opsets = [onnx.helper.make_opsetid("", case.opset)]
    return onnx.helper.make_model(graph, opset_imports=opsets, ir_version=10), feeds


def in_onnxruntime(model, feeds):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level = 4
    options.intra_op_num_threads = 1
    try:
        return onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, feeds)
    except Exception as error:
        if "NOT_IMPLEMENTED" in str(error) or "INVALID_GRAPH" in str(error):
            raise UndecidedError("there is no kernel for this type") from None
        return None


def interpreted(model, feeds, *, is_original):
    """The symbolic results, with the inputs then bound to the feeds."""
    graph = gerewrite.load(model).graph
    theory = Theory(Workspace(), exact_floats=True)
    interpreter = Interpreter(theory, [facts_of(value) for value in graph.inputs], {})
    results = interpreter.run(graph, is_original=is_original)
    for number, array in enumerate(feeds.values()):
        theory.logic.assume(holds(theory, interpreter.leaf(number), array))
    return theory, results, all_of(interpreter.obligations)


def holds(theory, tensor, array):
    """That a symbolic tensor is the array, to the sign of each zero."""
    assert (tensor.dtype, tensor.rank) == (array.dtype, array.ndim)
    truths = list(map(theory.integers.equal, tensor.shape, array.shape))
    for index in np.ndindex(array.shape):
        truths.append(
            theory.same(tensor.at(index), theory.constant(array[index], array.dtype), array.dtype, any_zero=False)
        )
    return all_of(truths)


def holds_at_a_symbolic_index(theory, tensor, array):
    """The same for its last element, reached as a proof reaches it."""
    index = [theory.integers.variable(f"place{axis}", ANY_SIZE) for axis in range(array.ndim)]
    theory.logic.assume(
        all_of(theory.integers.equal(place, size - 1) for place, size in zip(index, array.shape, strict=True))
    )
    return theory.same(tensor.at(index), theory.constant(array.flat[-1], array.dtype), array.dtype, any_zero=False)


def is_possible(theory, *truths):
    return theory.logic.example(*truths) is not None


def examine(type, case):
    """Whether the meaning has pinned the result down. Asserts that it allows what the runtime does."""
    model, feeds = model_and_feeds(type, case)
    wanted = in_onnxruntime(model, feeds)
    if wanted is None:
        theory, _, obligations = interpreted(model, feeds, is_original=False)
        assert is_possible(theory, negation(obligations)), "it fails, where the solver is sure that it runs"
        return False
    theory, results, obligations = interpreted(model, feeds, is_original=True)
    assert is_possible(theory), "it runs, where the solver is sure that it fails"
    if not is_possible(theory, obligations):
        return False
    agrees = all_of(holds(theory, tensor, array) for tensor, array in zip(results, wanted, strict=True))
    if wanted[0].size:
        agrees = all_of([agrees, holds_at_a_symbolic_index(theory, results[0], wanted[0])])
    assert is_possible(theory, agrees), f"the solver rules out the runtime's result, {wanted}"
    return not is_possible(theory, negation(agrees))


@pytest.mark.slow
@pytest.mark.parametrize("type", sorted(MEANINGS.keys() | UNINTERPRETED))
def test_the_meaning_allows_what_the_runtime_does(type):
    cases = Cases(zlib.crc32(type.encode()))
    tried = pinned_down = 0
    for _ in range(ROUNDS // 4 if type in UNINTERPRETED else ROUNDS):
        case = cases.make(type)
        try:
            pinned_down += examine(type, case)
            tried += 1
        except UndecidedError:
            continue
        except AssertionError as error:
            raise AssertionError(f"{case}: {error}") from None
    if type not in UNINTERPRETED:
        assert pinned_down >= 3, f"of {tried} cases"
