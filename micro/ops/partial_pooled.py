"""A partly trained convolution with the max pool after it. Like PooledConvolution, it never holds the full map."""

from dataclasses import dataclass
from typing import Any

from micro.ir.calls import BufferKind
from micro.ir.emitter import Emitter
from micro.ir.gradients import GradientBuilder, TransferGradient
from micro.ir.loop_nest import Dim, LoopNest, infer_loop_nests
from micro.ir.network import Node, Span, Value, Weights
from micro.ir.strided_calls import emit_transfer
from micro.kernels.convolution import convolve_transposed_weights
from micro.kernels.pooling import compute_max_pool
from micro.ops.convolution import Convolution
from micro.ops.parameterized import InputGradient
from micro.ops.partial_layers import slice_channels
from micro.ops.pooled_convolution import PooledConvolution, fuse_pool
from micro.ops.pooling import MaxPool
from micro.ops.windows import ConvolutionGeometry


@dataclass(eq=False, kw_only=True)
class PartialPooledConvolution(PooledConvolution):
    trained_x: Value  # a copy of the trained channels, which is all of x that the backward pass needs

    @property
    def sources(self) -> list[Value]:
        return [self.x.value, self.trained_x]

    @property
    def saved_input(self) -> Span:
        return self.trained_x.to_span()

    def select_part(self, x: Value, weights: Weights) -> PooledConvolution:
        """Returns an ordinary node with the same output and argmax, for the channels in `x`."""
        fields = {name: item for name, item in vars(self).items() if name != "trained_x"}
        part: dict[str, Any] = {"x": x.to_span(), "weights": weights, "inputs": x.shape[-1]}
        return PooledConvolution(**fields | part).replace(frozen_weights=None, trained_channels=0)

    def differentiate(self, builder: GradientBuilder, dy: Value) -> None:
        assert self.frozen_weights
        if builder.requires_gradient(self.x.value):
            copy = slice_channels(self, self.trained_channels, self.inputs)
            frozen, argmax = self.select_part(copy.output, self.frozen_weights), self.unpack_argmax(builder)
            output = copy.output.derive("input gradient")
            dx = builder.add_node(InputGradient, output=output, forward=frozen, dy=dy, argmax=argmax, is_partial=True)
            nest = copy.terms[0].nest.select(1, 0)
            builder.accumulate_gradient(self.x.value, TransferGradient, dy=dx, nest=nest, is_partial=True)
        self.select_part(self.trained_x, self.weights).differentiate(builder, dy)

    def lower_float(self, emitter: Emitter) -> None:
        """Sums both parts over the convolution's rows for one pooled row, then pools them."""
        assert self.frozen_weights
        rows, columns, channels = self.pool.vertical, self.pool.horizontal, self.channels
        (stride_h, stride_w, row_stride), width = self.strides, self.horizontal.outputs
        parts = (
            (self.weights, 0, self.trained_channels),
            (self.frozen_weights, self.trained_channels, self.inputs - self.trained_channels),
        )
        y, x = emitter.define(self.output), emitter.read(self.x)
        sums = emitter.allocate("rows to pool", BufferKind.SCRATCH, rows.taps * width * channels, self.output.dtype)
        with self.record_argmax(emitter) as indices:
            for row in range(rows.outputs):
                for weights, start, depth in parts:
                    geometry = ConvolutionGeometry(
                        depth, channels, rows.taps, width, width * channels, channels, stride_h, stride_w,
                        self.vertical.taps, self.horizontal.taps, row_stride, self.inputs,
                        self.horizontal.taps * depth, depth,
                    )  # fmt: skip
                    emitter.call(
                        convolve_transposed_weights, geometry, y=sums, x=x.plus(row * rows.stride * stride_h + start),
                        w=emitter.read_weights(weights), accumulate=start > 0,
                        w_stride_c=weights.value.size // channels,
                    )  # fmt: skip
                offset = row * columns.outputs * channels
                emitter.call(
                    compute_max_pool, y=y.plus(offset), argmax_indices=indices.plus(offset), x=sums, channels=channels,
                    height=1, width=columns.outputs, y_stride_h=0, x_stride_h=0, x_stride_w=columns.stride * channels,
                    kernel_height=rows.taps, kernel_width=columns.taps, x_stride_kh=width * channels,
                    first_window_index=0, window_width=columns.taps if self.argmax else 0,
                )  # fmt: skip
        if self.bias:  # It is the same throughout a window, so it can follow the pool.
            broadcast = LoopNest((0, 0), (Dim(self.output.size // channels, (channels, 0)), Dim(channels, (1, 1))))
            emit_transfer(emitter, y, emitter.read_bias(self.bias, channels, self.output.dtype), broadcast, True)


def fuse_partial_pool(conv: Convolution, pool: MaxPool) -> list[Node]:
    assert conv.frozen_weights
    trained, frozen = (
        Weights(part.value, *infer_loop_nests(part.layout.indices().reshape(-1, conv.channels).T))
        for part in (conv.weights, conv.frozen_weights)
    )
    *padding, pooled = fuse_pool(conv, pool, trained)
    assert isinstance(pooled, PooledConvolution)
    copy = slice_channels(pooled, 0, conv.trained_channels)
    split: dict[str, Any] = {"frozen_weights": frozen, "trained_channels": conv.trained_channels}
    return [*padding, copy, PartialPooledConvolution(**vars(pooled) | split, trained_x=copy.output)]
