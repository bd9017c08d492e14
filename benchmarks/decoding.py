"""One decoding step of SmolLM2 with 2,048 cached tokens, and the other exports of the corpus, once they are fused."""

import argparse
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from optimizing import operators, session
from timing import Command, cpu_time_ratio, ours, peer, table
from workloads import export_feeds, filled

CACHED = 2048
DECODERS = ("smollm2_ts", "smollm2_dynamo", "smollm2_q4")
OTHERS = ("whisper_encoder_dynamo", "dinov2_ts", "resnet50_qdq")
SECONDS_OF_RUNNING = 4


def contenders(source: Path, result: Path, *, with_peers: bool) -> dict[str, Command]:
    optimize: list[str | Path] = ["optimize", source, "-o", result, "--assume", "usual"]
    commands = {
        "gerewrite --opset 23": ours(*optimize, "--opset", "23"),
        "gerewrite --target onnxruntime": ours(*optimize, "--target", "onnxruntime"),
        "gerewrite --target onnxruntime-cpu": ours(*optimize, "--target", "onnxruntime-cpu"),
    }
    if with_peers:
        commands["onnxscript optimize_for_ort"] = peer("onnxscript_for_ort", source, result)
        commands["onnxruntime.transformers"] = peer("onnxruntime_transformers", source, result)
    return commands


def decoding_step(original: Any) -> dict[str, Any]:
    rng = np.random.default_rng(0)
    inputs: dict[str, Any] = {
        "input_ids": np.array([[7]]),
        "attention_mask": np.ones((1, CACHED + 1), np.int64),
        "position_ids": np.array([[CACHED]]),
    }
    for port in original.get_inputs():
        if port.name.startswith("past_key_values"):
            inputs[port.name] = rng.normal(0, 0.5, (1, port.shape[1], CACHED, port.shape[3])).astype(np.float32)
    return inputs


def difference(original: Any, fused: Any, cases: Mapping[str, Any]) -> str:
    """The largest over all outputs and cases, relative to the output's largest element."""
    gaps = []
    for name, inputs in cases.items():
        try:
            results = fused.run(None, inputs)
        except Exception:
            return f"fails on `{name}`"
        pairs = zip(original.run(None, inputs), results, strict=True)
        gaps += [abs(new - old).max() / abs(old).max() for old, new in pairs]
    return f"{np.max(gaps):.1g}"


def rows(model: str, with_peers: Sequence[str]) -> Iterator[list[str]]:
    with tempfile.TemporaryDirectory() as folder:
        source, result = filled(model, Path(folder)), Path(folder, "fused.onnx")
        original = session(source)
        cases = export_feeds(original)
        timed = decoding_step(original) if model in DECODERS else next(iter(cases.values()))
        for name, command in contenders(source, result, with_peers=model in with_peers).items():
            if subprocess.run([sys.executable, *command], capture_output=True, check=False).returncode:
                yield [model, name, "failed", "", "", ""]
                continue
            graph = onnx.load(result, load_external_data=False).graph
            softmaxes = sum(node.op_type == "Softmax" for node in graph.node)
            fused = session(result)
            gap = difference(original, fused, cases)
            ratio = cpu_time_ratio(original, fused, timed, seconds=SECONDS_OF_RUNNING)
            yield [model, name, f"{operators(graph):,}", str(softmaxes), gap, f"{ratio:.2f}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=DECODERS + OTHERS, default=DECODERS + OTHERS)
    parser.add_argument("--peers-on", nargs="*", choices=DECODERS, default=DECODERS, help="they take minutes on each")
    arguments = parser.parse_args()
    head = ["Model", "Tool", "Operators", "Softmaxes", "Difference", "Time"]
    table(head, (row for model in arguments.models for row in rows(model, arguments.peers_on)))


if __name__ == "__main__":
    main()
