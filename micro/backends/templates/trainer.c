/* ---- The model ---- */

$constants

/* A region of the arena that persists between steps. */
typedef struct {
    uint32_t tag, offset, size, flags;
} Section;

${NAME}_CONSTANT_SECTION static const Section sections[] = {
$sections
};
#define END_OF_SECTIONS (sections + sizeof sections / sizeof *sections)

#if ${NAME}_STORE_SIZE
/* One for each part of a stored sample. The last holds targets, and has no padding. */
typedef struct {
    uint32_t tag, offset, row_bytes;
} StoreTable;

${NAME}_CONSTANT_SECTION static const StoreTable store_tables[] = {
$store_tables
};
#define END_OF_STORE_TABLES (store_tables + sizeof store_tables / sizeof *store_tables)
#endif

$arrays

/* ---- The interface ---- */

/* From here on, code is brief or waits for storage, so its size matters more than its speed. */
#if defined(__clang__) && defined(__OPTIMIZE__)
#pragma clang attribute push(__attribute__((minsize)), apply_to = function)
#endif

#define ARENA(trainer) ((BytePtr)(uintptr_t)(trainer))
#define STATE(trainer) ((FloatPtr)(void *)(ARENA(trainer) + STATE_OFFSET))
#define COUNTERS(trainer) ((IntPtr)(void *)(ARENA(trainer) + COUNTERS_OFFSET))
#define FIRST_WORD(trainer) (*(IntPtr)(void *)ARENA(trainer))
#define END_MARK(trainer) (((IntPtr)(void *)STATE(trainer))[STATE_REPLAY_INDEX])
#define INT8_SAMPLE 0x100 /* a flag on a routine's number */

/* Between calls, the export ID marks both ends of the arena, so a trainer created over either end erases it. The marks
 * need no memory: two words of state are live only during a call, and one of them saves the first word. */
INLINE int is_marked(const ${name}_trainer *trainer) {
    return FIRST_WORD(trainer) == ${NAME}_EXPORT_ID && END_MARK(trainer) == ${NAME}_EXPORT_ID;
}

/* Returns 0, and changes nothing, if a mark is missing. */
NOINLINE int unmark_arena(${name}_trainer *trainer, int is_int8_sample) {
    if (!is_marked(trainer)) return 0;
    FIRST_WORD(trainer) = COUNTERS(trainer)[COUNTER_INPUT_IS_INT8];
    COUNTERS(trainer)[COUNTER_INPUT_IS_INT8] = is_int8_sample;
    return 1;
}

/* Returns `status`, so a call can end with it. */
NOINLINE ${name}_status mark_arena(${name}_trainer *trainer, int status) {
    COUNTERS(trainer)[COUNTER_INPUT_IS_INT8] = FIRST_WORD(trainer);
    FIRST_WORD(trainer) = END_MARK(trainer) = ${NAME}_EXPORT_ID;
    return (${name}_status)status;
}

NOINLINE ${name}_status call_interpreter(${name}_trainer *trainer, int routine, const void *sample, const void *target) {
    uint8_t *spaces[4];
    spaces[0] = ARENA(trainer);
    spaces[1] = (BytePtr)(uintptr_t)frozen_weights;
    spaces[2] = (BytePtr)(uintptr_t)sample;
    spaces[3] = (BytePtr)(uintptr_t)target;
    if (!unmark_arena(trainer, routine & INT8_SAMPLE)) return ${NAME}_ARENA_OVERWRITTEN;
    int status = k_execute_routine((IntPtr)(uintptr_t)program, routine & ~INT8_SAMPLE, spaces);
    return mark_arena(trainer, status);
}

$rows

/* Resets each section that has all of `flags` to its factory value. */
NOINLINE void restore_sections(BytePtr arena, uint32_t flags) {
    int factory_offset = 0;
    for (const Section *section = sections; section < END_OF_SECTIONS; section++) {
        if ((section->flags & (flags | IN_STORE)) == flags) {
            if (section->flags & HAS_FACTORY_VALUE) {
                k_copy_bytes(arena, section->offset, (BytePtr)(uintptr_t)factory_values, factory_offset, section->size);
            } else {
                k_clear_bytes(arena, section->offset, section->size);
            }
        }
        if (section->flags & HAS_FACTORY_VALUE) factory_offset += section->size;
    }
}

${name}_status ${name}_restore(${name}_trainer *trainer) {
    if (!unmark_arena(trainer, 0)) return ${NAME}_ARENA_OVERWRITTEN;
    restore_sections(ARENA(trainer), 0);
    mark_arena(trainer, 0);
    return run_routine(trainer, RUN_RESET, NULL, NULL);
}

${name}_trainer *${name}_create_in(void *buffer, size_t size) {
    if (!buffer || size < ${NAME}_ARENA_BYTES || ((uintptr_t)buffer & 3)) return NULL;
    k_clear_bytes((BytePtr)buffer, 0, ${NAME}_ARENA_BYTES);
    mark_arena((${name}_trainer *)buffer, 0);
    ${name}_restore((${name}_trainer *)buffer);
    return (${name}_trainer *)buffer;
}

