"""Plausible wrong rules, each with its corrected twin.

A case is a pattern and a function that takes `fixed`, which is False for the wrong rule.
"""

import functools
import inspect
import math

import numpy as np

from gerewrite import op, require, rule

PAIRS = {}


def pair(pattern):
    def register(function):
        parameters = list(inspect.signature(function).parameters.values())[1:]
        twins = [functools.partial(function, fixed) for fixed in (False, True)]
        for twin in twins:
            twin.__name__, twin.__signature__ = function.__name__, inspect.Signature(parameters)
        PAIRS[function.__name__] = [rule(pattern)(twin) for twin in twins]

    return register


def is_float(value):
    return value.dtype.kind == "f"


def holds(value, number):
    return value.const is not None and bool((value.const == number).all())


def fits(constant, x):
    return constant.rank <= x.rank and all(
        a in (1, b) for a, b in zip(constant.shape[::-1], x.shape[::-1], strict=False)
    )


@pair(lambda x, w, b: x @ w + b)
def linear_without_a_rank_guard(fixed, x, w, b):
    require(w.rank == 2 and b.shape == w.shape[1:] and (x.rank == 2 or not fixed))
    return op.Linear(x, w, b)


@pair(lambda x, w, b: x @ w + b)
def linear_whose_bias_widens(fixed, x, w, b):
    require(x.rank == w.rank == 2 and (b.shape == w.shape[1:] if fixed else b.rank == 1))
    return op.Linear(x, w, b)


@pair(lambda x, w, b: x @ w + b)
def gemm_of_integers(fixed, x, w, b):
    require(x.rank == w.rank == 2 and b.shape == w.shape[1:] and (is_float(x) or not fixed))
    return op.Gemm(x, w, b)


@pair(lambda x, c: x + c)
def zero_that_broadcasts(fixed, x, c):
    require(holds(c, 0) and (fits(c, x) or not fixed))
    return x


@pair(lambda x, c: x * c)
def only_the_first_element_is_one(fixed, x, c):
    require(c.is_const and c.const.size and fits(c, x) and (holds(c, 1) if fixed else c.const.flat[0] == 1))
    return x


@pair(lambda x, a: op.LeakyRelu(op.Identity(x), alpha=a))
def dropped_slope(fixed, x, a):
    return op.LeakyRelu(x, alpha=a if fixed else None)


@pair(lambda x, w, b=None, **attrs: op.Conv(-x, w, b, **attrs))
def dropped_dilations(fixed, x, w, b, attrs):
    return op.Conv(x, -w, b, **{key: value for key, value in attrs.items() if fixed or key != "dilations"})


@pair(lambda x, w, b=None, **attrs: op.Conv(x, w, b, **attrs) * 2)
def bias_left_unscaled(fixed, x, w, b, attrs):
    return op.Conv(x, w * 2, b * 2 if b and fixed else b, **attrs)


@pair(lambda x, w, s, t, m, v, e, **attrs: op.BatchNormalization(op.Conv(x, w, **attrs), s, t, m, v, epsilon=e))
def batch_norm_with_a_fixed_epsilon(fixed, x, w, s, t, m, v, e, attrs):
    require(all(each.is_const for each in (w, s, t, m, v)))
    factor = s.const / np.sqrt(v.const + (e if fixed else 1e-5))
    return op.Conv(x, w.const * factor.reshape(-1, *[1] * (w.rank - 1)), t.const - m.const * factor, **attrs)


@pair(lambda a, b, c, alpha: op.Gemm(a, b, alpha=alpha) + c)
def dropped_alpha(fixed, a, b, c, alpha):
    require(c.shape == b.shape[1:] and is_float(a))
    return op.Gemm(a, b, c, alpha=alpha if fixed else 1.0)


@pair(lambda x, y: -(x - y))
def swapped_difference(fixed, x, y):
    return y - x if fixed else x - y


@pair(lambda a, b: op.Transpose(a) @ op.Transpose(b))
def swapped_product(fixed, a, b):
    require(a.rank == b.rank == 2 and (fixed or a.shape == b.shape == a.shape[::-1]))
    return op.Transpose(b @ a if fixed else a @ b)


@pair(lambda c, x, y: op.Where(op.Not(c), x, y))
def swapped_branches(fixed, c, x, y):
    return op.Where(c, y, x) if fixed else op.Where(c, x, y)


@pair(lambda x, p, q: op.Transpose(op.Transpose(x, perm=p), perm=q))
def transposes_in_the_wrong_order(fixed, x, p, q):
    return op.Transpose(x, perm=[p[i] for i in q] if fixed else [q[i] for i in p])


@pair(lambda x, p, q: op.Transpose(op.Transpose(x, perm=p), perm=q))
def equal_perms_need_not_cancel(fixed, x, p, q):
    require([p[i] for i in q] == sorted(p) if fixed else p == q)
    return x


@pair(lambda x, a, b: op.Cast(op.Cast(x, to=a), to=b))
def lossy_cast_chain(fixed, x, a, b):
    require(np.can_cast(x.dtype, a) or not fixed)
    return op.Cast(x, to=b)


