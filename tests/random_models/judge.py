"""Optimises a model and compares the result with the original in onnxruntime, using none of gerewrite's checks."""

import ctypes
import sys
from contextlib import contextmanager
from dataclasses import dataclass, field

import numpy as np
import onnx
import onnxruntime

import gerewrite

MODES = ("no-verify", "verify")
RUNNING_ORIGINAL = "running the original"
M_PERTURB = -6  # From glibc's malloc.h.


@dataclass(frozen=True)
class Finding:
    kind: str  # wrong, broken, undone, exception, crash or hang
    mode: str
    detail: str
    sizes: dict | None = None

    def __str__(self):
        where = "" if self.sizes is None else f" at {self.sizes}"
        return f"{self.kind} ({self.mode}){where}: {' '.join(self.detail.split())[:300]}"


@dataclass
class Verdict:
    findings: list = field(default_factory=list)
    applied: dict = field(default_factory=dict)  # For each mode, the passes that changed the model.
    skipped: str = ""  # Why the original gave nothing to compare with.
    runs: int = 0
    runs_at_zero: int = 0

    @property
    def rewritten(self):
        return any(self.applied.values())


def optimize(proto, mode, passes):
    model = gerewrite.load(proto)
    report = gerewrite.optimize(model, passes, verify=mode == "verify")
    return model.to_onnx(), report.passes


def judge(case, modes=MODES, passes=(), optimizer=optimize, announce=lambda mode, activity: None):
    """`announce` hears of each activity before it starts, so that a crash can be put down to it."""
    announce("", RUNNING_ORIGINAL)
    try:
        original = open_session(case.model)
    except Exception as error:
        return Verdict(skipped=f"does not load: {error}")
    expectations = run_original(original, case.samples)
    if not expectations:
        return Verdict(skipped="runs at no size")

    verdict = Verdict()
    for mode in modes:
        announce(mode, "optimising")
        try:
            result, reports = optimizer(onnx.load_from_string(case.model.SerializeToString()), mode, passes)
        except Exception as error:
            verdict.findings.append(Finding("exception", mode, f"{type(error).__name__}: {error}"))
            continue
        verdict.applied[mode] = list(dict.fromkeys(report.name for report in reports if report.applied))
        verdict.findings += complaints(reports, mode)
        announce(mode, "running the result")
        if finding := compare(case, original, expectations, result, mode, verdict):
            verdict.findings.append(finding)
    return verdict


def complaints(reports, mode):
    """The first pass that was undone, and the first that failed otherwise."""
    findings = {}
    for report in reports:
        if report.undone or report.errors:
            kind = "undone" if report.undone else "exception"
            findings.setdefault(kind, Finding(kind, mode, f"{report.name}: {'; '.join(map(str, report.errors))}"))
    return list(findings.values())


def open_session(model):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    options.log_severity_level = 4
    # Buffers are shared by the stated shapes, which are false on purpose in some models.
    options.enable_mem_reuse = False
    options.enable_mem_pattern = False
    options.enable_cpu_mem_arena = False  # So that `fresh_memory` reaches each tensor.
    return onnxruntime.InferenceSession(model.SerializeToString(), options, providers=["CPUExecutionProvider"])


def run(session, sample):
    # A shrunk model may have lost inputs.
    names = {value.name for value in session.get_inputs() + session.get_overridable_initializers()}
    results = session.run(None, {name: array for name, array in sample.feeds.items() if name in names})
    return {output.name: result for output, result in zip(session.get_outputs(), results, strict=True)}


def run_original(session, samples):
    expectations = []
    for sample in samples:
        try:
            expectations.append((sample, run(session, sample)))
        except Exception:
            continue  # Nothing is promised where the original fails.
    return expectations


def compare(case, original, expectations, result, mode, verdict):
    """The first way in which the result departs from the original, or None. Runs are counted in the verdict."""
    try:
        session = open_session(result)
    except Exception as error:
        return Finding("broken", mode, f"does not load: {error}")
    if (fault := why_invalid(result)) and not why_invalid(case.model):
        return Finding("broken", mode, f"fails ONNX's full check: {fault}")
    if signature(result) != signature(case.model):
        return Finding("wrong", mode, f"the signature is {signature(result)}, not {signature(case.model)}")
    for sample, expected in expectations:
        verdict.runs += 1
        verdict.runs_at_zero += 0 in sample.sizes.values()
        try:
            actual = run(session, sample)
        except Exception as error:
            return Finding("broken", mode, f"does not run: {error}", sample.sizes)
        for name, array in expected.items():
            problem = difference(array, actual[name], case.values[name].rounded)
            if problem and is_repeatable(original, sample, name, array):
                return Finding("wrong", mode, f"{name} {problem}", sample.sizes)
    return None


def why_invalid(model):
    try:
        onnx.checker.check_model(model, full_check=True)
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError) as error:
        return str(error)
    return None


def signature(model):
    return [value.name for value in model.graph.input], [value.name for value in model.graph.output]


def difference(expected, actual, rounded):
    if actual.dtype != expected.dtype:
        return f"has dtype {actual.dtype}, not {expected.dtype}"
    if actual.shape != expected.shape:
        return f"has shape {actual.shape}, not {expected.shape}"
    if expected.dtype.kind != "f":
        close = actual == expected
    elif rounded:
        # An element near 0 may be what is left of terms that are not. No other element has a say: it may be a mask.
        close = np.isclose(actual, expected, rtol=1e-4, atol=3e-4, equal_nan=True)
    else:
        close = np.isclose(actual, expected, rtol=1e-6, atol=0, equal_nan=True)
    if close.all():
        return None
    return f"holds {actual[~close][:4].tolist()}, not {expected[~close][:4].tolist()}"


def is_repeatable(session, sample, name, expected):
    """Some kernels leave their output unwritten when an operand is empty."""
    for byte in (0x3C, 0xBB):
        try:
            with fresh_memory(byte):
                again = run(session, sample)[name]
        except Exception:
            return False
        if not np.array_equal(again, expected, equal_nan=True):
            return False
    return True


@contextmanager
def fresh_memory(byte):
    """Have glibc fill what it allocates with a pattern. Elsewhere, only chance makes unwritten memory differ."""
    mallopt = getattr(ctypes.CDLL(None), "mallopt", None) if sys.platform == "linux" else None
    if mallopt:
        mallopt(M_PERTURB, byte)
    try:
        yield
    finally:
        if mallopt:
            mallopt(M_PERTURB, 0)
