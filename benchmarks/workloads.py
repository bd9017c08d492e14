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


def make_experts(path: Path, nodes: int) -> Path:
    """Write the corpus's mixture of experts, with its second layer repeated until it has about that many nodes.

    Each layer has four experts, and a cache and weights of its own.
    """
    model = onnx.load(filled("moe_ts", path.parent))
    graph, rng = model.graph, np.random.default_rng(0)
    original = list(graph.node)
    places = [place for place, node in enumerate(original) if "/layers.1/" in node.name]
    layer, head = original[places[0] : places[-1] + 1], original[places[-1] + 1 :]
    shared = {name for node in (*original[: places[0]], *head) for name in node.input}
    read = {name for node in layer for name in node.input}
    weights = [tensor for tensor in graph.initializer if tensor.name in read - shared]
    caches = [[info for info in side if ".1." in info.name] for side in (graph.input, graph.output)]
    own = [name for node in layer for name in node.output]
    own += [tensor.name for tensor in weights] + [info.name for info in caches[0]]
    layer_input, layer_output = (f"/model/model/layers.{number}/Add_1_output_0" for number in (0, 1))

    del graph.node[places[-1] + 1 :]
    last = layer_output
    for number in range(2, 2 + round((nodes - len(original)) / len(layer))):
        names = {name: f"{name}/{number}" for name in own} | {layer_input: last}
        graph.node.extend(_renamed(node, names, f"{node.name}/{number}") for node in layer)
        for tensor in weights:
            shuffled = rng.permuted(numpy_helper.to_array(tensor))
            graph.initializer.append(numpy_helper.from_array(shuffled, names[tensor.name]))
        for side, infos in zip((graph.input, graph.output), caches, strict=True):
            side.extend(helper.make_value_info(names[info.name], info.type) for info in infos)
        last = names[layer_output]
    graph.node.extend(_renamed(node, {layer_output: last}, node.name) for node in head)
    onnx.save(model, path)
    return path


def _renamed(node: onnx.NodeProto, names: dict[str, str], name: str) -> onnx.NodeProto:
    inputs, outputs = ([names.get(each, each) for each in ports] for ports in (node.input, node.output))
    return onnx.NodeProto(op_type=node.op_type, name=name, input=inputs, output=outputs, attribute=node.attribute)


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
