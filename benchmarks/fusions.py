"""Each fused operator beside what it replaces, in a default session of onnxruntime.

The forms that are slower are recorded in `plugins/gerewrite_passes/_speeds.py`, and the last column shows that record.
"""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import onnx
import onnx.parser

from gerewrite_passes._speeds import SLOWDOWNS
from optimizing import session
from timing import cpu_time_ratio, table

DTYPES = {"float32": "float", "float16": "float16"}


class Site(NamedTuple):
    """A fused form at one size. The bodies compute `y`."""

    form: str
    spelled_out: str
    fused: str
    inputs: Mapping[str, tuple[int, ...]]
    constants: Mapping[str, Any]
    opset: int = 23


def attention(batch: int, heads: int, queries: int, keys: int, width: int) -> Iterator[Site]:
    flat = heads * width
    inputs = {"q": (batch, queries, flat), "k": (batch, keys, flat), "v": (batch, keys, flat)}
    masked = {**inputs, "mask": (batch, 1, queries, keys)}
    constants = {"split": [0, 0, heads, width], "flat": [0, 0, flat], "scale": width**-0.5, "cap": 50.0}
    block = """
        q1 = Reshape(q, split) q2 = Transpose<perm = [0, 2, 1, 3]>(q1)
        k1 = Reshape(k, split) k2 = Transpose<perm = [0, 2, 3, 1]>(k1)
        v1 = Reshape(v, split) v2 = Transpose<perm = [0, 2, 1, 3]>(v1)
        product = MatMul(q2, k2) scores = Mul(product, scale) {} weights = Softmax<axis = -1>(logits)
        mixed = MatMul(weights, v2) joined = Transpose<perm = [0, 2, 1, 3]>(mixed) y = Reshape(joined, flat)"""
    with_mask = block.format("logits = Add(scores, mask)")
    with_cap = block.format("small = Div(scores, cap) capped = Tanh(small) logits = Mul(capped, cap)")
    counts = f"q_num_heads = {heads}, kv_num_heads = {heads}"
    multi_head = f"y = com.microsoft.MultiHeadAttention<num_heads = {heads}>(q, k, v, , , mask)"
    yield Site("Attention", with_mask, f"y = Attention<{counts}>(q, k, v, mask)", masked, constants)
    yield Site("MultiHeadAttention", with_mask, multi_head, masked, constants)
    yield Site("Attention with a cap", with_cap, f"y = Attention<{counts}, softcap = 50.0>(q, k, v)", inputs, constants)


def stacked_attention(heads: int, tokens: int, width: int) -> Iterator[Site]:
    """DeBERTa's, whose bias is as large as the scores. The fused form has what CUDA needs of that bias."""
    stack = (heads, tokens, width)
    inputs = {"q": stack, "k": stack, "v": (1, *stack), "bias": (heads, tokens, tokens)}
    shapes = {"by_head": [1, heads, tokens, -1], "flat": [1, tokens, -1], "split": [1, tokens, heads, -1]}
    constants: dict[str, Any] = {**shapes, "keep": np.ones((1, 1, tokens, tokens), bool), "fill": -6e4, "half": 0.5}
    constants["scale"] = width**-0.5
    spelled_out = """k1 = Transpose<perm = [0, 2, 1]>(k) k2 = Mul(k1, scale) product = MatMul(q, k2)
        biased = Add(product, bias) scores = Reshape(biased, by_head) logits = Where(keep, scores, fill)
        weights = Softmax<axis = -1>(logits) y = MatMul(weights, v)"""
    fused = f"""q0 = Reshape(q, by_head) q1 = Transpose<perm = [0, 2, 1, 3]>(q0) q2 = Reshape(q1, flat)
        k1 = Reshape(k, by_head)
        b1 = Reshape(bias, by_head) b2 = Mul(b1, half) b3 = Add(b2, fill) b4 = Max(b1, b3) mask = Where(keep, b4, fill)
        y1 = com.microsoft.MultiHeadAttention<num_heads = {heads}>(q2, k1, v, , , mask)
        y2 = Reshape(y1, split) y = Transpose<perm = [0, 2, 1, 3]>(y2)"""
    yield Site("MultiHeadAttention with the heads in the batch", spelled_out, fused, inputs, constants)


