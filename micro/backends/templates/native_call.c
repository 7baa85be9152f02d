/* The module's only function. The argument count selects the operation:
 *
 *     native()                                              this build's fingerprint
 *     native(buffer)                                        its size in bytes << 8 | its type code
 *     native(routine, table, arena, flash, sample, target)  runs a routine, and returns its status
 *
 * It calls `open_buffer`, so that an address never has to become a Python int, which may need the heap.
 */
typedef struct { void *bytes; size_t size; int type_code; } Buffer;

static Buffer open_buffer(void *object);

INLINE int native_call(size_t count, void *const *objects, int routine) {
    uint8_t *spaces[4];
    if (count == 1) {
        Buffer buffer = open_buffer(objects[0]);
        return (int)(buffer.size < 0x3FFFFF ? buffer.size : 0x3FFFFF) << 8 | buffer.type_code;
    }
    if (count != 6) return $fingerprint;
    for (int i = 0; i < 4; i++) spaces[i] = (uint8_t *)open_buffer(objects[2 + i]).bytes;
    return k_execute_routine((IntPtr)open_buffer(objects[1]).bytes, routine, spaces);
}
