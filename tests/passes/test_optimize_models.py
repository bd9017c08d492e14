"""`optimize` on models that others made: the hazard cases, real networks, ONNX's test suite and GE's dumps."""

import csv
import re
import runpy
import warnings

import numpy as np
import onnx
import pytest

import gerewrite
from effort import effort
from helpers import ROOT, ge_message, parse, run, tokens

pytestmark = pytest.mark.filterwarnings("error::gerewrite.GerewriteWarning")


def count(report):
    return sum(report.ops_after.values())


def totals(report, field):
    return sum(entry[field] for entry in report.passes)


def assert_settled(path):
    assert [
        entry.name for entry in gerewrite.optimize(gerewrite.load(path), verify=False).passes if entry.applied
    ] == []


@pytest.fixture(scope="session")
def judge(shared):
    return runpy.run_path(shared / "hazards/oracle.py")["judge"]


OWN_HAZARDS = re.findall(
    r"^== (\w+) (\d+) (\S+)\n(.*?)(?=^==|\Z)", (ROOT / "tests/hazards.txt").read_text(), re.S | re.M
)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "opset", "limit", "text"), OWN_HAZARDS, ids=[case[0] for case in OWN_HAZARDS])
def test_hazards_of_our_own(judge, name, opset, limit, text, tmp_path):
    before = parse(f"{name} {text}", opset=opset)
    for verify in (False, True):
        model = gerewrite.load(before)
        gerewrite.optimize(model, verify=verify)
        model.save(tmp_path / "out.onnx")
        assert judge(before, onnx.load(tmp_path / "out.onnx"), None if limit == "-" else int(limit), []) is None
        assert_settled(tmp_path / "out.onnx")


@pytest.mark.slow
@pytest.mark.parametrize("verify", [True, False])
@pytest.mark.filterwarnings("ignore:The onnxtxt format")
def test_hazards(shared, judge, verify, tmp_path):
    folder, faults = shared / "hazards", {}
    for row in csv.DictReader((folder / "INDEX.tsv").read_text().splitlines(), delimiter="\t"):
        model = gerewrite.load(path := folder / "cases" / f"{row['name']}.onnxtxt")
        gerewrite.optimize(model, verify=verify)
        model.save(tmp_path / "out.onnx")
        limit, keep = int(row["max_nodes"]) if row["max_nodes"] else None, row["keep"].replace(",", " ").split()
        faults[row["name"]] = judge(onnx.load(path), onnx.load(tmp_path / "out.onnx"), limit, keep)
        assert_settled(tmp_path / "out.onnx")
    assert len(faults) > 50
    assert {name: fault for name, fault in faults.items() if fault} == {}


@pytest.mark.parametrize(("opset", "limit"), [(None, 323), (20, 200)])
def test_minilm(minilm, tmp_path, opset, limit):
    model = gerewrite.load(minilm)
    report = gerewrite.optimize(model, opset=opset)
    model.save(out := tmp_path / "out.onnx")
    assert count(report) <= limit
    assert totals(report, "verified") == totals(report, "applied")
    if opset:
        assert (report.ops_after["LayerNormalization"], report.ops_after["Gelu"], report.ops_after["Reshape"]) == (
            13,
            6,
            24,
        )
    onnx.checker.check_model(out, full_check=True)
    assert gerewrite.load(out).graph.inputs[0].shape == ("batch_size", "sequence_length")
    for feeds in (tokens(1, 1), tokens(2, 9), tokens(3, 130)):
        np.testing.assert_allclose(run(out, **feeds)[0], run(minilm, **feeds)[0], atol=2e-5)
    assert out.stat().st_size <= minilm.stat().st_size
    assert_settled(out)


def test_piper(piper, tmp_path):
    model = gerewrite.load(piper)
    report = gerewrite.optimize(model)
    model.save(out := tmp_path / "out.onnx")
    assert count(report) <= 1700
    assert totals(report, "verified") >= 0.95 * totals(report, "applied")
    for batch, length in ((1, 1), (1, 4), (2, 23)):
        ids = np.random.default_rng(0).integers(1, 100, (batch, length))
        feeds = {"input": ids, "input_lengths": np.arange(length, 0, -5)[:batch], "scales": np.float32([0, 1, 0])}
        np.testing.assert_allclose(run(out, **feeds)[0], run(piper, **feeds)[0], atol=2e-4)
    assert out.stat().st_size <= piper.stat().st_size
    assert_settled(out)


