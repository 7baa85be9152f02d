"""The gradients of integer weights and biases, a row at a time, and their updates.

A 16-bit master weight is w * 256 + residual - 128. With 8-bit master weights, `residual_count` is 0.
`reciprocals` has one over the initial unit of each channel's master weights.

A batch's `accumulator` has an int32 for each weight, and then their exponent plus ACCUMULATOR_BIAS; all 0 when empty.
"""

from micro.kernels.contracts import entry_point, inline, noinline
from micro.kernels.integer_backward import add_scaled_lanes
from micro.kernels.integer_forward import MAX_DOUBLINGS, LayerIndex, find_column_entries, find_row_entries
from micro.kernels.integer_optimizers import (
    DITHER_MASK,
    MAX_INT16,
    advance_dither,
    apply_integer_optimizer,
    get_decay_factor,
    get_multiplier,
    get_multiplier_shift,
    hash_dither,
    load_int16,
    store_int16,
)
from micro.kernels.integer_reals import (
    MANTISSA_OFFSET,
    REAL_ONE,
    get_exponent,
    get_mantissa,
    make_real,
    scale_real,
    shift_rounded,
)
from micro.kernels.optimizers import ACCUMULATE_GRADIENT, Optimizer
from micro.kernels.primitives import LANES, ROWS, BytePtr, Int8Ptr, IntPtr, load
from micro.kernels.state import CounterIndex

MAX_WEIGHT = 127
BIAS_LIMIT = 0x40000000
SATURATED_FLAG = 128  # in a weight exponent, from an update until `widen_weights`
ACCUMULATOR_BIAS = 512
ROW_DITHER_STEP = 0x1A827999  # 2**30 * (sqrt(2) - 1)
WEIGHT_VELOCITY_BITS = 10  # fraction bits below an int8 weight
MAX_BIAS_VELOCITY_BITS = 2  # fraction bits below an int32 bias
BIAS_VELOCITY_OFFSET = 127 + 16  # keeps the unit of a bias's velocity above 2**-17, so its range is at least 0.25
ROW_EXPONENTS = "weight_exponents[1, (row_count, exponent_stride)]"
MASTER_WEIGHTS = "w[row_count * row_length], residuals[residual_count]"
UPDATED = f"{MASTER_WEIGHTS}, {ROW_EXPONENTS}, sums[sum_count]"
MOMENTS = "moments[row_count * row_length * moment_bytes]"
SETTINGS = "state[StateIndex.COUNT], counters[CounterIndex.COUNT]"


@noinline
def normalize_row(sums: IntPtr, count: int) -> int:
    """Shifts `sums` to at most 2**15 in magnitude, and returns the shift."""
    bits = 0
    for k in range(count):
        bits = bits | sums[k] ^ sums[k] >> 31
    shift = 0
    while bits >> shift > MAX_INT16:
        shift += 1
    for k in range(count if shift else 0):
        sums[k] = shift_rounded(sums[k], shift)
    return shift


@inline
def add_to_weight(w: Int8Ptr, index: int, increment: int, flag: int) -> int:
    """Returns SATURATED_FLAG if the sum had to be limited, and else `flag`."""
    if increment == 0:
        return flag
    total = w[index] + increment
    if total < -MAX_WEIGHT or total > MAX_WEIGHT:
        w[index] = MAX_WEIGHT if total > 0 else -MAX_WEIGHT
        return SATURATED_FLAG
    w[index] = total
    return flag


@inline
def add_to_master_weight(w: Int8Ptr, residuals: BytePtr, index: int, increment: int, flag: int) -> int:
    residual = residuals[index] + increment
    residuals[index] = residual & 255
    return add_to_weight(w, index, residual >> 8, flag)


@noinline
def increment_weights(
    w: Int8Ptr, residuals: BytePtr, index: int, residual_count: int, sums: IntPtr, count: int, factor: int, dither: int
) -> int:
    """Adds sums * factor to the master weights, and returns SATURATED_FLAG or 0.

    Each rounding error carries over to the next weight. The first carry is uniform, so all are, and none is biased.
    """
    shift = get_multiplier_shift(factor)
    multiplier = get_multiplier(factor, shift)
    mask = (1 << shift) - 1
    carry = dither >> (30 - shift)
    flag = 0
    if residual_count:
        for k in range(0, count - 1, 2):  # Unrolled for a Cortex-M0+.
            carry = (carry & mask) + sums[k] * multiplier
            flag = add_to_master_weight(w, residuals, index + k, carry >> shift, flag)
            carry = (carry & mask) + sums[k + 1] * multiplier
            flag = add_to_master_weight(w, residuals, index + k + 1, carry >> shift, flag)
        if count & 1:
            carry = (carry & mask) + sums[count - 1] * multiplier
            flag = add_to_master_weight(w, residuals, index + count - 1, carry >> shift, flag)
    else:
        for k in range(count):
            carry = (carry & mask) + sums[k] * multiplier
            flag = add_to_weight(w, index + k, carry >> shift, flag)
    return flag


