"""The models that the benchmarks work on."""

from __future__ import annotations

from pathlib import Path

from huggingface_hub import hf_hub_download

MODELS = {
    "MiniLM": ("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"),
    "Piper": ("rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"),
    "Kokoro": ("onnx-community/Kokoro-82M-v1.0-ONNX", "onnx/model.onnx"),
}


def download(name: str) -> Path:
    return Path(hf_hub_download(*MODELS[name]))
