"""The process in which models run: its budgets, its deaths, and the types that go through it."""

import os
import select
import signal
import subprocess
import sys
import threading

import ml_dtypes
import numpy as np
import onnx
import pytest

import gerewrite
from gerewrite.errors import RuntimeUnavailableError
from gerewrite.verify import process
from gerewrite.verify.process import WORKER, StallError
from gerewrite.verify.runtime import runtimes
from gerewrite.verify.worker import Limits
from helpers import model_of, parse, write

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="they send POSIX signals")

COUNTING = """g (int64 n) => (int64 y) <bool t = {1}, int64 zero = {0}> {
    y = Loop(n, t, zero) <body = b (int64 i, bool c, int64 a) => (bool d, int64 r) {
        d = Identity(c)  r = Identity(i) }> }"""


def count(runner, n, seconds=None):
    (outcome,) = runner([{"n": np.array(n)}], Limits(seconds))
    return outcome


@pytest.fixture
def counter():
    return runtimes.in_onnxruntime(parse(COUNTING))


@pytest.fixture
def own_worker(monkeypatch):
    worker = process.WorkerProcess()
    monkeypatch.setattr(runtimes, "WORKER", worker)
    yield worker
    worker.stop()


def test_waiting_for_the_cpu_does_not_count(counter):
    worker, pause = WORKER.start(), threading.Timer(0.5, lambda: worker.send_signal(signal.SIGCONT))
    # This stops it in the middle of the run, or before.
    stop = threading.Timer(0.005, lambda: (worker.send_signal(signal.SIGSTOP), pause.start()))
    stop.start()
    outcome = count(counter, 10_000, seconds=0.4)
    stop.join()
    pause.join()
    assert outcome == [9_999]


def test_work_counts(counter):
    assert isinstance(count(counter, 2**62, seconds=0.05), StallError)
    assert count(counter, 3) == [2]


@pytest.mark.parametrize("number", ["SIGKILL", "SIGSEGV"])
def test_a_run_is_repeated_after_a_signal_from_outside(counter, number):
    WORKER.start().send_signal(signal.Signals[number])
    assert count(counter, 3) == [2]


def test_a_worker_that_is_always_killed_is_no_fault_of_the_model(own_worker):
    with pytest.raises(RuntimeUnavailableError, match="from outside 3 times"):
        own_worker.call("version", limits=Limits(), prepare=lambda: own_worker.start().kill())


@pytest.mark.parametrize(
    ("program", "cause"),
    [(None, "set it to the path"), ("absent", "No such file"), ("failing", "exit status 3: no licence")],
)
def test_a_worker_that_cannot_start(own_worker, tmp_path, monkeypatch, program, cause):
    (tmp_path / "failing").write_text("#!/bin/sh\necho no licence >&2\nexit 3\n")
    (tmp_path / "failing").chmod(0o755)
    monkeypatch.setattr(sys, "executable", program and str(tmp_path / program))
    with pytest.raises(RuntimeUnavailableError, match=cause):
        gerewrite.evaluate(model_of(COUNTING), {"n": 3})


def test_a_broken_onnxruntime_is_an_error_whatever_start_up_prints(own_worker, tmp_path, monkeypatch):
    write(tmp_path / "sitecustomize.py", "import os; os.write(1, b'welcome'); os.write(2, b'home'); os.read(0, 9)")
    write(tmp_path / "onnxruntime.py", "import cuda_libraries")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(RuntimeUnavailableError, match="cannot be imported: No module named 'cuda_libraries'"):
        runtimes.onnxruntime.__wrapped__()


def test_without_onnxruntime_a_run_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    with pytest.warns(gerewrite.GerewriteWarning, match="pip install onnxruntime"):
        assert runtimes.onnxruntime.__wrapped__() is None


@pytest.mark.skipif(sys.platform != "linux", reason="it needs a pidfd")
def test_a_busy_worker_ends_with_its_parent_though_a_fork_of_that_lives():
    program = """if True:
        import os, pickle, sys
        from gerewrite.verify.process import WORKER
        from gerewrite.verify.worker import Limits
        WORKER.call("version", limits=Limits())
        # The worker reads this request with a call that never ends, and holds the GIL.
        class Endless:
            def __reduce__(self):
                return sum, (range(10**15),)
        pickle.dump(Endless(), WORKER._connection._requests)
        WORKER._connection._requests.flush()
        if os.fork():
            print(WORKER.start().pid, flush=True)
        sys.stdin.read()"""
    with subprocess.Popen([sys.executable, "-c", program], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as parent:
        worker = os.pidfd_open(int(parent.stdout.readline()))
        parent.kill()
        has_ended = bool(select.select([worker], [], [], 60)[0])
        if not has_ended:
            signal.pidfd_send_signal(worker, signal.SIGKILL)
        os.close(worker)
    assert has_ended


NARROW = ["bfloat16", "float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz", "int4", "uint4"]


@pytest.mark.parametrize("name", NARROW)
@pytest.mark.parametrize("numbers", [[1, 2, 6], [], 3])
def test_narrow_types_go_in_and_out(name, numbers):
    dtype = np.dtype(getattr(ml_dtypes, name))
    code = onnx.helper.np_dtype_to_tensor_dtype(dtype)
    type, shape = onnx.TensorProto.DataType.Name(code).lower(), "[N]" * np.ndim(numbers)
    text = f"""g (float{shape} x, {type}{shape} n) => ({type}{shape} y, float{shape} z) {{
        y = Cast<to = {code}>(x)  z = Cast<to = 1>(n) }}"""
    feeds = {"x": np.array(numbers, "f"), "n": np.array(numbers, dtype)}
    (direct,) = runtimes.in_onnxruntime(parse(text, 21))([feeds], Limits())
    model = gerewrite.load(parse(text, 21))
    for y, z in (direct, [gerewrite.evaluate([output], feeds)[0] for output in model.graph.outputs]):
        assert (y.dtype, y.astype("f").tolist(), z.tolist()) == (dtype, numbers, numbers)
