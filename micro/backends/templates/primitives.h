/* The C version of micro/kernels/primitives.py. A FloatVector is a few scalar registers.
 *
 * The translator takes each primitive's signature from here, so adding one is adding a paragraph:
 *   - A function of scalars also applies lanewise.
 *   - Overloads end in the name of the type that distinguishes them, as in k_splat_Float.
 *   - A paragraph that says AnyFloatPtr is repeated for FloatPtr and ActivationPtr; AnyIntPtr, for IntPtr, BytePtr and Int8Ptr.
 *   - A paragraph that defines functions is omitted unless one of them is used.
 */

#include <float.h>
#include <limits.h>
#include <stddef.h>
#include <stdint.h>

/* Equal bits on every target need each operation rounded to float32, once, as written. */
#if INT_MAX != 0x7FFFFFFF || (defined(FLT_EVAL_METHOD) && (FLT_EVAL_METHOD == 1 || FLT_EVAL_METHOD == 2))
#error "This file needs a 32-bit int, and float arithmetic without excess precision."
#elif defined(__BYTE_ORDER__) && __BYTE_ORDER__ != __ORDER_LITTLE_ENDIAN__
#error "The model's data is little-endian."
#endif
#if defined(__GNUC__) && !defined(__clang__)
#if defined(__FAST_MATH__) || __FINITE_MATH_ONLY__ || defined(__NO_SIGNED_ZEROS__) || defined(__RECIPROCAL_MATH__)
#pragma GCC optimize("no-unsafe-math-optimizations", "no-associative-math", "no-reciprocal-math")
#pragma GCC optimize("no-finite-math-only", "signed-zeros")
#endif
#pragma GCC optimize("fp-contract=off")
#if defined(__OPTIMIZE_SIZE__) && INTEGER_TRAINING
#pragma GCC optimize("O2") /* -Os would save 1 KB, and cost the scalar integer loops a third more instructions. */
#elif defined(__OPTIMIZE_SIZE__) && defined(__thumb__) && !defined(__thumb2__)
#pragma GCC optimize("no-ipa-ra") /* GCC 12 pops padding into a register that it told the caller it preserves. */
#endif
#else
#if defined(__clang__) && (defined(__FAST_MATH__) || __FINITE_MATH_ONLY__)
#pragma clang diagnostic push
#pragma clang diagnostic ignored "-Wignored-pragmas" /* Where a target lacks these, the self-test decides. */
#pragma float_control(precise, on)
#pragma clang fp reassociate(off) exceptions(maytrap) /* -ffast-math fuses any product that cannot trap */
#pragma clang diagnostic pop
#endif
#pragma STDC FP_CONTRACT OFF
#endif

/* Arena memory is reused with different types, so ALIASED disables strict aliasing. */
#if defined(__GNUC__)
#define ALIASED __attribute__((may_alias))
#define NOINLINE static __attribute__((noinline))
#define LIKELY(condition) __builtin_expect(condition, 1)
#define KEEP_BRANCH __asm__ volatile("") /* Prevents branchless code, where that takes more instructions. */
#else
#define ALIASED
#define NOINLINE static
#define LIKELY(condition) (condition)
#define KEEP_BRANCH
#endif
#if defined(__GNUC__) && defined(__OPTIMIZE__)
#define INLINE static inline __attribute__((always_inline))
#else
#define INLINE static inline
#endif

#if defined(__GNUC__) && (defined(__FP_FAST_FMAF) || defined(__FMA__) || defined(__riscv_flen) || \
                          (defined(__ARM_FEATURE_FMA) && defined(__ARM_FP)))
#define HAS_FMA 1
#else
#define HAS_FMA 0
#endif

/* The number of lanes changes no result. Without an FPU, a spare lane would only cost time and flash. */
#if HAS_FMA || defined(MICROTRAIN_WIDE)
#define LANES 4
#define EACH_LANE(...) EACH_ROW(i, __VA_ARGS__)
#else
#define LANES 1
#define EACH_LANE(...) { enum { i = 0 }; __VA_ARGS__ }
#endif
/* Loops over lanes and rows are unrolled, so that a tile stays in registers. */
#define ROWS 4
#define EACH_ROW(r, ...) \
    { { enum { r = 0 }; __VA_ARGS__ } { enum { r = 1 }; __VA_ARGS__ } \
      { enum { r = 2 }; __VA_ARGS__ } { enum { r = 3 }; __VA_ARGS__ } }
#define RETURN_LANES(Type, lane) Type result; EACH_LANE(result.v[i] = lane;) return result

