"""A pattern's plans only save time: without them the matcher finds the same, and misses for the same reasons."""

import copy
import itertools

import pytest

import gerewrite
import gerewrite_passes
from gerewrite import op
from gerewrite.rewrite.matcher import Matcher
from gerewrite.rewrite.rules import PatternRule
from gerewrite.rewrite.terms import Pattern, one_of
from random_models.generate import generate


def free_captures(pattern):
    return {term.op.name: [key for _, key in plan[0].free] for term, plan in Pattern(pattern).plans.items()}


def test_a_capture_is_free_if_no_match_has_it_twice():
    assert free_captures(lambda x, y, z: op.Add(op.Mul(x, y), op.Sub(x, z))) == {"Add": [], "Mul": ["y"], "Sub": ["z"]}
    assert free_captures(lambda x: one_of(op.Relu(x), op.Abs(x))) == {"Relu": ["x"], "Abs": ["x"]}


def outcome(pattern, node):
    matcher = Matcher(pattern, explaining=True)
    return [(match.roots, match.nodes, repr(match.captures)) for match in matcher.matches(node)], matcher.miss


@pytest.mark.slow
def test_built_in_patterns_match_the_same_without_plans():
    pairs = []
    for rule in dict.fromkeys(itertools.chain(*gerewrite_passes.run_stage_passes().values())):
        if isinstance(rule, PatternRule):
            unplanned = copy.copy(rule.pattern)
            unplanned.plans = {}
            pairs.append((rule.pattern, unplanned))
    matches = 0
    for seed in range(60):
        graph = gerewrite.load(generate(seed).model).graph
        for planned, unplanned in pairs:
            for node in (node for type in Matcher(planned).root_types(graph) for node in graph.find(type)):
                found = outcome(planned, node)
                assert found == outcome(unplanned, node)
                matches += len(found[0])
    assert matches > 100
