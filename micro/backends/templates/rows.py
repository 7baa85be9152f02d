# The trainer of an export with `input_rows`, which takes each sample in blocks of rows. Written by microtrain.
from . import _INT8, Trainer, _check_array, _has_type, model

_EXPORT_ID = 0
_BLOCK_SIZE = model.INPUT_ROWS * model.ROW_SIZE
_call = Trainer._call  # `super()` would allocate


class RowTrainer(Trainer):
    def push_rows(self, first_row, rows):
        # Takes INPUT_ROWS rows. The last block may be shorter. A `first_row` of 0 starts a new sample.
        if not 0 <= first_row < model.ROW_COUNT:
            raise ValueError("first_row must be from 0 to %d, not %d" % (model.ROW_COUNT - 1, first_row))
        is_int8 = model.TAKES_INT8 and _has_type(rows, _INT8)
        size = min(model.INPUT_ROWS, model.ROW_COUNT - first_row) * model.ROW_SIZE
        _check_array("rows", rows, _BLOCK_SIZE if len(rows) == _BLOCK_SIZE else size, is_int8)
        if self._owns_arena:
            self._counters.input_is_int8 = 1 if is_int8 else 0
        return _call(self, model.PUSH_ROWS | first_row << model.FIRST_ROW_SHIFT, rows)

    def feed_pushed(self, target):
        return _call(self, model.FEED, b"", self._check_target(target))

    def predict_pushed(self, output):
        _check_array("the output", output, model.OUTPUT_SIZE)
        return _call(self, model.PREDICT, b"", output)

    def evaluate_pushed(self, target):
        return _call(self, model.EVALUATE, b"", self._check_target(target))

    def remember_pushed(self, target):
        return _call(self, model.STORE_SAMPLE, b"", self._check_target(target))

    def _call(self, routine, sample=b"", target=b""):
        # Pushes a whole sample first. The self-test's sample is one block, which is repeated.
        if len(sample):
            view, stride = memoryview(sample), model.ROW_SIZE if len(sample) == model.INPUT_SIZE else 0
            for first_row in range(0, model.ROW_COUNT, model.INPUT_ROWS):
                if _call(self, model.PUSH_ROWS | first_row << model.FIRST_ROW_SHIFT, view[first_row * stride :]):
                    return self.status
        return _call(self, routine, b"", target)
