/* For LD_PRELOAD with glibc: counts this thread's calls of the allocator while a function runs. */
#define _GNU_SOURCE
#include <errno.h>
#include <stddef.h>
#include <stdint.h>
#include <sys/syscall.h>
#include <unistd.h>

void *__libc_malloc(size_t), *__libc_calloc(size_t, size_t), *__libc_realloc(void *, size_t);
void *__libc_memalign(size_t, size_t);

static __thread int call_count __attribute__((tls_model("initial-exec")));

void *malloc(size_t size) { return call_count++, __libc_malloc(size); }
void *calloc(size_t count, size_t size) { return call_count++, __libc_calloc(count, size); }
void *realloc(void *pointer, size_t size) { return call_count++, __libc_realloc(pointer, size); }
void *aligned_alloc(size_t alignment, size_t size) { return call_count++, __libc_memalign(alignment, size); }

int posix_memalign(void **pointer, size_t alignment, size_t size) {
    return (*pointer = aligned_alloc(alignment, size)) ? 0 : ENOMEM;
}

void *mmap(void *address, size_t size, int protection, int flags, int descriptor, off_t offset) {
    return call_count++, (void *)syscall(SYS_mmap, address, size, protection, flags, descriptor, offset);
}

typedef int64_t Function(int64_t, int64_t, int64_t, int64_t, int64_t);

int count_allocations(Function *function, int64_t a, int64_t b, int64_t c, int64_t d, int64_t e) {
    call_count = 0;
    function(a, b, c, d, e);
    return call_count;
}
