/* Runs the self-test, and trains on a synthetic image in blocks of rows. On a PC: cc -O2 ${name}.c ${name}_example.c */
#include <stdio.h>

#include "${name}.h"

static void push_image(${name}_trainer *trainer) {
    static float rows[${NAME}_INPUT_ROWS * ${NAME}_ROW_SIZE];
    for (int first_row = 0; first_row < ${NAME}_ROW_COUNT; first_row += ${NAME}_INPUT_ROWS) {
        /* Read your camera here. */
        for (int i = 0; i < ${NAME}_INPUT_ROWS * ${NAME}_ROW_SIZE; i++) rows[i] = (float)((first_row + i) % 7) / 7.0f;
        ${name}_push_rows(trainer, first_row, rows); /* After a failure, the call that takes the sample fails too. */
    }
}

int main(void) {
    static float target[${NAME}_TARGET_SIZE], output[${NAME}_OUTPUT_SIZE];
    ${name}_trainer *trainer = ${name}_create();

    if (${name}_self_test(trainer) != ${NAME}_OK) {
        puts("self-test failed");
        return 1;
    }
    puts("self-test passed");
    for (int step = 0; step < 3; step++) {
        for (int i = 0; i < ${NAME}_BATCH_SIZE; i++) {
            push_image(trainer);
            ${name}_status status = ${name}_feed_pushed(trainer, target);
            if (status != ${NAME}_OK) printf("status %d\n", (int)status);
        }
        printf("step %d: loss %f\n", ${name}_steps(trainer), (double)${name}_loss(trainer));
    }
    push_image(trainer);
    if (${name}_predict_pushed(trainer, output) != ${NAME}_OK) return 1;
    printf("first output: %f\n", (double)output[0]);
    return 0;
}
