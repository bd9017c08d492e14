"""Each excuse of `tolerance`, with a difference that it explains and one that it does not."""

import itertools

import numpy as np
import pytest

import gerewrite
from gerewrite import PassError, op, rule
from gerewrite.verify import tolerance
from gerewrite.verify.inputs import sampler
from gerewrite.verify.tolerance import Evidence, Standard, Suspects
from helpers import build

EPS = float(np.finfo("f").eps)
LEAST = float(np.finfo("f").min)
RNG = np.random.default_rng(0)
W, B = RNG.normal(size=(16, 20)).astype("f"), RNG.normal(size=20).astype("f")


def excused(excuse, old, new, *, kind=sampler.ORDINARY, nudged=(), truth=None, theirs=None, dtype="f"):
    """`nudged` has the results of the first few nudged runs. The later ones repeat `old`."""

    def runs(ulps=1):
        return ([np.array([each], dtype)] for each in itertools.chain(nudged, itertools.repeat(old)))

    wide = [lambda number=number: None if number is None else [np.array([number])] for number in (truth, theirs, truth)]
    arrays = np.array([old], dtype), np.array([new], dtype)
    with np.errstate(all="ignore"):
        return bool(excuse(Suspects(0, *arrays, Standard(kind, EPS), Evidence(runs, runs, *wide))).all())


def test_within_ulps():
    assert excused(tolerance.within_ulps, 1, 1 + 3 * EPS)
    assert not excused(tolerance.within_ulps, 1, 1 + 6 * EPS)
    assert not excused(tolerance.within_ulps, 1e-20, 2e-20)


def test_original_is_noisy():
    assert excused(tolerance.original_is_noisy, 0, 5e-4, nudged=[0, 1e-4])
    assert not excused(tolerance.original_is_noisy, 0, 5e-3, nudged=[0, 1e-4])


def test_a_jump_on_a_tie_is_no_noise():
    assert excused(tolerance.original_is_noisy, 0, 1e-9, nudged=[1e-9])
    assert not excused(tolerance.original_is_noisy, 0, 1e-9, nudged=[1e-9], kind=sampler.ROUND)


def test_original_is_noisy_at_times():
    late = [0] * 10 + [1e-4]
    assert not excused(tolerance.original_is_noisy, 0, 5e-4, nudged=late)
    assert excused(tolerance.original_is_noisy_at_times, 0, 5e-4, nudged=late)
    assert not excused(tolerance.original_is_noisy_at_times, 0, 5e-3, nudged=late)


def test_original_is_inexact():
    assert excused(tolerance.original_is_inexact, 1, 1.001, truth=1.001)
    assert excused(tolerance.original_is_inexact, np.inf, 100, truth=100)
    assert not excused(tolerance.original_is_inexact, 1, 1.001, truth=1.00001)
    assert not excused(tolerance.original_is_inexact, 1, 1.001)


def test_exact_in_float64():
    assert excused(tolerance.exact_in_float64, 1e-6, 1.1e-6, truth=1e-6, theirs=1e-6)
    assert not excused(tolerance.exact_in_float64, 1e-6, 1.1e-6, truth=1e-6, theirs=1.1e-6)
    assert not excused(tolerance.exact_in_float64, 1, 1.1, truth=1.0, theirs=1.0)
    assert not excused(tolerance.exact_in_float64, 1, np.inf, truth=1.0, theirs=1.0)


def test_rounding_tips_it():
    assert excused(tolerance.rounding_tips_it, 3, 4, nudged=[3, 4], dtype="i")
    assert not excused(tolerance.rounding_tips_it, 3, 4, dtype="i")
    assert not excused(tolerance.rounding_tips_it, 3, 4, nudged=[4], dtype="i", kind=sampler.ROUND)


def test_original_wraps():
    assert excused(tolerance.original_wraps, -5, 7, truth=2**32 - 5, dtype="i", kind=sampler.WRAPPING[0])
    assert not excused(tolerance.original_wraps, -5, 7, truth=-5, dtype="i", kind=sampler.WRAPPING[0])
    assert not excused(tolerance.original_wraps, -5, 7, truth=2**32 - 5, dtype="i")


def test_masked_elements_do_not_hide_that_the_rest_is_swamped():
    old = np.float32([*[-1e9] * 90, *range(1, 11)])
    standard = Standard(sampler.GIVEN, EPS)
    assert tolerance.is_lost_in_noise(old, np.where(old > 0, -old, old), standard)
    assert not tolerance.is_lost_in_noise(old, np.where(old > 0, old * 1.001, old), standard)


def masking(count, fill):
    return np.ones(20, "f"), np.where(np.arange(20) < count, np.float32(fill), np.float32(0))


# For each column, a factor on its weights and an addend. The last columns are always ordinary or small.
UNEVEN = {
    "one masked": masking(1, -1e9),
    "nearly all masked": masking(19, LEAST),
    "large weights": (np.where(np.arange(20) < 18, 1e8, 1).astype("f"), np.zeros(20, "f")),
    "small weights": (np.where(np.arange(20) < 18, 1, 1e-8).astype("f"), np.zeros(20, "f")),
}


@pytest.mark.parametrize("name", UNEVEN)
def test_large_elements_hide_no_fault_in_small_ones(name):
    factor, mask = UNEVEN[name]
    slip = np.where(np.arange(20) == 19, 1.01, 1).astype("f")

    def original(x):
        return (x @ W + B) * factor + mask

    def folded(x, error=1):
        return op.Gemm(x, W * factor * error, B * factor + mask)

    def model(function):
        return build("onnx", function, "float32[N,16]")

    pattern = rule(lambda x, w, b, f, m: (x @ w + b) * f + m)
    assert gerewrite.apply(model(original), pattern(lambda x: folded(x))).passes[0].verified == 1
    with pytest.raises(PassError, match=r"changed the values.*,19\]"):
        gerewrite.apply(model(original), pattern(lambda x: folded(x, slip)))
    sample = [{"x0": RNG.normal(size=(4, 16)).astype("f")}]
    with pytest.raises(PassError, match="whole model"):
        gerewrite.apply(model(original), pattern(lambda x: folded(x, slip)), verify=False, samples=sample)
    assert gerewrite.diff(model(original), model(folded), values=True)["verdict"] == "equal"
    assert gerewrite.diff(model(original), model(lambda x: folded(x, slip)), values=True)["verdict"] == "different"
