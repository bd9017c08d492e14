"""x + 0 turns -0 into 0, so it stays where a later operator can tell."""

import pytest

import gerewrite
from gerewrite import op
from helpers import build, ops


@pytest.mark.parametrize("dialect", ["onnx", "ge"])
@pytest.mark.parametrize(
    ("function", "left"),
    [
        (lambda x: 1 / (x + 0), 2),
        (lambda x: 1 / op.Tanh(x - (-0.0)), 3),
        (lambda x: 1 / (x - 0), 1),
        (lambda x: (x + 0) / 3, 1),
        (lambda x: 1 / op.Exp(x + 0), 2),
    ],
)
def test_a_neutral_zero_goes_unless_its_sign_matters(dialect, function, left):
    model = build(dialect, function, "float32[N]")
    gerewrite.apply(model, "remove_no_ops", verify=False)
    assert len(ops(model)) == left