@inline
def update_weight_row(
    optimizer: int, state: IntPtr, w: Int8Ptr, residuals: BytePtr, index: int, residual_count: int, moments: BytePtr,
    weight_exponents: BytePtr, exponent_index: int, sums: IntPtr, count: int, scale: int, reciprocal: int, dither: int,
) -> None:  # fmt: skip
    reciprocal = scale_real(reciprocal, -(weight_exponents[exponent_index] & SATURATED_FLAG - 1))
    velocity_bits = WEIGHT_VELOCITY_BITS - 8 if residual_count else WEIGHT_VELOCITY_BITS
    factor = apply_integer_optimizer(
        optimizer, state, sums, count, scale, reciprocal, velocity_bits, moments, index, dither
    )
    flag = increment_weights(w, residuals, index, residual_count, sums, count, factor, dither)
    weight_exponents[exponent_index] = weight_exponents[exponent_index] | flag
    if optimizer == Optimizer.ADAMW:
        for k in range(count):
            sums[k] = w[index + k] * (256 if residual_count else 1)
        increment_weights(
            w, residuals, index, residual_count, sums, count, get_decay_factor(state), hash_dither(index, dither)
        )


@noinline
def align_accumulator(accumulator: IntPtr, size: int, exponent: int, spare_bits: int) -> int:
    """Prepares for sums in units of 2**exponent, with `spare_bits` of headroom. Returns the shift that they need."""
    increase = exponent - spare_bits + ACCUMULATOR_BIAS - accumulator[size]
    if increase > 0:
        for i in range(size if accumulator[size] else 0):
            accumulator[i] = shift_rounded(accumulator[i], increase)
        accumulator[size] += increase
    return accumulator[size] - ACCUMULATOR_BIAS - exponent


@noinline
def add_scaled_inputs(
    sums: IntPtr, index: int, x: BytePtr, x_index: int, count: int, zero_point: int, factor: int
) -> None:
    if LANES == 1 and count & ROWS - 1 == 0:  # Unrolled for a Cortex-M0+.
        for k in range(0, count, ROWS):
            for r in range(ROWS):
                add_scaled_lanes(sums, index + k + r, 1, load(x, x_index + k + r, 1) - zero_point, factor)
        return
    for k in range(0, count, LANES):
        add_scaled_lanes(sums, index + k, count - k, load(x, x_index + k, count - k) - zero_point, factor)


@noinline
def add_scaled_patch(
    sums: IntPtr, x: BytePtr, layer: IntPtr, factor: int, row: int, column: int, depth: int, first: int, x_stride: int
) -> None:
    """Adds `factor` times the patch of one output position: `depth` inputs of each tap, from `first` on."""
    zero_point = layer[LayerIndex.X_ZERO_POINT]
    stride = depth * layer[LayerIndex.KERNEL_WIDTH]
    rows = find_row_entries(layer, row)
    rows_end = rows + layer[LayerIndex.KERNEL_HEIGHT]
    columns = find_column_entries(layer, column)
    for j in range(layer[LayerIndex.KERNEL_WIDTH]):
        index = j * depth
        column_entry = layer[columns + j]
        for i in range(rows, rows_end):
            pixel = layer[i] + column_entry
            if pixel >= 0:
                start = pixel * x_stride + first
                if depth < ROWS:  # as in a first layer or a depthwise one, where a loop costs more than its work
                    for r in range(ROWS):
                        if r < depth:
                            sums[index + r] += (x[start + r] - zero_point) * factor
                else:
                    add_scaled_inputs(sums, index, x, start, depth, zero_point, factor)
            index += stride


@noinline
def sum_weight_gradients(
    sums: IntPtr, count: int, depth: int, x: BytePtr, first: int, x_stride: int, dy: Int8Ptr, argmax: BytePtr,
    channel: int, channels: int, layer: IntPtr,
) -> int:  # fmt: skip
    """Sums over all positions, for `depth` inputs of each tap from `first` on. Returns 0 if dy is zero throughout."""
    for k in range(count):
        sums[k] = 0
    pool_height = layer[LayerIndex.POOL_HEIGHT]
    pool_width = layer[LayerIndex.POOL_WIDTH]
    has_gradient = 0
    for row in range(layer[LayerIndex.HEIGHT]):
        for column in range(layer[LayerIndex.WIDTH]):
            gradient = dy[channel]
            if gradient:
                has_gradient = 1
                top = row * pool_height
                left = argmax[channel] if pool_height * pool_width > 1 else 0
                while left >= pool_width:
                    left -= pool_width
                    top += 1
                left += column * pool_width
                add_scaled_patch(sums, x, layer, gradient, top, left, depth, first, x_stride)
            channel += channels
    return has_gradient


