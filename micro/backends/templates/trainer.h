/* Trains one model in a fixed arena, with no malloc and no libm. Written by microtrain.
 *
$summary
 */
#ifndef ${NAME}_H
#define ${NAME}_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define ${NAME}_EXPORT_ID $export_id /* ${name}.c compiles only with the header of its own export */
$sizes

/* Checkpoints are written in chunks of this size. Define it for the whole build to match the flash's program unit. */
#ifndef ${NAME}_CHUNK_BYTES
#define ${NAME}_CHUNK_BYTES 256
#endif
/* With 1,024 spare bytes, since the host's checkpoints record more. */
#define ${NAME}_SLOT_BYTES \
    ((${NAME}_CHECKPOINT_BYTES + 1024 + ${NAME}_CHUNK_BYTES - 1) / ${NAME}_CHUNK_BYTES * ${NAME}_CHUNK_BYTES)

typedef enum {
$statuses
} ${name}_status;

typedef struct ${name}_trainer ${name}_trainer;

/* Starts from the factory weights, in a static arena. Define ${NAME}_NO_OWN_ARENA to omit that arena. */
${name}_trainer *${name}_create(void);
/* The same in your buffer. Returns NULL if that is shorter than ${NAME}_ARENA_BYTES or not aligned to 4 bytes. */
${name}_trainer *${name}_create_in(void *buffer, size_t size);

/* A sample is ${NAME}_INPUT_SIZE values, and a target ${NAME}_TARGET_SIZE. A class index is a float too. */

/* Adds a sample to the batch, and updates the weights when the batch is full. */
${name}_status ${name}_feed(${name}_trainer *trainer, const float *sample, const float *target);
/* Updates the weights from a partial batch, if any. */
${name}_status ${name}_flush(${name}_trainer *trainer);
/* Writes ${NAME}_OUTPUT_SIZE values. Like evaluate, it may be called in the middle of a batch. */
${name}_status ${name}_predict(${name}_trainer *trainer, const float *sample, float *output);
/* Computes the sample's loss for ${name}_score, without training. */
${name}_status ${name}_evaluate(${name}_trainer *trainer, const float *sample, const float *target);

/* The store keeps ${NAME}_STORE_SIZE samples. Each replay feeds one, in an order that is shuffled for each pass. */
${name}_status ${name}_remember(${name}_trainer *trainer, const float *sample, const float *target);
${name}_status ${name}_replay(${name}_trainer *trainer);
${name}_status ${name}_forget(${name}_trainer *trainer);
$int8$rows
float ${name}_loss(const ${name}_trainer *trainer);  /* of the last step, before its update */
float ${name}_score(const ${name}_trainer *trainer); /* of the last evaluated sample */
int ${name}_steps(const ${name}_trainer *trainer);   /* updates so far */
int ${name}_pending(const ${name}_trainer *trainer); /* samples in the partial batch */
int ${name}_stored(const ${name}_trainer *trainer);
float ${name}_learning_rate(const ${name}_trainer *trainer);
${name}_status ${name}_set_learning_rate(${name}_trainer *trainer, float rate);

/* Resets to the factory weights, optimizer state and learning rate. The store keeps its samples. */
${name}_status ${name}_restore(${name}_trainer *trainer);

/* Trains briefly, compares every bit with the host's result, and restores the trainer.
 * It returns ${NAME}_IN_USE, and changes nothing, after training or loading. */
${name}_status ${name}_self_test(${name}_trainer *trainer);

/* Storage for two checkpoints: slots 0 and 1, which share no erase page. Each function returns 0 on success.
 * After an erase, a slot is written once, in order, in whole chunks. Reads may be of any size at any offset. */
typedef struct {
    int (*read)(void *context, int slot, uint32_t offset, void *data, uint32_t size);
    int (*write)(void *context, int slot, uint32_t offset, const void *data, uint32_t size);
    int (*erase)(void *context, int slot);
    void *context;
    uint32_t slot_bytes; /* the capacity of a slot: ${NAME}_SLOT_BYTES or more */
} ${name}_storage;

/* Replaces the older slot, so a power cut at any moment leaves the newest checkpoint loadable. */
${name}_status ${name}_save(${name}_trainer *trainer, const ${name}_storage *storage);
/* Loads the newest intact checkpoint, if it matches this model. It is fully verified before any state changes. */
${name}_status ${name}_load(${name}_trainer *trainer, const ${name}_storage *storage);

#ifdef __cplusplus
}
#endif

#endif
