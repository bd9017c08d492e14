"""Opt-in passes to the narrower dtypes that Ascend's AI Core computes in."""

from gerewrite_passes.precision import float16, int32

PASSES = [int32.int64_to_int32, float16.float32_to_float16]
