"""The device formats NC1HWC0, FRACTAL_NZ and FRACTAL_Z: a plain tensor, padded with zeros and cut into blocks."""

from __future__ import annotations

from typing import Any, NamedTuple

from gerewrite.ir.desc import DType
from gerewrite.ir.dims import Dim, Shape, format_shape
from gerewrite.ops import op
from gerewrite.ops.abstract import Input, rank_of, shape_of
from gerewrite.ops.portable import Inapplicable

# The rows of a fractal.
_ROWS = 16
_IMAGE_ORDERS = ("NCHW", "NHWC", "HWCN", "CHWN")


def default_block(dtype: DType | None) -> int:
    """C0, where no shape tells it."""
    if dtype is None or dtype.kind not in "fiuV" or (dtype.kind == "V" and dtype.name != "bfloat16"):
        raise Inapplicable("the size of a block is not known for its dtype")
    return 32 if dtype.itemsize == 1 else 16


def reorder(x: Any, source: str, target: str) -> Any:
    """A tensor whose axes are `source`, such as NHWC, with them in the order of `target`."""
    if sorted(source) != sorted(target):
        raise Inapplicable(f"{source} is no order of the axes {target}")
    return x if source == target else op.Transpose(x, perm=[source.index(axis) for axis in target])


class Tiling(NamedTuple):
    """How a plain tensor of `shape`, whose axes are in `order`, is stored in `format`, with `block` as C0."""

    format: str
    order: str
    shape: Shape
    block: int

    def device_shape(self) -> Shape:
        """Raises `Inapplicable` for a tiling that is not known."""
        if self.format == "FRACTAL_NZ" and self.shape:
            *batch, rows, columns = self._matrices()
            return (*batch, _count(columns, self.block), _count(rows, _ROWS), _ROWS, self.block)
        batch_size, channels, height, width = self._image()
        groups = _count(channels, self.block)
        if self.format == "NC1HWC0":
            return batch_size, groups, height, width, self.block
        if self.format == "FRACTAL_Z" and len(self.shape) == 4:
            return groups * _fixed(height) * _fixed(width), _count(batch_size, _ROWS), _ROWS, self.block
        raise Inapplicable(f"the format {self.format} is not known for {format_shape(self.shape)}")

    def fits(self, shape: Shape | None) -> bool:
        """Whether that may be the device shape."""
        return may_be_equal(shape, self.device_shape())

    def tile(self, x: Input) -> Any:
        """The plain tensor `x` in the device format."""
        device_shape = self.device_shape()
        if not may_be_equal(x.shape, self.shape):
            raise Inapplicable(f"it is not of the plain shape {format_shape(self.shape)}")
        if self.format == "FRACTAL_NZ":
            matrices = x if rank_of(x) > 1 else op.Unsqueeze(x, axes=[0])
            return _to_fractals(_split_last(matrices, self.block))
        image = reorder(x, self.order, "NHWC") if len(self.shape) == 4 else op.Reshape(x, [1, 1, 1, -1])
        blocks = op.Transpose(_split_last(image, self.block), perm=[0, 3, 1, 2, 4])
        if self.format == "NC1HWC0":
            return blocks
        return _to_fractals(op.Reshape(blocks, [0, device_shape[0], self.block]))

    def untile(self, x: Input) -> Any:
        """The plain tensor that `x` holds. What its padding holds is dropped."""
        if not self.fits(x.shape):
            raise Inapplicable(f"it is not {format_shape(self.shape)} in {self.format}")
        if self.format == "FRACTAL_NZ":
            *_, rows, columns = self._matrices()
            matrices = _join_last(_from_fractals(x, rows), columns)
            return matrices if len(self.shape) > 1 else op.Squeeze(matrices, axes=[0])
        batch_size, channels, height, width = self._image()
        if self.format == "FRACTAL_Z":
            groups = _count(channels, self.block)
            x = op.Reshape(_from_fractals(x, batch_size), [0, groups, height, width, self.block])
        image = _join_last(op.Transpose(x, perm=[0, 2, 3, 1, 4]), channels)
        return reorder(image, "NHWC", self.order) if len(self.shape) == 4 else op.Reshape(image, list(self.shape))

    def _matrices(self) -> Shape:
        return self.shape if len(self.shape) > 1 else (1, *self.shape)

    def _image(self) -> Shape:
        """The sizes N, C, H and W. A vector has channels only."""
        if len(self.shape) <= 1:
            return 1, _fixed(self.shape[0]) if self.shape else 1, 1, 1
        if len(self.shape) != 4 or self.order not in _IMAGE_ORDERS:
            raise Inapplicable(f"it is not known which axis of {format_shape(self.shape)} has the channels")
        return tuple(self.shape[self.order.index(axis)] for axis in "NCHW")


def may_be_equal(a: Shape | None, b: Shape | None) -> bool:
    """Whether two shapes have one rank, and no two numbers in them differ."""
    if a is None or b is None or len(a) != len(b):
        return False
    return all(x == y for x, y in zip(a, b, strict=True) if isinstance(x, int) and isinstance(y, int))


def _fixed(size: Dim) -> int:
    if not isinstance(size, int) or size < 1:
        raise Inapplicable("an axis that is cut into blocks is empty, or has no fixed size")
    return size


def _count(size: Dim, block: int) -> int:
    return -(-_fixed(size) // block)


def _split_last(x: Input, block: int) -> Any:
    """[..., size] as [..., blocks, block]."""
    rank, size = rank_of(x), _fixed(shape_of(x)[-1])
    if size % block:
        x = op.Pad(x, [0] * (2 * rank - 1) + [-size % block])
    return op.Reshape(x, [0] * (rank - 1) + [_count(size, block), block])


def _join_last(x: Input, size: Dim) -> Any:
    """The opposite of `_split_last`."""
    *leading, blocks, block = shape_of(x)
    padded = _fixed(blocks) * _fixed(block)
    joined = op.Reshape(x, [0] * len(leading) + [padded])
    return joined if padded == size else op.Slice(joined, [0], [size], [len(leading)])


def _last_axes(x: Input, *order: int) -> Any:
    """Permute the last axes, which `order` counts from 0."""
    leading = rank_of(x) - len(order)
    return op.Transpose(x, perm=[*range(leading), *(leading + axis for axis in order)])


def _to_fractals(x: Input) -> Any:
    """[..., rows, blocks, block] as [..., blocks, rows / 16, 16, block]."""
    return _last_axes(_split_last(_last_axes(x, 1, 2, 0), _ROWS), 1, 2, 0)


def _from_fractals(x: Input, rows: Dim) -> Any:
    """The opposite of `_to_fractals`."""
    return _last_axes(_join_last(_last_axes(x, 2, 0, 1), rows), 2, 0, 1)
