from fuse_transformer import attention, fuse_attention, fuse_erf_gelu, fuse_normalize
from gerewrite.testing import check_pass


def block(b):
    q, k, v = (b.input(name, "float32[2,3,8]") for name in "qkv")
    heads, mask = b.const([2, 3, 4, 2]), b.input("mask", "float32[2,1,1,3]")
    return attention(q, k, v, heads, heads, heads, b.const(1.5), mask, b.const([2, 3, 8]))


def test_attention():
    check_pass(fuse_attention, examples=[block], firings=40, seed=0)


def test_layer_norm():
    check_pass(fuse_normalize, firings=60, seed=0)


def test_gelu():
    check_pass(fuse_erf_gelu, firings=20, seed=0)
