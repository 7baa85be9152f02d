/* Written by microtrain: see ${name}.h. */
#include "${name}.h"

#if !defined(${NAME}_EXPORT_ID) || ${NAME}_EXPORT_ID != $export_id
#error "${name}.h and ${name}.c are from different exports: replace both."
#endif

/* Attributes that choose a linker section. Teensy 4 copies constants to RAM unless they are PROGMEM. */
#if !defined(${NAME}_CONSTANT_SECTION) && defined(__IMXRT1062__)
#define ${NAME}_CONSTANT_SECTION __attribute__((section(".progmem.${name}")))
#elif !defined(${NAME}_CONSTANT_SECTION)
#define ${NAME}_CONSTANT_SECTION
#endif
#ifndef ${NAME}_ARENA_SECTION
#define ${NAME}_ARENA_SECTION
#endif
