"""Operators that only move data. Each is its numpy function, applied to element ids or to actual integers."""

import math

import numpy as np

from micro.base.errors import OMStatus, require
from micro.graph.model import Array
from micro.ops.activations import add_clamp, apply_fused_activation
from micro.ops.importer import Importer, is_real, register_importer, to_integers, validate_shape


@register_importer("RESHAPE")
def import_reshape(importer: Importer, x: Array, shape: Array | None = None) -> Array:
    # LiteRT ignores a shape operand that is not a vector.
    given = to_integers(shape) if shape is not None and shape.ndim == 1 else importer.get_option("new_shape")
    sizes = list(importer.operator.outputs[0].shape if given is None else given)
    if is_real(x) and importer.file_batch > 1 and sizes[:1] == [importer.file_batch]:
        sizes[0] = 1 if -1 in sizes or math.prod(sizes) > x.size else sizes[0]
    return x.reshape(sizes)


@register_importer("SQUEEZE")
def import_squeeze(importer: Importer, x: Array) -> Array:
    axes = importer.get_option("squeeze_dims")
    return np.squeeze(x, None if axes is None or not len(axes) else tuple(axes))


@register_importer("EXPAND_DIMS")
def import_expand_dims(importer: Importer, x: Array, axis: Array) -> Array:
    return np.expand_dims(x, to_integers(axis.reshape(())))


@register_importer("TRANSPOSE")
def import_transpose(importer: Importer, x: Array, order: Array) -> Array:
    return x.transpose(to_integers(order))


@register_importer("REVERSE_V2")
def import_reverse(importer: Importer, x: Array, axes: Array) -> Array:
    return np.flip(x, to_integers(axes))


@register_importer("SHAPE")
def import_shape(importer: Importer, x: Array) -> Array:
    return np.array(x.shape, np.int32)


@register_importer("CAST")
def import_cast(importer: Importer, x: Array) -> Array:
    dtype = importer.operator.outputs[0].dtype
    fits = dtype == "float32" if is_real(x) else dtype in ("int32", "int64", "bool")
    require(fits, f"a cast to {dtype} is unsupported here", OMStatus.UNSUPPORTED_TYPE)
    return x if is_real(x) else x.astype(dtype)


@register_importer("FILL")
def import_fill(importer: Importer, shape: Array, value: Array) -> Array:
    return np.broadcast_to(value.reshape(()), validate_shape(to_integers(shape)))


@register_importer("ZEROS_LIKE")
def import_zeros_like(importer: Importer, x: Array) -> Array:
    return np.broadcast_to(get_zero_like(importer, x), x.shape)


@register_importer("BROADCAST_TO")
def import_broadcast_to(importer: Importer, x: Array, shape: Array) -> Array:
    return np.broadcast_to(x, validate_shape(to_integers(shape)))


@register_importer("TILE")
def import_tile(importer: Importer, x: Array, times: Array) -> Array:
    validate_shape(size * count for size, count in zip(x.shape, to_integers(times), strict=True))
    return np.tile(x, to_integers(times))


def check_concatenation(parts: tuple[Array, ...]) -> tuple[Array, ...]:
    require(len({is_real(part) for part in parts}) == 1, "it joins integers and floats", OMStatus.UNSUPPORTED_TYPE)
    validate_shape([sum(part.size for part in parts)])
    return parts


@register_importer("CONCATENATION")
def import_concatenate(importer: Importer, *parts: Array) -> Array:
    joined = np.concatenate(check_concatenation(parts), importer.get_option("axis"))
    return apply_fused_activation(importer, lambda clamp: add_clamp(importer, joined, clamp))


@register_importer("PACK")
def import_pack(importer: Importer, *parts: Array) -> Array:
    return np.stack(check_concatenation(parts), importer.get_option("axis"))


@register_importer("UNPACK")
def import_unpack(importer: Importer, x: Array) -> list[Array]:
    count, expected = len(importer.operator.outputs), x.shape[importer.get_option("axis")]
    require(count == expected, f"it has {count} outputs; expected {expected}")
    return list(np.moveaxis(x, importer.get_option("axis"), 0))


@register_importer("SPLIT")
def import_split(importer: Importer, axis: Array, x: Array) -> list[Array]:
    return np.split(x, len(importer.operator.outputs), to_integers(axis.reshape(())))


@register_importer("SPLIT_V")
def import_split_v(importer: Importer, x: Array, sizes: Array, axis: Array) -> list[Array]:
    dimension, lengths = to_integers(axis.reshape(())), to_integers(sizes)
    require(len(lengths) == len(importer.operator.outputs), "it has the wrong number of outputs")
    rest = x.shape[dimension] - sum(lengths) - 1
    return np.split(x, np.cumsum([rest if length == -1 else length for length in lengths])[:-1], dimension)


