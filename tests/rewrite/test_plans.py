"""A pattern's plans only save time: without them the matcher finds the same, and misses for the same reasons."""

import copy
import functools
import itertools
from collections import Counter

import pytest

import gerewrite
import gerewrite_passes
from gerewrite import node_rule, op, rule
from gerewrite.rewrite.matcher import Matcher
from gerewrite.rewrite.rules import PatternRule
from gerewrite.rewrite.terms import Pattern, one_of
from helpers import build
from random_models.generate import generate


def free_captures(pattern):
    return {term.op.name: [key for _, key in plan[0].free] for term, plan in Pattern(pattern).plans.items()}


def test_a_capture_is_free_if_no_match_has_it_twice():
    assert free_captures(lambda x, y, z: op.Add(op.Mul(x, y), op.Sub(x, z))) == {"Add": [], "Mul": ["y"], "Sub": ["z"]}
    assert free_captures(lambda x: one_of(op.Relu(x), op.Abs(x))) == {"Relu": ["x"], "Abs": ["x"]}


def outcome(pattern, node, explaining=True):
    matcher = Matcher(pattern, explaining=explaining)
    return [(match.roots, match.nodes, repr(match.captures)) for match in matcher.matches(node)], matcher.miss


@pytest.mark.slow
def test_built_in_patterns_match_the_same_without_plans():
    pairs = []
    for each in dict.fromkeys(itertools.chain(*gerewrite_passes.run_stage_passes().values())):
        if isinstance(each, PatternRule):
            unplanned = copy.copy(each.pattern)
            unplanned.plans = {}
            pairs.append((each.pattern, unplanned))
    matches = 0
    for seed in range(60):
        graph = gerewrite.load(generate(seed).model).graph
        for planned, unplanned in pairs:
            for node in (node for type in Matcher(planned).root_types(graph) for node in graph.find(type)):
                found = outcome(planned, node)
                assert found == outcome(unplanned, node)
                # Unless it explains, the matcher gives a way up at the first operand of a wrong type.
                assert found[0] == outcome(planned, node, explaining=False)[0]
                matches += len(found[0])
    assert matches > 100


def test_a_shallow_rule_is_not_tried_again_far_from_a_rewrite():
    tried = Counter()

    @node_rule(op.Tanh)
    def counts(node):
        tried[node] += 1

    def repeated(x, count=12):
        return functools.reduce(lambda y, _: op.Tanh(y), range(count), x)

    deep = rule(lambda x: repeated(op.Abs(x)))(lambda x: None)
    removes = rule(lambda x: op.Identity(x))(lambda x: x)
    model = build("onnx", lambda x: repeated(op.Identity(op.Neg(op.Abs(x)))), "float32[3]")
    gerewrite.apply(model, [counts, deep, removes], verify=False)
    # Once in each of two sweeps, and the nearest two after the rewrite.
    assert [tried[node] for node in model.graph.find(op.Tanh)] == [3, 3, *[2] * 10]
