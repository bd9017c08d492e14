"""The models that the benchmarks work on."""

from __future__ import annotations

import runpy
import subprocess
import sys
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from huggingface_hub import hf_hub_download
from numpy.typing import NDArray
from onnx import helper, numpy_helper

WIDTH = 4
CORPUS = Path(__file__).resolve().parents[2] / "shared" / "corpus"
MODELS = {
    "MiniLM": ("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"),
    "Piper": ("rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"),
    "Kokoro": ("onnx-community/Kokoro-82M-v1.0-ONNX", "onnx/model.onnx"),
}

EXPORTS = {"SmolLM2": "smollm2_ts", "SmolLM2, 4-bit": "smollm2_q4", "Whisper encoder": "whisper_encoder_dynamo"}


def download(name: str) -> Path:
    return Path(hf_hub_download(*MODELS[name]))


def filled(name: str, folder: Path) -> Path:
    """An export of the corpus, with seeded weights."""
    path = folder / f"{name}.onnx"
    (source,) = CORPUS.glob(f"*/{name}.onnx.xz")
    subprocess.run([sys.executable, "-B", CORPUS / "fill.py", source, path], check=True)
    return path


def export_feeds(session: Any) -> dict[str, dict[str, NDArray[Any]]]:
    """The corpus's own cases for one of its exports, by name."""
    cases: dict[str, dict[str, NDArray[Any]]] = runpy.run_path(str(CORPUS / "feeds.py"))["feeds"](session)
    return cases


def make_chain(path: Path, nodes: int) -> Path:
    """Write MatMul, Add, MatMul, ..., each pair with weights of its own."""
    rng, model = np.random.default_rng(0), onnx.ModelProto(ir_version=8)
    model.opset_import.add(domain="", version=17)
    graph = model.graph
    graph.name = "chain"
    for k in range(nodes // 2):
        graph.initializer.append(numpy_helper.from_array(rng.random((WIDTH, WIDTH), np.float32) / 3, f"w{k}"))
        graph.initializer.append(numpy_helper.from_array(rng.random(WIDTH, np.float32), f"b{k}"))
        graph.node.add(op_type="MatMul", name=f"matmul{k}", input=[f"x{k}", f"w{k}"], output=[f"p{k}"])
        graph.node.add(op_type="Add", name=f"add{k}", input=[f"p{k}", f"b{k}"], output=[f"x{k + 1}"])
    graph.input.append(helper.make_tensor_value_info("x0", onnx.TensorProto.FLOAT, ["N", WIDTH]))
    graph.output.append(helper.make_tensor_value_info(f"x{nodes // 2}", onnx.TensorProto.FLOAT, ["N", WIDTH]))
    onnx.save(model, path)
    return path


def feeds(name: str) -> dict[str, NDArray[Any]]:
    """Inputs for a model. Piper's noise is turned off."""
    rng = np.random.default_rng(0)
    ids = rng.integers(1, 120, (1, 24))
    if name == "MiniLM":
        return {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
    if name == "Piper":
        return {"input": ids, "input_lengths": np.array([24]), "scales": np.array([0, 1, 0], np.float32)}
    style = rng.normal(0, 0.1, (1, 256)).astype(np.float32)
    return {"input_ids": ids[:, :6], "style": style, "speed": np.ones(1, np.float32)}
