/* The loader adds the address of mp_get_buffer. */
__attribute__((section(".rodata.loader"))) const volatile uintptr_t get_buffer_address = 0;

static Buffer open_buffer(void *object) {
    Buffer buffer = {NULL, 0, 0};
    ((_Bool (*)(void *, Buffer *, uintptr_t))get_buffer_address)(object, &buffer, 1);
    return buffer;
}

/* A small integer n is the object n << 1 | 1. */
__attribute__((section(".text.entry")))
uintptr_t entry(void *self, size_t count, size_t keywords, void *const *objects) {
    (void)self, (void)keywords;
    return (uintptr_t)native_call(count, objects, count ? (int)((uintptr_t)objects[0] >> 1) : 0) << 1 | 1;
}