typedef int Bool;
typedef float ALIASED Float32;
typedef int32_t ALIASED Int32;
typedef uint16_t ALIASED Float16;
typedef Float32 *FloatPtr;
#if HALF
typedef Float16 *ActivationPtr;
#else
typedef Float32 *ActivationPtr;
#endif
typedef Int32 *IntPtr;
typedef uint8_t *BytePtr;
typedef int8_t ALIASED Int8;
typedef Int8 *Int8Ptr;
typedef uint8_t *const *BaseAddresses;
typedef struct { float v[LANES]; } FloatVector;
typedef struct ALIASED { float v[LANES]; } FloatLanes; /* in memory: through this, gcc gives all lanes one address */
typedef struct { int v[LANES]; } IntVector;
typedef IntVector Mask;
typedef struct { FloatVector row[ROWS]; } Tile;
typedef struct { int offset[ROWS]; } RowOffsets;
typedef struct { FloatPtr lane[LANES]; } ColumnBlock;
typedef union { float number; uint32_t bits; } Word;

INLINE int k_min(int a, int b) { return a < b ? a : b; }

INLINE int k_max(int a, int b) { return a > b ? a : b; }

INLINE int k_abs(int a) { return a < 0 ? -a : a; }

INLINE int k_floor_divide(int a, int b) {
    if (b == 4) return a >> 2; /* LANES and ROWS: compilers do not reduce the general form to a shift. */
    return a / b - (a % b != 0 && (a ^ b) < 0);
}

INLINE int k_modulo(int a, int b) { return a - k_floor_divide(a, b) * b; }

INLINE int k_shift_left(int a, int b) { return (int)((unsigned)a << b); }

INLINE int k_to_bits(float x) { Word word; word.number = x; return (int)word.bits; }

INLINE float k_from_bits(int x) { Word word; word.bits = (uint32_t)x; return word.number; }

INLINE float k_divide(float a, float b) { return a / b; }

INLINE float k_where_Float(Bool condition, float if_true, float if_false) { return condition ? if_true : if_false; }

INLINE int k_where_Int(Bool condition, int if_true, int if_false) { return condition ? if_true : if_false; }

#include "rounding.h"

INLINE FloatVector k_splat_Float(float x) { RETURN_LANES(FloatVector, x); }

INLINE IntVector k_splat_Int(int x) { RETURN_LANES(IntVector, x); }

INLINE Mask k_splat_Bool(Bool x) { RETURN_LANES(Mask, x); }

INLINE float k_get_first_lane(FloatVector v) { return v.v[0]; }

INLINE float k_reduce_max(FloatVector v) { float x = v.v[0]; EACH_LANE(if (v.v[i] > x) x = v.v[i];) return x; }

INLINE float k_reduce_add(float total, FloatVector v) { EACH_LANE(total += v.v[i];) return total; }

INLINE FloatVector k_to_float_vector(IntVector v) { RETURN_LANES(FloatVector, (float)v.v[i]); }

INLINE Bool k_is_finite(FloatVector v, int n) {
    uint32_t limit = 0xFF000000u; /* In a register, it lets Arm shift the sign out as it compares. */
#if defined(__GNUC__) && defined(__thumb2__)
    __asm__("" : "+r"(limit));
#endif
    EACH_LANE(if (!LIKELY((uint32_t)k_to_bits(v.v[i]) << 1 < limit) && i < n) { KEEP_BRANCH; return 0; })
    return 1;
}

INLINE int k_update_peak(int peak, FloatVector v, int n) {
    uint32_t doubled = (uint32_t)peak << 1; /* Arm shifts the sign out as it compares. */
    EACH_LANE(
        uint32_t bits = (uint32_t)k_to_bits(v.v[i]) << 1;
        if (!LIKELY(bits <= doubled) && (i == 0 || i < n)) { KEEP_BRANCH; doubled = bits; }
    )
    return (int)(doubled >> 1);
}

INLINE float k_get_FloatPtr(FloatPtr p, int i) { return ((FloatLanes *)(void *)p)->v[i]; }

INLINE void k_put_FloatPtr(FloatPtr p, int i, float x) { ((FloatLanes *)(void *)p)->v[i] = x; }

#if HALF
INLINE float k_get_ActivationPtr(ActivationPtr p, int i) { return k_from_half(p[i]); }
#else
INLINE float k_get_ActivationPtr(ActivationPtr p, int i) { return ((FloatLanes *)(void *)p)->v[i]; }
#endif

#if HALF
INLINE void k_put_ActivationPtr(ActivationPtr p, int i, float x) { p[i] = (uint16_t)k_to_half(x); }
#else
INLINE void k_put_ActivationPtr(ActivationPtr p, int i, float x) { ((FloatLanes *)(void *)p)->v[i] = x; }
#endif

INLINE float k_load_scalar_AnyFloatPtr(AnyFloatPtr p, int index) { return k_get_AnyFloatPtr(p + index, 0); }

INLINE Bool k_is_nonzero_AnyFloatPtr(AnyFloatPtr p, int index) { return k_to_bits(k_load_scalar_AnyFloatPtr(p, index)) != 0; }