#ifndef ${NAME}_NO_OWN_ARENA
${name}_trainer *${name}_create(void) {
    ${NAME}_ARENA_SECTION static uint32_t arena[(${NAME}_ARENA_BYTES + 3) / 4];
    return ${name}_create_in(arena, sizeof arena);
}
#endif

${name}_status ${name}_feed(${name}_trainer *trainer, const float *sample, const float *target) {
    return run_routine(trainer, RUN_FEED, sample, target);
}

${name}_status ${name}_flush(${name}_trainer *trainer) { return run_routine(trainer, RUN_FLUSH, NULL, NULL); }

${name}_status ${name}_predict(${name}_trainer *trainer, const float *sample, float *output) {
    return run_routine(trainer, RUN_PREDICT, sample, output);
}

${name}_status ${name}_evaluate(${name}_trainer *trainer, const float *sample, const float *target) {
    return run_routine(trainer, RUN_EVALUATE, sample, target);
}

${name}_status ${name}_remember(${name}_trainer *trainer, const float *sample, const float *target) {
    return run_routine(trainer, RUN_STORE_SAMPLE, sample, target);
}

${name}_status ${name}_replay(${name}_trainer *trainer) { return run_routine(trainer, RUN_REPLAY, NULL, NULL); }

${name}_status ${name}_forget(${name}_trainer *trainer) { return run_routine(trainer, RUN_CLEAR_STORE, NULL, NULL); }
$int8
float ${name}_loss(const ${name}_trainer *trainer) { return STATE(trainer)[STATE_LOSS]; }
float ${name}_score(const ${name}_trainer *trainer) { return STATE(trainer)[STATE_EVALUATION_LOSS]; }
int ${name}_steps(const ${name}_trainer *trainer) { return COUNTERS(trainer)[COUNTER_STEP]; }
int ${name}_pending(const ${name}_trainer *trainer) { return COUNTERS(trainer)[COUNTER_PENDING_COUNT]; }
int ${name}_stored(const ${name}_trainer *trainer) { return COUNTERS(trainer)[COUNTER_STORED_COUNT]; }
float ${name}_learning_rate(const ${name}_trainer *trainer) { return STATE(trainer)[STATE_LEARNING_RATE]; }

${name}_status ${name}_set_learning_rate(${name}_trainer *trainer, float rate) {
    if (!is_marked(trainer)) return ${NAME}_ARENA_OVERWRITTEN;
    if (k_to_bits(rate) <= 0 || k_to_bits(rate) >= 0x7F800000) return ${NAME}_BAD_RATE;
    STATE(trainer)[STATE_LEARNING_RATE] = rate;
    COUNTERS(trainer)[COUNTER_RATE_STEP] = COUNTERS(trainer)[COUNTER_STEP];
    return ${NAME}_OK;
}

/* CRC-32, as zlib computes it. */
NOINLINE uint32_t update_crc32(uint32_t checksum, const uint8_t *bytes, uint32_t size) {
    checksum = ~checksum;
    while (size--) {
        checksum ^= *bytes++;
        for (int bit = 0; bit < 8; bit++) checksum = (checksum >> 1) ^ (0xEDB88320u & (0 - (checksum & 1)));
    }
    return ~checksum;
}

NOINLINE uint32_t compute_digest(${name}_trainer *trainer) {
    uint32_t checksum = 0;
    unmark_arena(trainer, 0);
    for (const Section *section = sections; section < END_OF_SECTIONS; section++) {
        if (section->flags & IN_STORE) continue;
        checksum = update_crc32(checksum, ARENA(trainer) + section->offset, section->size);
    }
    mark_arena(trainer, 0);
    return checksum;
}

${name}_status ${name}_self_test(${name}_trainer *trainer) {
    ${name}_status status = ${NAME}_IN_USE;
    if (!is_marked(trainer)) return ${NAME}_ARENA_OVERWRITTEN;
    float rate = STATE(trainer)[STATE_LEARNING_RATE];
    int guard = COUNTERS(trainer)[COUNTER_OUTLIER_GUARD];
    STATE(trainer)[STATE_LEARNING_RATE] = k_from_bits(FACTORY_RATE_BITS);
    COUNTERS(trainer)[COUNTER_OUTLIER_GUARD] = DISABLED_GUARD; /* The test sample may be unlike the model's data. */
    if (!COUNTERS(trainer)[COUNTER_PENDING_COUNT] && compute_digest(trainer) == FACTORY_DIGEST) {
        const uint32_t *sample = test_sample + 1, *target = sample + TEST_SAMPLE_SIZE;
        int rejects_nan = run_routine(trainer, RUN_TEST, sample - 1, target) == ${NAME}_BAD_SAMPLE &&
                          run_routine(trainer, RUN_TEST, sample, target + 1) == ${NAME}_BAD_TARGET;
        for (int step = 0; step < TEST_STEPS; step++) {
            run_routine(trainer, RUN_TEST, sample, target);
            run_routine(trainer, RUN_FLUSH, NULL, NULL);
        }
        status = rejects_nan && compute_digest(trainer) == TEST_DIGEST ? ${NAME}_OK : ${NAME}_SELF_TEST_FAILED;
        ${name}_restore(trainer);
    }
    STATE(trainer)[STATE_LEARNING_RATE] = rate;
    COUNTERS(trainer)[COUNTER_OUTLIER_GUARD] = guard;
    return status;
}
