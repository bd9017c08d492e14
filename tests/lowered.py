"""What the tests of the lowering rules share: a rule is applied under its checks, and onnxruntime judges the result."""

import numpy as np

import gerewrite
from gerewrite import op
from gerewrite_passes.lower import RULES
from helpers import run
from runtime_process import FUZZ

microsoft = op.onnx.domain("com.microsoft")
BY_NAME = {each.name: each for each in RULES}
SIZES = {"B": 2, "S": 3, "L": 4, "P": 2, "T": 5, "N": 3, "M": 2}


def weights(*shape, dtype="float32"):
    return np.random.default_rng(sum(shape)).normal(0, 0.5, shape).astype(dtype)


def random_feeds(model, **sizes):
    """Floats around 0, and integers that are 0 or 1."""
    rng, feeds = np.random.default_rng(0), {}
    for value in model.graph.inputs:
        shape = [dim if isinstance(dim, int) else (SIZES | sizes)[str(dim)] for dim in value.shape]
        drawn = rng.normal(0, 1.5, shape) if value.dtype.kind == "f" else rng.integers(0, 2, shape)
        feeds[value.name] = np.asarray(drawn, value.dtype)
    return feeds


def assert_same_results(before, after, feeds, tolerance=1e-4):
    for old, new in zip(run(before, **feeds), run(after, **feeds), strict=True):
        assert (old.dtype, old.shape) == (new.dtype, new.shape)
        np.testing.assert_allclose(new, old, rtol=tolerance, atol=tolerance)


def assert_lowered(model, names, *feeds, tolerance=1e-4, verify=FUZZ > 1, **options):
    """The results on these feeds, or on random ones, stay. Under `make fuzz`, each rewrite must be verified too."""
    before = model.to_onnx()
    feeds = [random_feeds(model) | each for each in feeds or [{}]]
    report = gerewrite.apply(model, [BY_NAME[name] for name in names.split()], verify=verify, **options)
    assert all(each.applied > 0 and each.verified == each.applied * verify for each in report.passes), report
    for each in feeds:
        assert_same_results(before, model, each, tolerance)