/* Loads ignore n: the arena and the flash end in padding. */
INLINE FloatVector k_load_AnyFloatPtr(AnyFloatPtr p, int index, int n) { (void)n; RETURN_LANES(FloatVector, k_get_AnyFloatPtr(p + index, i)); }

INLINE IntVector k_load_AnyIntPtr(AnyIntPtr p, int index, int n) { (void)n; RETURN_LANES(IntVector, (p + index)[i]); }

INLINE void k_store_AnyFloatPtr(AnyFloatPtr p, int index, int n, FloatVector v) {
    if (LIKELY(LANES == 1 || n >= LANES)) {
        EACH_LANE(k_put_AnyFloatPtr(p + index, i, v.v[i]);)
    } else {
        EACH_LANE(if (i == 0 || (i < LANES - 1 && i < n)) k_put_AnyFloatPtr(p + index, i, v.v[i]);)
    }
}

INLINE void k_store_AnyIntPtr(AnyIntPtr p, int index, int n, IntVector v) { EACH_LANE(if (i == 0 || i < n) (p + index)[i] = v.v[i];) }

NOINLINE void k_copy_bytes(BytePtr y, int y_index, BytePtr x, int index, int size) {
    typedef struct ALIASED { int32_t words[8]; } WordBlock; /* Arm moves several words with one instruction */
    BytePtr end = (x += index) + size;
    y += y_index;
    if ((((uintptr_t)x | (uintptr_t)y) & 3) == 0) {
        for (; end - x >= 32; x += 32, y += 32) *(WordBlock *)(void *)y = *(WordBlock *)(void *)x;
        for (; end - x >= 4; x += 4, y += 4) *(IntPtr)(void *)y = *(IntPtr)(void *)x;
    }
    while (x < end) *y++ = *x++;
}

NOINLINE void k_clear_bytes(BytePtr y, int index, int size) {
    BytePtr end = (y += index) + size;
    if (((uintptr_t)y & 3) == 0) {
        for (; end - y >= 16; y += 16) EACH_ROW(r, ((IntPtr)(void *)y)[r] = 0;)
    }
    while (y < end) *y++ = 0;
}

INLINE RowOffsets k_make_row_offsets(int first, int count, int width, int stride_h, int stride_w) {
    RowOffsets rows;
    int x = first % width, index = first / width * stride_h + x * stride_w;
    EACH_ROW(r,
        rows.offset[r] = index;
        if (++first < count) {
            index += stride_w;
            if (++x == width) x = 0, index += stride_h - width * stride_w;
        }
    )
    return rows;
}

INLINE int k_get_row_offset(RowOffsets rows, int j) { return rows.offset[j]; }

INLINE Tile k_splat_tile(FloatVector v) { Tile t; EACH_ROW(r, t.row[r] = v;) return t; }

INLINE FloatVector k_get_tile_row(Tile t, int j) { return t.row[j]; }

INLINE Tile k_load_tile_AnyFloatPtr(AnyFloatPtr p, RowOffsets rows, int index, int n) {
    Tile t;
    EACH_ROW(r, t.row[r] = k_load_AnyFloatPtr(p + rows.offset[r], index, n);)
    return t;
}

INLINE Tile k_add_outer_AnyFloatPtr(Tile t, AnyFloatPtr a, RowOffsets rows, int index, FloatVector v) {
    EACH_ROW(r,
        float x = k_load_scalar_AnyFloatPtr(a + rows.offset[r], index);
        EACH_LANE(t.row[r].v[i] = k_fma(x, v.v[i], t.row[r].v[i]);)
    )
    return t;
}

INLINE Tile k_add_lanewise_AnyFloatPtr(Tile t, AnyFloatPtr a, RowOffsets rows, int index, int n, FloatVector v) {
    EACH_ROW(r,
        FloatVector x = k_load_AnyFloatPtr(a + rows.offset[r], index, n);
        EACH_LANE(t.row[r].v[i] = k_fma(x.v[i], v.v[i], t.row[r].v[i]);)
    )
    return t;
}

/* Nothing is loaded until k_get_column. Lanes past n repeat the first, since theirs may be beyond the padding. */
INLINE ColumnBlock k_load_columns(FloatPtr p, int index, int stride, int n) {
    ColumnBlock block;
    EACH_LANE(block.lane[i] = p + (i < n ? i * stride : 0) + index;)
    return block;
}

INLINE FloatVector k_get_column(ColumnBlock block, int j) { RETURN_LANES(FloatVector, block.lane[i][j]); }

#include "integers.h"

INLINE BytePtr k_get_byte_ptr(BaseAddresses spaces, int pointer) { return spaces[pointer & 3] + (pointer >> 2); }

INLINE IntPtr k_get_int_ptr(BaseAddresses spaces, int pointer) { return (IntPtr)(void *)k_get_byte_ptr(spaces, pointer); }