@entry_point(
    writes=f"{UPDATED}, {MOMENTS}, accumulator[row_count * row_length + 1 if optimizer < 0 else 0]",
    reads=f"{SETTINGS}, reciprocals[row_count], x[x_size], x_exponent[1], dy[y_size + 1], layer[layer_size],"
    " argmax[argmax_size]",
    work="y_size // channels * row_count * row_length",
)
def update_convolution_integer(
    w: Int8Ptr, residuals: BytePtr, moments: BytePtr, weight_exponents: BytePtr, reciprocals: IntPtr, state: IntPtr,
    counters: IntPtr, sums: IntPtr, accumulator: IntPtr, x: BytePtr, x_exponent: BytePtr, dy: Int8Ptr, argmax: BytePtr,
    layer: IntPtr, optimizer: int, residual_count: int, moment_bytes: int, exponent_stride: int, row_count: int,
    row_length: int, sum_count: int, channels: int, x_stride: int, is_depthwise: int, spare_bits: int, x_size: int,
    y_size: int, argmax_size: int, layer_size: int,
) -> None:  # fmt: skip
    """A row with one tap may be longer than `sum_count`. With ACCUMULATE_GRADIENT, only `accumulator` changes."""
    exponent = dy[y_size] + x_exponent[0]
    shift = 0
    if optimizer == ACCUMULATE_GRADIENT:
        shift = align_accumulator(accumulator, row_count * row_length, exponent, spare_bits)
    dither = hash_dither(counters[CounterIndex.STEP], layer[LayerIndex.SEED])
    for c in range(row_count):
        for first in range(0, row_length, sum_count):
            count = min(sum_count, row_length - first)
            index = c * row_length + first
            dither = (dither + ROW_DITHER_STEP) & DITHER_MASK
            depth = 1 if is_depthwise else min(count, x_stride * layer[LayerIndex.RUN_LENGTH])
            has_gradient = sum_weight_gradients(
                sums, count, depth, x, c if is_depthwise else first, x_stride, dy, argmax, c, channels, layer
            )
            if optimizer == ACCUMULATE_GRADIENT:
                for k in range(count if has_gradient else 0):
                    accumulator[index + k] += shift_rounded(sums[k], shift)
            elif has_gradient != 0 or optimizer != Optimizer.SGD:
                scale = scale_real(layer[LayerIndex.X_SCALE], exponent + normalize_row(sums, count))
                update_weight_row(
                    optimizer, state, w, residuals, index, residual_count, moments, weight_exponents,
                    c * exponent_stride, sums, count, scale, reciprocals[c], dither,
                )  # fmt: skip


@entry_point(
    writes=f"{UPDATED}, {MOMENTS}",
    reads=f"{SETTINGS}, reciprocals[row_count], x[row_length], x_exponent[1], dy[row_count + 1]",
    work="row_count * row_length",
)
def update_dense_integer(
    w: Int8Ptr, residuals: BytePtr, moments: BytePtr, weight_exponents: BytePtr, reciprocals: IntPtr, state: IntPtr,
    counters: IntPtr, sums: IntPtr, x: BytePtr, x_exponent: BytePtr, dy: Int8Ptr, optimizer: int, residual_count: int,
    moment_bytes: int, exponent_stride: int, row_count: int, row_length: int, sum_count: int, x_scale: int,
    zero_point: int, seed: int,
) -> None:  # fmt: skip
    """For plain SGD on one position. Every row's gradient is a multiple of x, which SGD leaves in `sums`."""
    exponent = dy[row_count] + x_exponent[0] + get_exponent(x_scale) - MANTISSA_OFFSET
    dither = hash_dither(counters[CounterIndex.STEP], seed)
    for first in range(0, row_length, sum_count):
        count = min(sum_count, row_length - first)
        for k in range(count):
            sums[k] = x[first + k] - zero_point
        for c in range(row_count):
            dither = (dither + ROW_DITHER_STEP) & DITHER_MASK
            if dy[c]:
                scale = make_real(dy[c] * get_mantissa(x_scale), exponent)
                update_weight_row(
                    optimizer, state, w, residuals, c * row_length + first, residual_count, moments, weight_exponents,
                    c * exponent_stride, sums, count, scale, reciprocals[c], dither,
                )  # fmt: skip


