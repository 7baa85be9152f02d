"""Where only a ReLU's gradient still needs an activation, keeps one bit of each element instead."""

from micro.ir.calls import UINT8, Buffer, BufferKind, Call, CallGroup, Pointer
from micro.ir.lowered_program import LoweredProgram
from micro.kernels.activations import apply_gradient_mask, backprop_clamp, compute_clamp_mask
from micro.kernels.contracts import ENTRY_POINTS

MIN_MASKED_BYTES = 128  # A mask costs two more calls


def is_maskable(call: Call) -> bool:
    return call.contract.function is backprop_clamp and call.named_arguments["y"].buffer.size >= MIN_MASKED_BYTES


def mask_activations(lowered: LoweredProgram) -> LoweredProgram:
    """Works on calls, since whether a mask frees memory depends on the buffers' lifetimes."""
    groups = lowered.training
    clamps = [index for index, group in enumerate(groups) if is_maskable(group.calls[0])]
    if not (clamps and lowered.optimizations.masks):
        return lowered
    uses: dict[Buffer, list[int]] = {}
    for index, group in enumerate(groups):
        for buffer in group.buffers:
            uses.setdefault(buffer, []).append(index)
    first_uses = {indices[0] for indices in uses.values()}
    rewritten = [[group] for group in groups]
    for index in clamps:
        group, arguments = groups[index], groups[index].calls[0].named_arguments
        dy, y, size = arguments.pop("dy"), arguments["y"].buffer, arguments["size"]
        *_, previous, last = uses[y]
        # A call that can overwrite y will do so, once y dies there. The mask must be computed before it.
        overwrites = any(old is y for call in groups[previous].calls for _, old in call.find_overwritable_pairs())
        if last != index or not (overwrites or any(between in first_uses for between in range(previous + 1, index))):
            continue
        mask = Pointer(Buffer(f"{y.layer}: ReLU mask", BufferKind.MASK, (size + 7) // 8, UINT8, layer=y.layer))
        write = Call.bind(ENTRY_POINTS[compute_clamp_mask.__name__], arguments | {"mask": mask})
        read = Call.bind(ENTRY_POINTS[apply_gradient_mask.__name__], {"dy": dy, "mask": mask, "size": size})
        rewritten[previous].insert(0 if overwrites else len(rewritten[previous]), CallGroup([write], is_pure=True))
        rewritten[index][rewritten[index].index(group)] = CallGroup([read])
    return lowered.replace_training([group for replacement in rewritten for group in replacement])