def test_kokoro_before_its_vocoder(kokoro):
    before, after = gerewrite.load(kokoro), gerewrite.load(kokoro)
    report = gerewrite.optimize(after)
    assert count(report) <= 2000
    assert totals(report, "verified") >= 0.95 * totals(report, "applied")
    names = ["/decoder/decoder/decode.3/Mul_output_0", "/encoder/F0_proj/Conv_output_0"]
    for length in (3, 12):
        rng = np.random.default_rng(length)
        feeds = {"input_ids": rng.integers(1, 150, (1, length)), "style": rng.normal(0, 0.1, (1, 256)), "speed": [1]}
        old, new = (gerewrite.evaluate(map(model.graph.value, names), feeds) for model in (before, after))
        for expected, actual in zip(old, new, strict=True):
            np.testing.assert_allclose(actual, expected, atol=2e-3 * abs(expected).max())


@pytest.mark.parametrize("part", effort([1, 3], long=range(4)))
def test_the_suite_of_onnx(onnx_suite, part):
    failures, changed = {}, 0
    for case in onnx_suite[part::4]:
        model = gerewrite.load(case.model)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            report = gerewrite.optimize(model, verify=False)
        if caught:
            failures[case.name] = str(caught[0].message)
        if not totals(report, "applied"):
            continue
        changed += 1
        result = model.to_onnx()
        if totals(gerewrite.optimize(gerewrite.load(result), verify=False), "applied"):
            failures[case.name] = "a second run changes it"
        if fault_of(case.model, case) is None and (fault := fault_of(result, case)):
            failures[case.name] = fault
    assert failures == {}
    assert changed > 40


def fault_of(model, case):
    """Why the model does not give the case's expected outputs, in onnxruntime or failing that in ONNX's evaluator."""
    from onnx.reference import ReferenceEvaluator

    def plain(item):
        return (
            onnx.numpy_helper.to_array(item)
            if isinstance(item, onnx.TensorProto)
            else item
            if isinstance(item, list | None)
            else np.asarray(item)
        )

    inputs, expected = ([plain(each) for each in side] for side in case.data_sets[0])
    feeds = dict(zip((info.name for info in model.graph.input), inputs, strict=False))
    try:
        onnx.checker.check_model(model, full_check=True)
        with np.errstate(all="ignore"):
            try:
                run(case.model, **feeds)
            except Exception:
                actual = ReferenceEvaluator(model).run(None, feeds)
            else:
                actual = run(model, **feeds)
        for got, wanted in zip(actual, expected, strict=True):
            if isinstance(wanted, np.ndarray) and wanted.dtype != object:
                assert got.shape == wanted.shape
                # A fused float16 operator rounds once where its parts did several times.
                rtol = max(case.rtol, 2e-3) if wanted.dtype == np.float16 else case.rtol
                np.testing.assert_allclose(got.astype("D"), wanted.astype("D"), rtol, case.atol)
    except Exception as error:
        return str(error)[:300] or repr(error)
    return None


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        "ge_proto_00001_BeforeSummaryHandle",
        "ge_proto_00008_after_infershape",
        "ge_proto_00035_GenerateTaskAfter",
        "unet_AfterInsertEventNodes",
    ],
)
def test_real_dumps_keep_their_nodes(cli, real, name):
    assert cli("optimize", real / f"{name}.txt", "-o", "out.txt").status == 0
    assert cli("check", "out.txt").status == 0
    old, new = (ge_message(path).graph[0].op for path in (real / f"{name}.txt", "out.txt"))
    assert [(op.name, op.type, op.input) for op in old] == [(op.name, op.type, op.input) for op in new]
    if name.startswith(("unet", "ge_proto_00035")):
        assert list(old) == list(new)


def test_inferred_descs_are_those_that_ge_inferred(cli, real):
    cli("optimize", real / "ge_proto_00001_BeforeSummaryHandle.txt", "-o", "out.txt")

    def types(path):
        ops = ge_message(path).graph[0].op
        return {
            op.name: [
                (d.dtype, list(d.shape.dim), d.layout) for d in (*op.input_desc[:1], *op.output_desc) if d.shape.dim
            ]
            for op in ops
            if op.type not in ("Const", "NetOutput")
        }

    assert types("out.txt") == types(real / "ge_proto_00008_after_infershape.txt")
