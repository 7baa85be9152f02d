"""Limits on input, far above any model that fits a microcontroller. They bound the cost of a corrupt file."""

from dataclasses import dataclass

from micro.base.errors import MicroError, OMStatus


@dataclass(frozen=True)
class Limit:
    description: str
    maximum: int

    def check(self, count: int) -> None:
        if count > self.maximum:
            message = f"too many {self.description}: {count:,}, and the limit is {self.maximum:,}"
            raise MicroError(message, OMStatus.LIMIT_EXCEEDED)


FILE_BYTES = Limit("bytes in one file", 128 << 20)
TENSORS = Limit("tensors", 60_000)
OPERATORS = Limit("operators", 20_000)
OPERANDS = Limit("operands over all operators", 400_000)
RANK = Limit("dimensions in one tensor", 8)
TENSOR_ELEMENTS = Limit("elements in one tensor", 1 << 23)
TOTAL_ELEMENTS = Limit("elements over all tensors", 1 << 26)
TIME_STEPS = Limit("time steps in one loop", 1024)
UNROLLED_OPERATORS = Limit("operators once loops are unrolled", 40_000)
STRIDED_TERMS = Limit("kernel calls for one operator", 4096)
BATCH_SIZE = Limit("samples in one batch", 1 << 16)
ARENA_BYTES = Limit("bytes of arena or flash", (1 << 28) - 1)
ARCHIVE_BYTES = Limit("bytes in an unpacked .npz (.npy files have no limit)", 2 << 30)
