"""A decoder layer, spelled as TorchAir's converters spell PyTorch's operators."""

import numpy as np

from gerewrite import Graph, Model, op

ge = op.ge
HEADS, WIDTH = 4, 16
HIDDEN = HEADS * WIDTH


class Layer:
    """Sizes that are strings are dynamic. TorchAir reads those from an input, and packs them into each shape."""

    def __init__(self, *, batch=2, tokens=6, past=0, shared=2, dtype="float32", qwen=False):
        self.graph, self.rng, self.dtype, self.qwen = Graph("layer", "ge"), np.random.default_rng(0), dtype, qwen
        self.shared = shared
        x = self.input("x", batch, tokens, HIDDEN)
        self.batch, self.tokens = self.size(x, 0), self.size(x, 1)
        self.key_count = self.tokens + past if past else self.tokens
        tables = [ge.Unsqueeze(self.input(name, batch, tokens, WIDTH), axes=[1]) for name in ("cos", "sin")]
        mask = self.input("mask", batch, 1, tokens, tokens + past if past else tokens)
        caches = [self.input(name, batch, shared, past, WIDTH) if past else None for name in ("keys", "values")]
        x = x + self.attention(self.norm(x), tables, mask, caches)
        normed = self.norm(x)
        y = x + self.linear(ge.Swish(self.linear(normed, 32)) * self.linear(normed, 32), HIDDEN)
        self.model = Model(self.graph.set_outputs([y]))

    def input(self, name, *sizes):
        return self.graph.add_input(name, f"{self.dtype}[{','.join(map(str, sizes))}]")

    def weight(self, *sizes):
        return self.graph.add_const(self.rng.normal(0, 0.2, sizes).astype(self.graph.inputs[0].dtype))

    def size(self, x, axis):
        fixed = x.shape[axis]
        return fixed if isinstance(fixed, int) else ge.Gather(ge.Shape(x, dtype="int64"), np.array(axis))

    def shape(self, *sizes):
        if all(isinstance(size, int) for size in sizes):
            return list(sizes)
        return ge.Pack(*(self.graph.add_const(np.array(size)) if isinstance(size, int) else size for size in sizes))

    def view(self, x, *sizes):
        return ge.Reshape(x, self.shape(*sizes))

    def norm(self, x):
        wide = ge.Cast(x, dst_type="float32")
        mean = ge.ReduceMean(wide**2.0, [-1], keep_dims=True)
        return self.weight(x.shape[-1]) * ge.Cast(wide * ge.Rsqrt(mean + 1e-6), dst_type=x.dtype)

    def linear(self, x, columns, *, bias=False):
        rows = self.view(x, self.batch * self.tokens, x.shape[-1])
        y = ge.MatMul(rows, ge.Transpose(self.weight(columns, x.shape[-1]), [1, 0]))
        return self.view(y * 1.0 + self.weight(columns) if bias else y, self.batch, self.tokens, columns)

    def heads(self, x, count, tables=None):
        split = self.view(self.linear(x, count * WIDTH, bias=self.qwen), self.batch, self.tokens, count, WIDTH)
        y = ge.Transpose(self.norm(split) if self.qwen and tables else split, [0, 2, 1, 3])
        if tables is None:
            return y
        first, second = (ge.StridedSliceV2(y, *map(np.array, (*ends, 3, 1))) for ends in ((0, 8), (8, 2**31 - 1)))
        return y * tables[0] + ge.ConcatV2(-second, first, np.array(-1)) * tables[1]

    def repeated(self, x, cache):
        x = x if cache is None else ge.ConcatV2(cache, x, np.array(-2))
        if self.shared == HEADS:
            return x
        keys = self.key_count
        wide = self.shape(self.batch, self.shared, HEADS // self.shared, keys, WIDTH)
        return self.view(ge.Identity(ge.BroadcastTo(ge.Unsqueeze(x, axes=[2]), wide)), self.batch, HEADS, keys, WIDTH)

    def product(self, a, b, rows, inner, columns):
        stacks = self.view(a, self.batch * HEADS, rows, inner), self.view(b, self.batch * HEADS, inner, columns)
        return self.view(ge.BatchMatMul(*stacks), self.batch, HEADS, rows, columns)

    def attention(self, x, tables, mask, caches):
        q = self.heads(x, HEADS, tables)
        k = self.repeated(self.heads(x, self.shared, tables), caches[0])
        v = self.repeated(self.heads(x, self.shared), caches[1])
        keys = self.key_count
        scores = self.product(q, ge.Transpose(k, [0, 1, 3, 2]), self.tokens, WIDTH, keys) * 0.25 + mask
        weights = ge.Cast(ge.SoftmaxV2(ge.Cast(scores, dst_type="float32")), dst_type=x.dtype)
        y = ge.Identity(ge.Transpose(self.product(weights, v, self.tokens, keys, WIDTH), [0, 2, 1, 3]))
        return self.linear(self.view(y, self.batch, self.tokens, HIDDEN), HIDDEN)
