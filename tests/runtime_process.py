"""Runs models in onnxruntime in a process of its own, since some operands make it crash."""

import multiprocessing
import os
import signal

import onnx
import onnxruntime

# The long run of a differential test is this many times the quick one.
FUZZ = float(os.environ.get("GEREWRITE_FUZZ") or 1)
PATIENCE_SECONDS = 60
# The models are tiny, so a run that takes this much CPU time will never end. Some forms of DFT do not.
_CPU_SECONDS = 3


class Runtime:
    """A context manager. `run` gives the results, or None if the model does not load, fails or crashes."""

    def __init__(self):
        self._process = None
        self.failure = None

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self._stop()

    def run(self, model, feeds):
        if self._process is None:
            context = multiprocessing.get_context("spawn")
            self._pipe, theirs = context.Pipe()
            self._process = context.Process(target=_serve, args=(theirs,), daemon=True)
            self._process.start()
            theirs.close()
        try:
            self._pipe.send((model.SerializeToString(), feeds))
            if self._pipe.poll(PATIENCE_SECONDS):
                results, self.failure = self._pipe.recv()
                return results
        except (EOFError, OSError):
            pass
        self.failure = "it crashed or hung"
        self._stop()
        return None

    def newest_opset(self):
        for opset in range(onnx.defs.onnx_opset_version(), 7, -1):
            header = f'<ir_version: 8, opset_import: ["" : {opset}]>'
            if self.run(onnx.parser.parse_model(f"{header} g () => (int64 y) {{ y = Constant<value_int=1>() }}"), {}):
                return opset
        raise AssertionError(f"onnxruntime runs nothing: {self.failure}")

    def _stop(self):
        if self._process is not None:
            self._process.kill()
            self._process.join()
            self._pipe.close()
            self._process = None


def _serve(pipe):
    onnxruntime.set_default_logger_severity(4)
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    while True:
        model, feeds = pipe.recv()
        if hasattr(signal, "setitimer"):
            signal.setitimer(signal.ITIMER_PROF, _CPU_SECONDS)
        try:
            pipe.send((onnxruntime.InferenceSession(model, options).run(None, feeds), None))
        except Exception as error:
            pipe.send((None, str(error)))