@entry_point(
    writes=f"{UPDATED}, {MOMENTS}", reads=f"{SETTINGS}, reciprocals[row_count], accumulator[row_count * row_length + 1]"
)
def apply_weight_accumulator(
    w: Int8Ptr, residuals: BytePtr, moments: BytePtr, weight_exponents: BytePtr, reciprocals: IntPtr, state: IntPtr,
    counters: IntPtr, sums: IntPtr, accumulator: IntPtr, optimizer: int, residual_count: int, moment_bytes: int,
    exponent_stride: int, row_count: int, row_length: int, sum_count: int, x_scale: int, seed: int,
) -> None:  # fmt: skip
    exponent = accumulator[row_count * row_length] - ACCUMULATOR_BIAS
    dither = hash_dither(counters[CounterIndex.STEP], seed)
    for c in range(row_count):
        for first in range(0, row_length, sum_count):
            count = min(sum_count, row_length - first)
            index = c * row_length + first
            dither = (dither + ROW_DITHER_STEP) & DITHER_MASK
            for k in range(count):
                sums[k] = accumulator[index + k]
            scale = scale_real(x_scale, exponent + normalize_row(sums, count))
            update_weight_row(
                optimizer, state, w, residuals, index, residual_count, moments, weight_exponents, c * exponent_stride,
                sums, count, scale, reciprocals[c], dither,
            )  # fmt: skip


@inline
def halve_to_even(value: int) -> int:
    return (value + (value >> 1 & 1)) >> 1


@entry_point(writes=f"{MASTER_WEIGHTS}, weight_exponents[row_count], {MOMENTS}")
def widen_weights(
    w: Int8Ptr, residuals: BytePtr, moments: BytePtr, weight_exponents: BytePtr, residual_count: int, moment_bytes: int,
    row_count: int, row_length: int, max_doublings: int,
) -> None:  # fmt: skip
    """Doubles the scale of each row that has saturated. A row is all the weights that share a scale."""
    for c in range(row_count):
        if weight_exponents[c] >= SATURATED_FLAG:
            weight_exponents[c] -= SATURATED_FLAG
            if weight_exponents[c] < min(max_doublings, MAX_DOUBLINGS):
                weight_exponents[c] += 1
                for i in range(c * row_length, (c + 1) * row_length):
                    if residual_count:
                        master = halve_to_even(w[i] * 256 + residuals[i] - 128) + 128
                        w[i] = master >> 8
                        residuals[i] = master & 255
                    else:
                        w[i] = halve_to_even(w[i])
                    if moment_bytes == 2:  # A velocity is in the weights' units.
                        store_int16(moments, 2 * i, halve_to_even(load_int16(moments, 2 * i)))


@inline
def increment_bias(b: IntPtr, c: int, value: int, factor: int, dither: int) -> None:
    shift = get_multiplier_shift(factor)
    increment = (value * get_multiplier(factor, shift) + (dither >> (30 - shift))) >> shift
    if b[c] < BIAS_LIMIT - increment if increment > 0 else b[c] > -BIAS_LIMIT - increment:
        b[c] += increment


@entry_point(
    writes="b[channels], moments[channels * moment_bytes], sums[1], accumulator[channels + 1 if is_batch else 0]",
    reads=f"{SETTINGS}, reciprocals[channels], dy[y_size + 1 if y_size else 0]",
)
def update_bias_integer(
    b: IntPtr, moments: BytePtr, reciprocals: IntPtr, state: IntPtr, counters: IntPtr, sums: IntPtr,
    accumulator: IntPtr, dy: Int8Ptr, optimizer: int, moment_bytes: int, channels: int, is_batch: int,
    spare_bits: int, y_size: int, seed: int,
) -> None:  # fmt: skip
    """The gradient is the sum of dy over its positions or, if `y_size` is 0, the content of `accumulator`."""
    exponent = dy[y_size] if y_size else accumulator[channels] - ACCUMULATOR_BIAS
    shift = align_accumulator(accumulator, channels, exponent, spare_bits) if optimizer == ACCUMULATE_GRADIENT else 0
    dither = hash_dither(counters[CounterIndex.STEP], seed)
    for c in range(channels):
        total = 0 if y_size else accumulator[c]
        for i in range(c, y_size, channels):
            total += dy[i]
        dither = advance_dither(dither)
        if optimizer == ACCUMULATE_GRADIENT:
            accumulator[c] += shift_rounded(total, shift)
        elif total != 0 or optimizer != Optimizer.SGD:
            sums[0] = total
            scale = scale_real(REAL_ONE, exponent + (normalize_row(sums, 1) if max(total, -total) > MAX_INT16 else 0))
            velocity_bits = min(BIAS_VELOCITY_OFFSET - get_exponent(reciprocals[c]), MAX_BIAS_VELOCITY_BITS)
            factor = apply_integer_optimizer(
                optimizer, state, sums, 1, scale, reciprocals[c], velocity_bits, moments, c, dither
            )
            increment_bias(b, c, sums[0], factor, dither)
            if optimizer == Optimizer.ADAMW:
                sums[0] = b[c]
                factor = scale_real(get_decay_factor(state), normalize_row(sums, 1))
                increment_bias(b, c, sums[0], factor, hash_dither(c, dither))
