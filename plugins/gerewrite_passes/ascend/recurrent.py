"""Other ways to write a GRU or an LSTM, of which atc's importer reads only the size and the direction."""

from __future__ import annotations

from gerewrite import Node, Value, decline, node_rule, op, require, require_finite
from gerewrite_passes.lower._sizes import dtype_of, shape_of, size_of, vector

# Each step takes about twenty nodes.
_MAX_STEPS = 256


@node_rule(op.onnx.GRU, op.onnx.LSTM)
def put_steps_first(node: Node) -> tuple[Value, ...]:
    """Write a recurrent layer whose batch comes first with Transposes around it."""
    require(node.attrs.get("layout") == 1, "its steps come first", matched=False)
    # The input and the initial states are at these ports.
    inputs = [
        op.Transpose(value, perm=[1, 0, 2]) if value and port in (0, 5, 6) else value
        for port, value in enumerate(node.inputs)
    ]
    count = 3 if node.type == "LSTM" else 2
    y, *states = getattr(op.onnx, node.type)(*inputs, **{**node.attrs, "layout": 0}, outputs=count)
    results = op.Transpose(y, perm=[2, 0, 1, 3]), *(op.Transpose(state, perm=[1, 0, 2]) for state in states)
    return results[: len(node.outputs)]


@node_rule(op.onnx.GRU)
def unroll_gru(node: Node) -> tuple[Value, ...]:
    """Write PyTorch's GRU, which resets after the product, step by step. The importer has no Loop either."""
    attrs = dict(node.attrs)
    require(attrs.get("linear_before_reset"), "it resets before the product", matched=False)
    x, weights, recurrence, bias, lengths, initial = [*node.inputs, None, None, None][:6]
    assert x is not None
    is_plain = not attrs.get("layout") and attrs.keys().isdisjoint({"activations", "clip"}) and lengths is None
    require(is_plain, "it has sequence lengths, a clip or activations of its own")
    steps = shape_of(x)[0]
    if not isinstance(steps, int) or not 0 < steps <= _MAX_STEPS:
        decline(f"it can be unrolled only for a fixed number of steps, at most {_MAX_STEPS}; --dim sets a size")
    require_finite(x, "a kernel may clip an infinite gate")
    runs = []
    backwards = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}[
        attrs.get("direction", "forward")
    ]
    for direction, is_backwards in enumerate(backwards):
        input_bias, state_bias = op.Split(op.Gather(bias, direction), num_outputs=2) if bias else (0, 0)
        from_inputs = x @ op.Transpose(op.Gather(weights, direction)) + input_bias
        state_weights = op.Transpose(op.Gather(recurrence, direction))
        if initial is None:
            zero = dtype_of(x).type(0)
            state = op.ConstantOfShape(vector(size_of(x, 1), size_of(state_weights, 0)), value=zero)
        else:
            state = op.Gather(initial, direction)
        states = {}
        for step in sorted(range(steps), reverse=is_backwards):
            state = _gru_step(op.Gather(from_inputs, step), state @ state_weights + state_bias, state)
            states[step] = op.Unsqueeze(state, axes=[0, 1])
        runs.append((op.Concat(*(states[step] for step in range(steps)), axis=0), op.Unsqueeze(state, axes=[0])))
    every, last = zip(*runs, strict=True)
    return (op.Concat(*every, axis=1), op.Concat(*last, axis=0))[: len(node.outputs)]


def _gru_step(from_input: Value, from_state: Value, state: Value) -> Value:
    (input_update, input_reset, input_new), (state_update, state_reset, state_new) = (
        op.Split(gates, num_outputs=3, axis=1) for gates in (from_input, from_state)
    )
    update = op.Sigmoid(input_update + state_update)
    new = op.Tanh(input_new + op.Sigmoid(input_reset + state_reset) * state_new)
    return (1 - update) * new + update * state


RULES = [put_steps_first, unroll_gru]
