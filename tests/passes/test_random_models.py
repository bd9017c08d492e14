"""`optimize` on random models. For more seeds, or to shrink one, see `python -m random_models --help`."""

import os
import signal
import threading
from types import SimpleNamespace

import numpy as np
import onnx
import onnx.parser
import pytest

from random_models.builder import Value
from random_models.generate import Case, Sample, generate
from random_models.judge import difference, judge
from random_models.shrink import shrink
from random_models.worker import Worker

CHUNKS, SEEDS_PER_CHUNK = 2, 40


@pytest.fixture(scope="module")
def worker():
    with Worker() as worker:
        yield worker


@pytest.mark.slow
@pytest.mark.parametrize("chunk", range(CHUNKS))
def test_optimized_models_equal_their_originals(worker, chunk):
    seeds = range(chunk * SEEDS_PER_CHUNK, (chunk + 1) * SEEDS_PER_CHUNK)
    verdicts = {seed: worker.judge(generate(seed)) for seed in seeds}

    findings = [f"seed {seed}: {finding}" for seed, verdict in verdicts.items() for finding in verdict.findings]
    assert not findings, "\n".join([*findings, "Shrink one: PYTHONPATH=tests python -m random_models --show SEED"])
    assert sum(not verdict.skipped for verdict in verdicts.values()) >= 0.8 * len(seeds)
    assert sum(verdict.rewritten for verdict in verdicts.values()) >= 0.7 * len(seeds)
    assert sum(verdict.runs_at_zero for verdict in verdicts.values()) >= 2 * len(seeds)


def test_a_seed_gives_one_well_formed_model():
    for seed in range(50):
        model = generate(seed).model
        onnx.checker.check_model(model)
        assert model == generate(seed).model


def parse(body, output="float[?] y"):
    return onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["" : 17]> g (float[N] x) => ({output}) {{{body}}}')


def case_of(body):
    samples = [Sample({"N": size}, {"x": np.arange(size, dtype=np.float32) - 1}) for size in (3, 1, 0)]
    return Case(0, parse(body), samples, {name: Value(name, (None,)) for name in "xaby"})


def giving(result, reports=()):
    return lambda *_: (result, reports)


def kinds(verdict):
    return [finding.kind for finding in verdict.findings]


@pytest.mark.parametrize(
    ("result", "expected"),
    [
        (parse("y = Identity(x)"), []),
        (parse("y = Relu(x)"), [("wrong", {"N": 3})]),
        (parse("y = Concat<axis=0>(x, x)"), [("wrong", {"N": 3})]),
        (parse("y = Cast<to=11>(x)", "double[?] y"), [("wrong", {"N": 3})]),
        (parse("z = Identity(x)", "float[?] z"), [("wrong", None)]),
        (parse("y = Missing(x)"), [("broken", None)]),
        (parse("s = Constant<value_ints=[3]>() y = Reshape(x, s)"), [("broken", {"N": 1})]),
        (
            parse(
                "n = Shape(x) one = Constant<value_ints=[1]>() m = Max(n, one) d = Sub(m, n)"
                "p = Concat<axis=0>(d, d) y = Pad(x, p)"
            ),
            [("wrong", {"N": 0})],
        ),
    ],
    ids=["equal", "values", "shape", "dtype", "name", "unloadable", "one size only", "empty"],
)
def test_the_judge_notices_a_bad_result(result, expected):
    verdict = judge(case_of("y = Identity(x)"), ["verify"], optimizer=giving(result))
    assert [(finding.kind, finding.sizes) for finding in verdict.findings] == expected


def test_a_mask_hides_nothing_from_the_judge():
    logits = np.float32([0.25, -1e9, 3])
    assert difference(logits, logits * np.float32(1 + 1e-6), rounded=True) is None
    assert "0.26" in difference(logits, logits + np.float32(0.015), rounded=True)


def test_an_undone_rewrite_is_a_finding_of_its_own():
    case = case_of("y = Identity(x)")
    report = SimpleNamespace(name="some_pass", applied=0, undone=1, errors=["values differ"])
    assert kinds(judge(case, ["verify"], optimizer=giving(case.model, [report]))) == ["undone"]


def raising(*_):
    raise ValueError("no")


def dying(*_):
    os.kill(os.getpid(), signal.SIGTERM)


def hanging(*_):
    threading.Event().wait()


@pytest.mark.slow
@pytest.mark.parametrize(("optimizer", "kind"), [(raising, "exception"), (dying, "crash"), (hanging, "hang")])
def test_the_worker_outlives_a_failing_optimizer(worker, monkeypatch, optimizer, kind):
    case = case_of("y = Identity(x)")
    assert not worker.judge(case, []).findings  # Started, with all its patience.
    with monkeypatch.context() as patch:
        if optimizer is hanging:
            patch.setattr(worker, "patience", 2)
        assert kinds(worker.judge(case, ["verify"], optimizer=optimizer)) == [kind]


def test_shrinking_keeps_only_what_the_failure_needs():
    def has_relu(case):
        return any(node.op_type == "Relu" for node in case.model.graph.node)

    shrunk = shrink(case_of("a = Neg(x) b = Relu(a) y = Abs(b)"), has_relu)
    assert [node.op_type for node in shrunk.model.graph.node] == ["Relu"]
