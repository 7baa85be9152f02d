"""Sums, means and maxima along axes, and the normalisations that are made of them."""

import math

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from micro.graph.model import Array
from micro.ir.loop_nest import infer_loop_nests
from micro.ir.network import Clamp
from micro.kernels.activations import ActivationFunction
from micro.kernels.elementwise import Operation
from micro.ops.activations import add_activation, add_clamp, apply_fused_activation
from micro.ops.elementwise import add_binary_node, add_square
from micro.ops.importer import ElementIds, Importer, get_offsets, register_importer, to_integers
from micro.ops.pooling import reduce_rows_to_maximum
from micro.ops.strided_sum import StridedSum, StridedTerm

Axes = tuple[int, ...]


def add_sum(importer: Importer, x: ElementIds, axes: Axes, mean: bool) -> ElementIds:
    """Keeps the summed axes, with size 1."""
    output, y = importer.create_value(1 if axis in axes else size for axis, size in enumerate(x.shape))
    order = np.argsort(x, axis=None, kind="stable")
    nests = infer_loop_nests(*(get_offsets(ids).ravel()[order] for ids in (np.broadcast_to(y, x.shape), x)))
    if len(nests) > 1 or not importer.has_one_source(x):
        return add_sum(importer, importer.materialize_tensor(x), axes, mean)
    term = StridedTerm(importer.get_source(x), nests[0], y.size / x.size if mean else 1)
    importer.add_node(StridedSum(output=output, terms=[term], rounding="mean" if mean else "sum"))
    return y


def add_maximum(importer: Importer, x: ElementIds, axes: Axes) -> ElementIds:
    shape = [1 if axis in axes else size for axis, size in enumerate(x.shape)]
    rows = np.moveaxis(x, axes, range(len(axes))).reshape(-1, math.prod(shape))
    return reduce_rows_to_maximum(importer, rows).reshape(shape)


@register_importer("MEAN", "SUM", "REDUCE_MAX")
def import_reduction(importer: Importer, x: ElementIds, axes: Array) -> ElementIds:
    along = tuple(sorted({normalize_axis_index(axis, x.ndim) for axis in to_integers(axes.ravel())}))
    code = importer.operator.code
    y = add_maximum(importer, x, along) if code == "REDUCE_MAX" else add_sum(importer, x, along, mean=code == "MEAN")
    return y if importer.get_option("keep_dims") else np.squeeze(y, along)


@register_importer("REDUCE_PROD")
def import_product(importer: Importer, x: Array, axes: Array) -> Array:
    """Of shapes only, as Dense on 3-D input has."""
    along = tuple(to_integers(axes.ravel()))
    return np.asarray(np.prod(to_integers(x), along, dtype=x.dtype, keepdims=importer.get_option("keep_dims")))


def divide_by_root_mean_square(importer: Importer, x: ElementIds, axes: Axes, epsilon: float) -> ElementIds:
    mean_square = add_sum(importer, add_square(importer, x), axes, mean=True)
    power = add_binary_node(importer, Operation.ADD, mean_square, importer.get_scalar(epsilon))
    return add_binary_node(importer, Operation.MUL, x, add_activation(importer, power, ActivationFunction.RSQRT))


@register_importer("L2_NORMALIZATION")
def import_l2_normalization(importer: Importer, x: ElementIds) -> ElementIds:
    power = add_clamp(importer, add_sum(importer, add_square(importer, x), (x.ndim - 1,), mean=False), Clamp(low=1e-12))
    scale = add_activation(importer, power, ActivationFunction.RSQRT)
    return apply_fused_activation(importer, lambda clamp: add_binary_node(importer, Operation.MUL, x, scale, clamp))


@register_importer("RMS_NORM")
def import_rms_norm(importer: Importer, x: ElementIds, gamma: ElementIds) -> ElementIds:
    normalized = divide_by_root_mean_square(importer, x, (x.ndim - 1,), importer.get_option("epsilon"))
    return add_binary_node(importer, Operation.MUL, normalized, gamma)
