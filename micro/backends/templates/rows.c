#define REPEATED_BLOCK 0x80 /* a flag on a routine's number: the sample is one block, which stands for all */
#define RUN_TEST (RUN_FEED | REPEATED_BLOCK)

NOINLINE ${name}_status push_block(${name}_trainer *trainer, int first_row, const void *rows, int flags) {
    if (first_row < 0 || first_row > ${NAME}_ROW_COUNT) first_row = ${NAME}_ROW_COUNT; /* always out of order */
    return call_interpreter(trainer, PUSH_ROWS | first_row << FIRST_ROW_SHIFT | flags, rows, NULL);
}

/* Pushes a whole sample first, if there is one. */
NOINLINE ${name}_status run_routine(${name}_trainer *trainer, int routine, const void *sample, const void *target) {
    int stride = routine & REPEATED_BLOCK ? 0 : ${NAME}_ROW_SIZE * (routine & INT8_SAMPLE ? 1 : 4);
    for (int row = 0; sample && row < ${NAME}_ROW_COUNT; row += ${NAME}_INPUT_ROWS) {
        ${name}_status status = push_block(trainer, row, (const uint8_t *)sample + row * stride, routine & INT8_SAMPLE);
        if (status != ${NAME}_OK) return status;
    }
    return call_interpreter(trainer, routine & ~REPEATED_BLOCK, NULL, target);
}

${name}_status ${name}_push_rows(${name}_trainer *trainer, int first_row, const float *rows) {
    return push_block(trainer, first_row, rows, 0);
}
$int8
${name}_status ${name}_feed_pushed(${name}_trainer *trainer, const float *target) {
    return run_routine(trainer, RUN_FEED, NULL, target);
}

${name}_status ${name}_predict_pushed(${name}_trainer *trainer, float *output) {
    return run_routine(trainer, RUN_PREDICT, NULL, output);
}

${name}_status ${name}_evaluate_pushed(${name}_trainer *trainer, const float *target) {
    return run_routine(trainer, RUN_EVALUATE, NULL, target);
}

${name}_status ${name}_remember_pushed(${name}_trainer *trainer, const float *target) {
    return run_routine(trainer, RUN_STORE_SAMPLE, NULL, target);
}