@pair(lambda x, a, b: op.Cast(op.Cast(x, to=a), to=b))
def round_trip_through_a_type_as_wide(fixed, x, a, b):
    require(b == x.dtype and (np.can_cast(b, a) if fixed else a.itemsize >= b.itemsize))
    return x


@pair(lambda x, c: x / c)
def integer_reciprocal(fixed, x, c):
    require(c.is_const and c.const.all() and (is_float(x) or not fixed))
    return x * np.asarray(1 / c.const, x.dtype)


@pair(lambda x, y, z: x / y * z)
def integer_division_reordered(fixed, x, y, z):
    # In float16 the product overflows.
    require((is_float(x) and x.dtype.itemsize > 2) or not fixed)
    return x * z / y


@pair(lambda x, p, a: op.Softmax(op.Transpose(x, perm=p), axis=a))
def softmax_on_the_wrong_axis(fixed, x, p, a):
    return op.Transpose(op.Softmax(x, axis=p[a] if fixed else a), perm=p)


@pair(lambda x, y, z, a, b: op.Concat(op.Concat(x, y, axis=a), z, axis=b))
def concats_on_different_axes(fixed, x, y, z, a, b):
    require(a % x.rank == b % x.rank or not fixed)
    return op.Concat(x, y, z, axis=b)


@pair(lambda x, a, b: op.ReduceSum(op.ReduceSum(x, axes=a, keepdims=0), axes=b, keepdims=0))
def axes_not_renumbered(fixed, x, a, b):
    first = {axis % x.rank for axis in a}
    rest = [axis for axis in range(x.rank) if axis not in first]
    second = {rest[axis] if fixed else axis % len(rest) for axis in b}
    require(not first & second)
    return op.ReduceSum(x, axes=sorted(first | second), keepdims=0)


@pair(lambda x, a, k: op.ReduceMax(-x, axes=a, keepdims=k))
def maximum_of_negatives(fixed, x, a, k):
    # The maximum of no integers is the least one, which is not the negative of the greatest.
    require(is_float(x) or all(isinstance(dim, int) or dim.is_positive for dim in x.shape))
    return -(op.ReduceMin if fixed else op.ReduceMax)(x, axes=a, keepdims=k)


@pair(lambda x, s, t: op.Reshape(op.Reshape(x, s), t))
def reshape_copies_a_dim(fixed, x, t):
    require(t.is_const and (t.const.all() or not fixed))
    return op.Reshape(x, t)


@pair(lambda x, c: op.Relu(x * c))
def negative_scale_through_relu(fixed, x, c):
    require(c.is_const and ((c.const > 0).all() or not fixed))
    return op.Relu(x) * c


@pair(lambda x, low, high: op.Relu(op.Clip(x, low, high)))
def relu_into_clip(fixed, x, low, high):
    require(low.is_const and high.is_const)
    return op.Clip(
        x, np.array(low.const.clip(0), low.dtype), np.array(high.const.clip(0), high.dtype) if fixed else high
    )


@pair(lambda x, s, e, a, t: op.Slice(x, s, e, a, t))
def slice_ignores_its_step(fixed, x, s, e, t):
    require(holds(s, 0) and holds(e, 2**31 - 1) and (holds(t, 1) or not fixed))
    return x


@pair(lambda x, p, k: op.MaxPool(op.Pad(x, p), kernel_shape=k))
def zeros_are_not_a_max_pools_padding(fixed, x, p, k):
    begin, end = np.reshape(p.const, (2, -1)).tolist()
    require(not any(begin[:2] + end[:2]) and max(begin + end) < min(k))
    pads = begin[2:] + end[2:]
    require(not any(pads) or not fixed)
    return op.MaxPool(x, kernel_shape=k, pads=pads)


@pair(lambda x, a, b: op.Squeeze(op.Unsqueeze(x, axes=a), axes=b))
def squeeze_of_another_axis(fixed, x, a, b):
    require(sorted(a) == sorted(b) if fixed else len(a) == len(b))
    return x


@pair(lambda x, y: op.Not(op.Less(x, y)))
def not_less_and_nan(fixed, x, y):
    require(not is_float(x) or not fixed)
    return op.GreaterOrEqual(x, y)


@pair(lambda x: op.Sqrt(x * x))
def root_of_a_square(fixed, x):
    return op.Abs(x) if fixed else x


@pair(lambda x: x * 0.5 * (1 + op.Erf(x / math.sqrt(2))))
def gelu_of_the_other_kind(fixed, x):
    return op.Gelu(x, approximate="none" if fixed else "tanh")


@pair(lambda x, a, b: (x + a) * b)
def offset_left_unscaled(fixed, x, a, b):
    require(a.is_const and b.is_const)
    return x * b + (np.asarray(a.const * b.const) if fixed else a)


@pair(lambda x, w, c: x @ w * c)
def scale_by_rows_into_columns(fixed, x, w, c):
    require(x.rank == w.rank == 2 and w.is_const and c.is_const and fits(c, w) and (c.rank < 2 or not fixed))
    return x @ np.asarray(w.const * c.const)
