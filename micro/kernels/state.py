"""Indices of the hyperparameters and counters in the arena, and the status codes of routines."""

from enum import IntEnum


class StateIndex(IntEnum):
    """Indexes `state: FloatPtr`."""

    LEARNING_RATE = 0  # before the schedule
    BETA_1 = 1  # SGD's momentum, or one minus Adam's first beta
    BETA_2 = 2  # one minus Adam's second beta
    EPSILON = 3
    WEIGHT_DECAY = 4
    LOSS_SCALE = 5
    LOSS = 6  # of the last step, before its update
    EVALUATION_LOSS = 7  # the loss of the last evaluated sample
    CORRECT_COUNT = 8  # correct predictions in the most recent step or evaluation
    LOSS_SUM = 9  # over the pending batch
    CORRECT_SUM = 10
    SCHEDULED_RATE = 11  # LEARNING_RATE after the schedule
    STEP_SIZE = 12  # the multiplier of the update
    GRADIENT_SCALE = 13  # undoes the sum over the batch and the loss scale
    COUNT = 14
    # The last three are live only during an update. During sample input, their words hold these ints.
    PEAKS = 11  # of the features and of the targets: see outliers.py
    INPUT_PEAK = 13  # before a frozen prefix
    REPLAY_INDEX = 13  # the index of the stored sample being replayed


class CounterIndex(IntEnum):
    """Indexes `counters: IntPtr`."""

    STEP = 0  # updates applied
    STEPS_SINCE_SCALE_CHANGE = 1
    SEED = 2
    EPOCH = 3
    EPOCH_POSITION = 4  # position in this epoch's shuffle
    STORED_COUNT = 5  # samples in the store
    OUTLIER_GUARD = 6  # four bytes: see outliers.py
    PENDING_COUNT = 7  # samples in the pending batch
    OVERFLOWED = 8
    INPUT_IS_INT8 = 9  # the caller's sample is int8, not float32
    RATE_STEP = 10  # STEP when the user last set the rate
    COUNT = 11


class Status(IntEnum):
    OK = 0
    BAD_SAMPLE = 1  # not finite
    BAD_TARGET = 2  # not finite, or not a class index
    NOT_FINITE = 3  # non-finite loss, so the step was skipped; or non-finite result of predict or evaluate
    SCALE_LOWERED = 4  # a float16 gradient overflowed, so the step was skipped and the loss scale halved
    STORE_FULL = 5
    STORE_EMPTY = 6
    UNKNOWN_OPTIMIZER = 7
    BAD_PROGRAM = 8
    OUTLIER = 9  # the sample is far larger than the earlier ones, so it was rejected
    SCHEDULE_ENDED = 10  # the rate has decayed to zero, so the sample was rejected
    ROWS_OUT_OF_ORDER = 11  # `push_rows` expected another `first_row`, so the partial sample was discarded
    INCOMPLETE_SAMPLE = 12  # `push_rows` has not received all rows
    # The remaining statuses are internal.
    DONE = 13  # a kernel ends its routine early; reported as OK
    RETRACT_BATCH = 14  # the first sample, still in the pending batch, was an OUTLIER
    RETRACT_STEP = 15  # the same, but it has already updated the optimizer state