def layer(tokens: int, width: int) -> Iterator[Site]:
    numbers = {"half": 0.5, "one": 1.0, "two": 2.0, "root": 2**0.5, "epsilon": 1e-5}
    constants = {"gain": np.linspace(1, 2, width), "bias": np.linspace(-1, 1, width), **numbers}
    add, reuse = "sum = Add(x, skip)", "y = Mul(norm, sum)"
    rms_norm = """square = Pow(sum, two) mean = ReduceMean<axes = [-1]>(square) safe = Add(mean, epsilon)
        size = Sqrt(safe) unit = Div(sum, size) norm = Mul(unit, gain)"""
    gelu = "a = Add(x, bias) b = Div(a, root) step = Erf(b) gate = Add(step, one) c = Mul(a, gate) y = Mul(c, half)"
    silu = "gate = Sigmoid(x) y = Mul(x, gate)"
    pairs = {
        "SkipLayerNormalization": (
            f"{add} norm = LayerNormalization(sum, gain, bias) {reuse}",
            f"norm, , , sum = com.microsoft.SkipLayerNormalization(x, skip, gain, bias) {reuse}",
        ),
        "SkipSimplifiedLayerNormalization": (
            f"{add} {rms_norm} {reuse}",
            f"norm, , , sum = com.microsoft.SkipSimplifiedLayerNormalization(x, skip, gain) {reuse}",
        ),
        "RMSNormalization": (f"{add} {rms_norm} {reuse}", f"{add} norm = RMSNormalization(sum, gain) {reuse}"),
        "Gelu": (gelu, "a = Add(x, bias) y = Gelu(a)"),
        "BiasGelu": (gelu, "y = com.microsoft.BiasGelu(x, bias)"),
        "QuickGelu": (silu, "y = com.microsoft.QuickGelu<alpha = 1.0>(x)"),
        "Swish": (silu, "y = Swish(x)"),
    }
    inputs = dict.fromkeys(("x", "skip"), (1, tokens, width))
    for form, (spelled_out, fused) in pairs.items():
        yield Site(form, spelled_out, fused, inputs, constants, opset=24 if form == "Swish" else 23)


def group_norm(channels: int, side: int) -> Iterator[Site]:
    gain = np.linspace(1, 2, channels)
    constants = {"groups": [0, 8, -1], "ones": np.ones(8), "gain": gain, "column": gain.reshape(-1, 1, 1)}
    spelled_out = """grouped = Reshape(x, groups) norm = InstanceNormalization(grouped, ones, ones) shape = Shape(x)
        back = Reshape(norm, shape) scaled = Mul(back, column) y = Add(scaled, column)"""
    fused = "y = GroupNormalization<num_groups = 8>(x, gain, gain)"
    yield Site("GroupNormalization", spelled_out, fused, {"x": (1, channels, side, side)}, constants)


def sites() -> Iterator[Site]:
    # A prompt, a decoding step, the windows of an image, and wide heads.
    for sizes in ((1, 8, 256, 256, 64), (1, 8, 1, 2048, 64), (64, 3, 49, 49, 32), (1, 8, 128, 128, 256)):
        yield from attention(*sizes)
    for tokens in (128, 384):
        yield from stacked_attention(12, tokens, 64)
    for tokens in (16, 256):
        yield from layer(tokens, 768)
    for channels, side in ((32, 16), (320, 32)):
        yield from group_norm(channels, side)


def loaded(site: Site, body: str, opset: int, dtype: str) -> Any:
    ports = ", ".join(f"{DTYPES[dtype]}{list(shape)} {name}" for name, shape in site.inputs.items())
    header = f'<ir_version: 10, opset_import: ["" : {opset}, "com.microsoft" : 1]>'
    model = onnx.parser.parse_model(f"{header} site ({ports}) => (y) {{ {body} }}")
    for name, value in site.constants.items():
        array = np.asarray(value)
        typed = array.astype(dtype) if array.dtype.kind == "f" else array
        model.graph.initializer.append(onnx.numpy_helper.from_array(typed, name))
    return session(model.SerializeToString())


def ratio(site: Site, dtype: str) -> float:
    rng = np.random.default_rng(0)
    inputs = {name: rng.standard_normal(shape).astype(dtype) for name, shape in site.inputs.items()}
    before, after = loaded(site, site.spelled_out, 17, dtype), loaded(site, site.fused, site.opset, dtype)
    return cpu_time_ratio(before, after, inputs, seconds=0.2)


def rows() -> Iterator[list[str]]:
    by_form: dict[str, list[Site]] = {}
    for site in sites():
        by_form.setdefault(site.form, []).append(site)
    for form, own in by_form.items():
        ratios = ([ratio(site, dtype) for site in own] for dtype in DTYPES)
        record = SLOWDOWNS.get(form)
        recorded = f"{record.times}, left out for {' and '.join(record.targets)}" if record else ""
        yield [form, *(f"{min(each):.1f} to {max(each):.1f}" for each in ratios), recorded]


if __name__ == "__main__":
    table(["Fused form", *DTYPES, "Recorded"], rows())
