"""Steps for the Fourier transforms. They are linear, so before opset 17 a known length makes them a product."""

from __future__ import annotations

import numpy as np

from gerewrite.dialects.onnx.downgrades.calls import Downgrade, Results, changed, known
from gerewrite.errors import SpellingError
from gerewrite.ir.desc import Array
from gerewrite.ops.abstract import dtype_of, shape_of
from gerewrite.ops.algebra import axis_of
from gerewrite.ops.portable import op

# The matrix grows with the square of the length. At this one it may take 256 MB.
_LONGEST = 4096


def _matrix(count: object, parts: object, length: int | None, *, inverse: bool, onesided: bool) -> Array:
    """The transform of each of the `count * parts` numbers of a signal, as [number, frequency, part]."""
    if not isinstance(count, int) or parts not in (1, 2) or not 0 < max(count, length or 0) <= _LONGEST:
        raise SpellingError(f"it came with opset 17, and is a product only for a known length of at most {_LONGEST}")
    units = np.kron(np.eye(count), [[1]] if parts == 1 else [[1], [1j]])
    if inverse and onesided:
        return np.fft.irfft(units, length or max(2 * count - 2, 1))[..., None]
    spectra = (np.fft.ifft if inverse else np.fft.fft)(units, length or count)
    if onesided:
        spectra = spectra[:, : spectra.shape[1] // 2 + 1]
    return np.stack([spectra.real, spectra.imag], axis=-1)


@changed("DFT", 20)
def _axis_as_attribute(call: Downgrade) -> None:
    x, length, axis = call.operands(3)
    listed = [-2] if axis is None else known(axis)
    if listed is None:
        raise SpellingError("its axis is computed")
    call.attrs["axis"] = listed[0]
    call.inputs = [x] if length is None else [x, length]


@changed("DFT", 17)
def _transform(call: Downgrade) -> Results:
    x, length = call.operands(2)
    if length is not None and not known(length):
        raise SpellingError("it came with opset 17, and its length is computed")
    shape = shape_of(x)
    axis = axis_of(call.get("axis"), len(shape))
    options = {name: bool(call.get(name)) for name in ("inverse", "onesided")}
    matrix = _matrix(shape[axis], shape[-1], (known(length) or [None])[0], **options)
    order = list(range(len(shape)))
    order[axis], order[-2] = order[-2], order[axis]
    is_in_place = axis == len(shape) - 2
    others = [0] * (len(shape) - 2)
    rows = op.Reshape(x if is_in_place else op.Transpose(x, perm=order), [*others, len(matrix)])
    y = op.Reshape(rows @ matrix.reshape(len(matrix), -1).astype(dtype_of(x)), [*others, *matrix.shape[1:]])
    return [y if is_in_place else op.Transpose(y, perm=order)]


@changed("STFT", 17)
def _short_time_transform(call: Downgrade) -> Results:
    """A Conv with a cosine and a sine for each frequency."""
    signal, step, window, length = call.operands(4)
    (stride,) = known(step) or [None]
    (count,) = known(length) or (window.shape if window is not None else None) or [None]
    if stride is None or shape_of(signal)[2:] not in ((), (1,)):
        raise SpellingError("it came with opset 17, and is a Conv only for a real signal and a known step")
    matrix = _matrix(count, 1, None, inverse=False, onesided=bool(call.get("onesided")))
    filters = call.builder.const(matrix.reshape(len(matrix), 1, -1).T, dtype_of(signal))
    rows = op.Unsqueeze(signal, axes=[1]) if signal.rank == 2 else op.Transpose(signal, perm=[0, 2, 1])
    spectra = op.Conv(rows, filters if window is None else filters * window, kernel_shape=[count], strides=[stride])
    return [op.Reshape(op.Transpose(spectra, perm=[0, 2, 1]), [0, 0, *matrix.shape[1:]])]
