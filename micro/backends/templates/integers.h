/* One output position per tile: a Cortex-M has registers for four int32 sums, and no more. */
#define INT_ROWS 1
typedef IntVector IntAccumulators;
#if defined(__GNUC__) && defined(__thumb2__) && defined(__ARM_FEATURE_SIMD32) && \
    defined(__ARM_FEATURE_UNALIGNED) && LANES == 4
#define HAS_SIMD32 1 /* multiplies two 16-bit pairs at once */
typedef struct __attribute__((packed, may_alias)) { int32_t bytes; } Unaligned;
#define LOAD_WORD(p) (((const Unaligned *)(const void *)(p))->bytes)
#define UNPACK_BYTES(instruction, word, even, odd) \
    __asm__(instruction " %0, %2\n\t" instruction " %1, %2, ror #8" : "=&r"(even), "=r"(odd) : "r"(word))
#define MULTIPLY_ADD(instruction, sum, a, b) __asm__(instruction " %0, %1, %2, %0" : "+r"(sum) : "r"(a), "r"(b))
/* Two lanes in one asm statement, or the compiler loads all four lanes' weights first and runs out of registers. */
#define ADD_TWO_DOTS(first, second, x_even, x_odd, w, offset) do { \
    int a, b, c; \
    __asm__("ldrd %2, %3, [%7, #" #offset "]\n\t" \
            "sxtb16 %4, %2\n\tsxtb16 %2, %2, ror #8\n\tsmlad %0, %5, %4, %0\n\tsmlad %0, %6, %2, %0\n\t" \
            "sxtb16 %4, %3\n\tsxtb16 %3, %3, ror #8\n\tsmlad %1, %5, %4, %1\n\tsmlad %1, %6, %3, %1" \
            : "+r"(first), "+r"(second), "=&r"(a), "=&r"(b), "=&r"(c) : "r"(x_even), "r"(x_odd), "r"(w)); \
} while (0)
#else
#define HAS_SIMD32 0
#endif

INLINE int k_multiply_high(int a, int b, int c) { return (int)(((int64_t)a * b + c) >> 31); }

INLINE int k_sum_lanes(IntVector v) { int total = 0; EACH_LANE(total += v.v[i];) return total; }

INLINE IntAccumulators k_splat_accumulators(IntVector v) { return v; }

INLINE IntVector k_get_accumulator_row(IntAccumulators t, int j) { (void)j; return t; }

INLINE IntAccumulators k_max_accumulators(IntAccumulators a, IntAccumulators b) { RETURN_LANES(IntAccumulators, a.v[i] > b.v[i] ? a.v[i] : b.v[i]); }

INLINE IntAccumulators k_add_int_dots(IntAccumulators t, BytePtr x, int index, int stride, int count, Int8Ptr w, int w_index, int n) {
    (void)stride, (void)count, (void)n;
    x += index, w += w_index;
#if HAS_SIMD32
    int x_even, x_odd;
    UNPACK_BYTES("uxtb16", LOAD_WORD(x), x_even, x_odd);
    ADD_TWO_DOTS(t.v[0], t.v[1], x_even, x_odd, w, 0);
    ADD_TWO_DOTS(t.v[2], t.v[3], x_even, x_odd, w, 8);
#else
    EACH_LANE(EACH_ROW(k, t.v[i] = (int)((unsigned)t.v[i] + x[k] * w[4 * i + k]);))
#endif
    return t;
}

INLINE IntAccumulators k_add_int_products(IntAccumulators t, BytePtr x, int index, int stride, int count, Int8Ptr w, int w_index, int n) {
    (void)stride, (void)count, (void)n;
    x += index, w += w_index;
#if HAS_SIMD32
    int x_even, x_odd, w_even, w_odd;
    UNPACK_BYTES("uxtb16", LOAD_WORD(x), x_even, x_odd);
    UNPACK_BYTES("sxtb16", LOAD_WORD(w), w_even, w_odd);
    MULTIPLY_ADD("smlabb", t.v[0], x_even, w_even);
    MULTIPLY_ADD("smlabb", t.v[1], x_odd, w_odd);
    MULTIPLY_ADD("smlatt", t.v[2], x_even, w_even);
    MULTIPLY_ADD("smlatt", t.v[3], x_odd, w_odd);
#else
    EACH_LANE(t.v[i] = (int)((unsigned)t.v[i] + x[i] * w[i]);)
#endif
    return t;
}
