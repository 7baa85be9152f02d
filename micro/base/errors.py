"""The exception type of all expected errors, and its status codes."""

from enum import IntEnum


class OMStatus(IntEnum):
    """Error categories. Values up to 11 match onert-micro's; those from 100 are specific to microtrain."""

    OK = 0
    UNSUPPORTED_TYPE = 1
    UNSUPPORTED_QUANTIZATION_TYPE = 2
    UNSUPPORTED_ACTIVATION = 3
    UNSUPPORTED_OP = 4
    UNKNOWN_ERROR = 5
    MODEL_NOT_IMPORT = 6
    FAILED_CHECK_CONDITION = 7
    UNSUPPORTED_DYNAMIC_SHAPE_CASE = 9
    FAIL_READ_CHECKPOINT_FILE = 11
    INVALID_STATE = 100
    OUT_OF_MEMORY = 101
    INVALID_DATA = 102
    NOT_FINITE = 103
    LIMIT_EXCEEDED = 104
    FILE_ERROR = 105
    TRAINING_FAILED = 106


class MicroError(Exception):
    """An expected error. The message names the cause, and `status` classifies it."""

    def __init__(self, message: str, status: OMStatus = OMStatus.FAILED_CHECK_CONDITION) -> None:
        super().__init__(message)
        self.status = status

    def __reduce__(self) -> tuple[object, ...]:
        """Makes subclasses with any constructor signature picklable, so that a worker process can raise them."""
        return Exception.__new__, (type(self), *self.args), vars(self)


def require(condition: object, message: str, status: OMStatus = OMStatus.FAILED_CHECK_CONDITION) -> None:
    if not condition:
        raise MicroError(message, status)
