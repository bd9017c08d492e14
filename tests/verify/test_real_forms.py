"""The form of each operator, held against onnxruntime, so that no proof over the reals rests on a wrong one.

A form is written down for symbolic sizes and one generic index, as a proof has it. Then it is computed at every index.
"""

import math
import os

import hypothesis
import numpy as np
import onnx
import pytest
from form_cases import CALLS, INTRICATE, Mask
from test_solver_meanings import in_onnxruntime

import gerewrite
from gerewrite.ir.internals import facts_of
from gerewrite.verify.reals import forms
from gerewrite.verify.reals.evaluation import Grid
from gerewrite.verify.reals.interpreter import RealInterpreter
from gerewrite.verify.reals.theory import REAL_MEANINGS, RealTheory
from gerewrite.verify.solver.logic import UndecidedError, Workspace, all_of, negation

FUZZ = int(os.environ.get("GEREWRITE_FUZZ", "1"))
WORKSPACE = Workspace()


def grid_class(theory):
    class WholeGrid(Grid):
        """It also knows what the product never computes: all that depends on the inputs."""

        def range_of(self, variable):
            return range(np.asarray(self.integer(theory.indices.lengths[variable])).item())

        def formula(self, term):
            comparison = theory.comparisons.of_truth(term)
            return super().formula(term) if comparison is None else self.form(comparison.atom.arguments[0]) > 0

        def atom(self, atom):
            if atom.name == forms.LARGEST:
                return np.max(np.broadcast_arrays(*map(self.largest, atom.arguments[0])), axis=0)
            if atom.name == "Erf":
                return np.vectorize(math.erf)(self.form(atom.arguments[0]))
            return np.inf if atom.name == forms.INFINITY else super().atom(atom)

        def largest(self, term):
            grid = self.extended({variable: self.range_of(variable) for variable in term.bound})
            (item,) = (atom for atom, _ in term.factors if atom.name == forms.ITEM)
            values = grid.form(item.arguments[0]) + np.zeros([1] * len(grid.axes))
            for guard in term.guards:
                values = np.where(grid.holds(guard), values, -np.inf)
            return values.max(axis=tuple(range(len(term.bound))))

    return WholeGrid


def model_and_feeds(call):
    rng, inputs, constants, names, feeds = np.random.default_rng(0), [], [], [], {}
    for port, operand in enumerate(call.operands):
        if isinstance(operand, np.ndarray):
            names.append(f"constant{port}")
            constants.append(onnx.numpy_helper.from_array(operand, names[-1]))
        elif operand is None:
            names.append("")
        else:
            names.append(name := f"leaf{len(inputs)}")
            if isinstance(operand, Mask):
                # No row is wholly masked.
                feeds[name] = np.asarray(rng.random(operand.shape) < 0.6)
                feeds[name].reshape(-1, *operand.shape[-1:])[..., :1] = True
            else:
                feeds[name] = np.asarray(rng.normal(0.3, 1, operand).round(1), np.float32)
            sizes = feeds[name].shape
            shape = sizes if port in call.fixed else [f"n{port}_{axis}" for axis in range(len(sizes))]
            inputs.append(onnx.helper.make_tensor_value_info(name, 9 if isinstance(operand, Mask) else 1, shape))
    outputs = ["y", "keys", "values"] if call.type == "Attention" else ["y"]
    node = onnx.helper.make_node(call.type, names, outputs, **call.attrs)
    graph = onnx.helper.make_graph([node], "g", inputs, [onnx.helper.make_empty_tensor_value_info("y")], constants)
    return onnx.helper.make_model(graph, opset_imports=[onnx.helper.make_opsetid("", call.opset)], ir_version=10), feeds


def interpreted(model, feeds, *, is_original):
    """The interpreter, the symbolic result, and the size that the feeds give each symbol."""
    graph, theory = gerewrite.load(model).graph, RealTheory(WORKSPACE, expands=False)
    interpreter = RealInterpreter(theory, list(map(facts_of, graph.inputs)), {}, {})
    (result,) = interpreter.run(graph, is_original=is_original)
    shapes = [(interpreter.leaf(number).shape, array.shape) for number, array in enumerate(feeds.values())]
    sizes = {dim: size for pair in shapes for dim, size in zip(*pair, strict=True) if not isinstance(dim, int)}
    return interpreter, result, sizes


def is_taken_to_fail(model, feeds):
    """Whether a proof would leave these sizes out, if the node were the original."""
    interpreter, _, sizes = interpreted(model, feeds, is_original=True)
    return not interpreter.theory.logic.is_possible(*map(interpreter.theory.indices.equal, sizes, sizes.values()))


def window_fits(call):
    """Proofs are only about windows that do."""
    image, attrs = call.operands[0][2:], call.attrs
    pads, dilations = attrs.get("pads", [0] * 2 * len(image)), attrs.get("dilations", [1] * len(image))
    axes = zip(image, attrs["kernel_shape"], dilations, pads, pads[len(image) :], strict=False)
    return all(size + before + after > (kernel - 1) * dilation for size, kernel, dilation, before, after in axes)


def computed(model, feeds):
    """The result by its form. None if the prover would not claim that the node runs at these sizes."""
    interpreter, result, sizes = interpreted(model, feeds, is_original=False)
    theory, indices = interpreter.theory, interpreter.theory.indices
    runs = all_of(interpreter.obligations)
    if theory.logic.is_possible(*map(indices.equal, sizes, sizes.values()), negation(runs)):
        return None
    variables, (index, element) = indices.over(result.shape, lambda *index: (index, result.at(index)))
    axes = {dim: range(size, size + 1) for dim, size in sizes.items()}
    grid = grid_class(theory)(indices, {**theory.arrays, **feeds}, axes, {})
    array = np.full([np.asarray(grid.integer(dim)).item() for dim in result.shape], 77.0)
    grid = grid.extended({variable: grid.range_of(variable) for variable in variables})
    with np.errstate(all="ignore"):
        values = grid.form(element) if result.dtype.kind == "f" else grid.formula(theory.logic.term(element))
    *places, values = np.broadcast_arrays(*map(grid.integer, index), values)
    array[tuple(places)] = values if places else values.item()
    return array


def test_every_form_has_cases():
    assert REAL_MEANINGS.keys() <= CALLS.keys()


@pytest.mark.slow
@pytest.mark.parametrize("type", sorted(CALLS))
def test_the_form_is_what_the_runtime_computes(type):
    compared = []

    @hypothesis.settings(
        max_examples=(30 if type in INTRICATE else 5) * FUZZ,
        derandomize=True,
        database=None,
        deadline=None,
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    @hypothesis.given(CALLS[type])
    def examine(call):
        model, feeds = model_and_feeds(call)
        try:
            wanted, found = in_onnxruntime(model, feeds), computed(model, feeds)
            if wanted is not None and found is None and ("kernel_shape" not in call.attrs or window_fits(call)):
                assert not is_taken_to_fail(model, feeds), "it runs, where the prover is sure that it fails"
        except UndecidedError:
            return
        if found is not None:
            assert wanted is not None, "it fails, where the prover is sure that it runs"
            assert found.shape == wanted[0].shape
            # Beside a pole, only that the result is no ordinary number can be compared.
            is_real = np.isfinite(wanted[0]) & (abs(wanted[0] * 1.0) < 1e6)
            np.testing.assert_allclose(found[is_real], wanted[0][is_real], rtol=2e-4, atol=2e-5)
            assert not (abs(found[~is_real]) < 1e5).any()
            compared.append(call)

    examine()
    assert len(compared) >= 3
