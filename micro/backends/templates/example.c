/* Runs the self-test, trains on a synthetic sample and saves. On a PC: cc -O2 ${name}.c ${name}_example.c */
#include <stdio.h>
#include <string.h>

#include "${name}.h"

/* RAM simulates two flash slots. On a board, call its flash driver here. */
static uint8_t slots[2][${NAME}_SLOT_BYTES];

static int read_slot(void *context, int slot, uint32_t offset, void *data, uint32_t size) {
    (void)context;
    memcpy(data, slots[slot] + offset, size);
    return 0;
}

static int write_slot(void *context, int slot, uint32_t offset, const void *data, uint32_t size) {
    (void)context;
    memcpy(slots[slot] + offset, data, size);
    return 0;
}

static int erase_slot(void *context, int slot) {
    (void)context;
    memset(slots[slot], 0xFF, sizeof slots[slot]);
    return 0;
}

int main(void) {
    static float sample[${NAME}_INPUT_SIZE], target[${NAME}_TARGET_SIZE], output[${NAME}_OUTPUT_SIZE];
    const ${name}_storage storage = {read_slot, write_slot, erase_slot, NULL, sizeof slots[0]};
    ${name}_trainer *trainer = ${name}_create();

    if (${name}_self_test(trainer) != ${NAME}_OK) {
        puts("self-test failed");
        return 1;
    }
    puts("self-test passed");
    if (${name}_load(trainer, &storage) == ${NAME}_OK) printf("resumed at step %d\n", ${name}_steps(trainer));

    for (int i = 0; i < ${NAME}_INPUT_SIZE; i++) sample[i] = (float)(i % 7) / 7.0f; /* read your sensor here */
    for (int step = 0; step < 3; step++) {
        for (int i = 0; i < ${NAME}_BATCH_SIZE; i++) {
            ${name}_status status = ${name}_feed(trainer, sample, target);
            if (status != ${NAME}_OK) printf("status %d\n", (int)status);
        }
        printf("step %d: loss %f\n", ${name}_steps(trainer), (double)${name}_loss(trainer));
    }
    ${name}_predict(trainer, sample, output);
    printf("first output: %f\n", (double)output[0]);
    return ${name}_save(trainer, &storage) != ${NAME}_OK;
}