@register_importer("SLICE")
def import_slice(importer: Importer, x: Array, begin: Array, size: Array) -> Array:
    bounds = zip(to_integers(begin), to_integers(size), strict=True)
    return x[tuple(slice(first, None if length == -1 else first + length) for first, length in bounds)]


@register_importer("STRIDED_SLICE")
def import_strided_slice(importer: Importer, x: Array, begin: Array, end: Array, strides: Array) -> Array:
    index: list[object] = []
    for axis, (first, stop, step) in enumerate(zip(*map(to_integers, (begin, end, strides)), strict=True)):
        names = ("ellipsis", "new_axis", "shrink_axis", "begin", "end")
        ellipsis, new_axis, shrink, from_start, to_end = (importer.get_option(f"{n}_mask") >> axis & 1 for n in names)
        stop += first if importer.get_option("offset") else 0
        if ellipsis or new_axis:
            index.append(... if ellipsis else None)
        elif shrink:
            index.append(0 if from_start else first)
        else:
            index.append(slice(None if from_start else first, None if to_end else stop, step))
    return np.asarray(x[tuple(index)])  # type: ignore[arg-type]


@register_importer("GATHER")
def import_gather(importer: Importer, x: Array, indices: Array) -> Array:
    require(not importer.get_option("batch_dims"), "batch_dims is unsupported", OMStatus.UNSUPPORTED_OP)
    validate_shape([x.size // x.shape[importer.get_option("axis")] * indices.size])
    return np.asarray(np.take(x, to_integers(indices), importer.get_option("axis")))


@register_importer("DYNAMIC_UPDATE_SLICE")
def import_update_slice(importer: Importer, x: Array, update: Array, starts: Array) -> Array:
    check_concatenation((x, update))
    max_starts = np.subtract(x.shape, update.shape)
    result = x.copy()
    corner = np.clip(to_integers(starts), 0, max_starts)
    result[tuple(slice(start, start + size) for start, size in zip(corner, update.shape))] = update
    return result


def get_zero_like(importer: Importer, x: Array) -> Array:
    return importer.get_scalar(0.0) if is_real(x) else np.zeros((), x.dtype)


def validate_padding(x: Array, amounts: list[list[int]]) -> list[list[int]]:
    validate_shape(size + before + after for size, (before, after) in zip(x.shape, amounts, strict=True))
    return amounts


def pad_tensor(importer: Importer, x: Array, amounts: list[list[int]], value: Array | None = None) -> Array:
    is_zero = value is None or (is_real(value) and np.array_equal(importer.get_data(value.reshape(())), 0))  # type: ignore[arg-type]
    fill_value = (
        get_zero_like(importer, x) if value is None or is_zero else check_concatenation((x, value))[1].reshape(())
    )
    return np.pad(x, validate_padding(x, amounts), constant_values=fill_value)


@register_importer("PAD", "PADV2")
def import_pad(importer: Importer, x: Array, amounts: Array, value: Array | None = None) -> Array:
    return pad_tensor(importer, x, to_integers(amounts), value)


@register_importer("MIRROR_PAD")
def import_mirror_pad(importer: Importer, x: Array, amounts: Array) -> Array:
    padding = validate_padding(x, to_integers(amounts))
    return np.pad(x, padding, "symmetric" if importer.get_option("mode") else "reflect")


@register_importer("SPACE_TO_BATCH_ND")
def import_space_to_batch(importer: Importer, x: Array, block: Array, amounts: Array) -> Array:
    blocks, count = to_integers(block), block.size
    x = pad_tensor(importer, x, [[0, 0], *to_integers(amounts), *[[0, 0]] * (x.ndim - 1 - count)])
    sizes, rest = [size // side for size, side in zip(x.shape[1:], blocks)], x.shape[1 + count :]
    x = x.reshape(len(x), *(n for pair in zip(sizes, blocks) for n in pair), -1)
    x = x.transpose(*range(2, 2 * count + 1, 2), 0, *range(1, 2 * count, 2), -1)
    return x.reshape(-1, *sizes, *rest)


@register_importer("BATCH_TO_SPACE_ND")
def import_batch_to_space(importer: Importer, x: Array, block: Array, crops: Array) -> Array:
    blocks, count = to_integers(block), block.size
    sizes, rest = x.shape[1 : 1 + count], x.shape[1 + count :]
    x = x.reshape(*blocks, -1, *sizes, math.prod(rest))
    x = x.transpose(count, *(axis for k in range(count) for axis in (count + 1 + k, k)), -1)
    x = x.reshape(len(x), *(size * side for size, side in zip(sizes, blocks)), *rest)
    kept = (slice(before, size - after) for size, (before, after) in zip(x.shape[1:], to_integers(crops)))
    return x[(slice(None), *kept)]
