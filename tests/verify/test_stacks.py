"""Sites that are run on their weights in stacks get the verdicts that they would get alone."""

import math
from dataclasses import replace

import numpy as np
import pytest

import gerewrite
from gerewrite import PassError, op, require, rule
from gerewrite.verify.process import WORKER
from gerewrite.verify.rewrites import stacks
from helpers import DIALECTS, build, ops

pytestmark = pytest.mark.filterwarnings("ignore::gerewrite.GerewriteWarning")
SITES = 60


def divided(dialect="onnx", odd=(), dtype="float32"):
    """Branches that each divide the input by weights of their own. At the `odd` sites one weight has that value."""
    weights = np.random.default_rng(0).uniform(0.5, 1, (SITES, 4)).astype(dtype)
    for site, value in dict(odd).items():
        weights[site, 2] = value
    return build(dialect, lambda x: [op.Div(x, each, name=f"m{k}") for k, each in enumerate(weights)], f"{dtype}[N,4]")


@rule(lambda x, w: x / w)
def expanded(x, w):
    """Right unless a weight is so small that its square is lost."""
    require(w.is_const)
    return x * w / (w * w)


def outcome(model, item):
    report = gerewrite.apply(model, [item], on_error="skip")
    return str(model.graph), [replace(each, seconds=0) for each in report.passes]


@pytest.mark.parametrize("dialect", DIALECTS)
def test_sites_pass_as_they_would_alone_in_far_fewer_calls(dialect, monkeypatch):
    start = WORKER.requests
    stacked = outcome(divided(dialect), expanded)
    middle = WORKER.requests
    monkeypatch.setattr(stacks, "_ALONE", math.inf)
    assert outcome(divided(dialect), expanded) == stacked
    assert stacked[1][0].verified == SITES
    assert 2 * (middle - start) < WORKER.requests - middle


@pytest.mark.parametrize("site", [20, SITES - 1])
@pytest.mark.parametrize("most", [8, 1024])
def test_a_late_site_that_is_wrong_on_its_own_weights_is_refused(site, most, monkeypatch):
    monkeypatch.setattr(stacks, "_MOST", most)
    model = divided(odd={site: 1e-30})
    with pytest.raises(PassError, match=f"changed the values of .* at Div 'm{site}', and was undone"):
        gerewrite.apply(model, [expanded])
    assert ops(model) == ["Div"] * SITES


def test_only_the_wrong_sites_are_skipped(monkeypatch):
    odd = {30: 1e-25, 45: 1e-30}
    stacked = outcome(divided(odd=odd), expanded)
    assert (stacked[1][0].verified, stacked[1][0].undone) == (SITES - 2, 2)
    monkeypatch.setattr(stacks, "_ALONE", math.inf)
    assert outcome(divided(odd=odd), expanded) == stacked


def test_an_error_at_a_later_site_does_not_hide_the_first():
    @rule(lambda x, w: x / w)
    def fails_twice(x, w):
        require(w.is_const)
        assert w.const[2] != 0.25
        return x * w / (w * w)

    with pytest.raises(PassError, match=r"changed the values of .* at Div 'm30', and was undone"):
        gerewrite.apply(divided(odd={30: 1e-30, 40: 0.25}), [fails_twice])


@pytest.mark.parametrize("on_error", ["raise", "skip"])
def test_a_rule_that_declines_when_it_is_run_again_is_an_error(on_error):
    seen = set()

    @rule(lambda x, w: x / w)
    def once(x, w):
        require(w.is_const and w.name not in seen)
        seen.add(w.name)
        return x * w / (w * w)

    model, cause = divided(odd={30: 1e-30}), "must not remember its earlier calls"
    if on_error == "raise":
        with pytest.raises(PassError, match=f"pass 'once' was undone: .*{cause}"):
            gerewrite.apply(model, [once])
    else:
        assert cause in gerewrite.apply(model, [once], on_error="skip").passes[0].errors[0]
    assert ops(model) == ["Div"] * SITES


def test_float16_is_rounded_at_every_site():
    with pytest.raises(PassError, match=r"changed the values of .* at Div 'm50', and was undone"):
        gerewrite.apply(divided(odd={50: 1e-4}, dtype="float16"), [expanded])
