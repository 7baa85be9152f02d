/* Where there is no operating system, clang turns __builtin_fmaf into a call of libm; so does gcc at -O0. */
#if HAS_FMA && defined(__clang__) && __clang_major__ >= 17
INLINE float k_fma(float a, float b, float c) { return __builtin_elementwise_fma(a, b, c); }
#elif HAS_FMA && defined(__arm__) && (defined(__clang__) || !defined(__OPTIMIZE__))
INLINE float k_fma(float a, float b, float c) { __asm__("vfma.f32 %0, %1, %2" : "+t"(c) : "t"(a), "t"(b)); return c; }
#elif HAS_FMA && defined(__OPTIMIZE__)
INLINE float k_fma(float a, float b, float c) { return __builtin_fmaf(a, b, c); }
#else
/* The product of two 24-bit mantissas without its low 18 bits, so the leading bit is bit 28 or 29. */
static inline uint32_t multiply_mantissas(uint32_t x, uint32_t y) {
#if defined(__ARM_ARCH_ISA_THUMB) && __ARM_ARCH_ISA_THUMB == 1
    uint32_t middle = (x >> 8) * (y & 0xFF) + ((x & 0xFF) * y >> 8); /* These cores have no wide multiply. */
    uint32_t top = (x >> 8) * (y >> 8);
    return (top >> 2) + (((top << 30 >> 22) + middle) >> 10);
#else
    return (uint32_t)((uint64_t)(x << 7) * (y << 7) >> 32);
#endif
}
/* a * b + c, rounded once, in integers. The C libraries' versions are slower, and some round twice. */
NOINLINE float k_fma_general(float a, float b, float c) {
    uint32_t a_bits = (uint32_t)k_to_bits(a), b_bits = (uint32_t)k_to_bits(b), c_bits = (uint32_t)k_to_bits(c);
    int a_exp = (int)(a_bits << 1 >> 24), b_exp = (int)(b_bits << 1 >> 24), c_exp = (int)(c_bits << 1 >> 24);
    uint32_t x = (a_bits << 9 >> 9) | 0x800000, y = (b_bits << 9 >> 9) | 0x800000, z = (c_bits << 9 >> 9) | 0x800000;
    if ((unsigned)a_exp - 1 > 253 || (unsigned)b_exp - 1 > 253 || (unsigned)c_exp - 1 > 253) {
        if (a_exp == 255 || b_exp == 255) return a * b + c;
        if (c_exp == 255) return c;
        if (!(a_bits << 1) || !(b_bits << 1)) return c_bits << 1 ? c : k_from_bits((int)((a_bits ^ b_bits) & c_bits));
        if (!(c_bits << 1)) return a * b;
        if (!a_exp) for (x = a_bits << 9 >> 8; !(x >> 23); a_exp--) x += x;
        if (!b_exp) for (y = b_bits << 9 >> 8; !(y >> 23); b_exp--) y += y;
        if (!c_exp) for (z = c_bits << 9 >> 8; !(z >> 23); c_exp--) z += z;
    }
    uint32_t high = multiply_mantissas(x, y), low = x * y << 14;
    uint32_t other_high = z << 5, other_low = 0;
    uint32_t sign = (a_bits ^ b_bits) >> 31, subtract = sign ^ (c_bits >> 31);
    int exponent = a_exp + b_exp - 127, gap = exponent - c_exp;
    if (gap < 0) {
        z = high, high = other_high, other_high = z, other_low = low, low = 0;
        exponent = c_exp, gap = -gap, sign = c_bits >> 31;
    }
    /* Aligns the other term. Its lowest bit records whether anything was shifted out. */
    if (gap >= 32) {
        other_low = gap >= 62 ? 1 : (other_high >> (gap - 32)) | (((other_high << 1 << (63 - gap)) | other_low) != 0);
        other_high = 0;
    } else if (gap) {
        other_low = (other_high << (32 - gap)) | (other_low >> gap) | ((other_low << (32 - gap)) != 0);
        other_high >>= gap;
    }
    uint64_t sum = ((uint64_t)high << 32) | low, other = ((uint64_t)other_high << 32) | other_low;
    if (subtract) { KEEP_BRANCH; sum -= other; } else sum += other;
    if (sum >> 63) sum = 0 - sum, sign ^= 1;
    if (!sum) return 0.0f;
    for (exponent += 2; !(sum >> 62); exponent--) sum += sum;
    if (exponent > 254) return k_from_bits((int)((sign << 31) | 0x7F800000));
    high = (uint32_t)(sum >> 32) | ((uint32_t)sum != 0);
    for (; exponent < 1; exponent++) high = (high >> 1) | (high & 1);
    return k_from_bits((int)((sign << 31) + ((uint32_t)(exponent - 1) << 23) + ((high + 0x3F + (high >> 7 & 1)) >> 7)));
}
/* Most sums keep the exponent of c. The product, in ULPs of c, can then be added to its bits. */
NOINLINE float k_fma(float a, float b, float c) {
    uint32_t a_bits = (uint32_t)k_to_bits(a), b_bits = (uint32_t)k_to_bits(b), c_bits = (uint32_t)k_to_bits(c);
    uint32_t a_exp = a_bits << 1 >> 24, b_exp = b_bits << 1 >> 24, c_exp = c_bits << 1 >> 24;
    int shift = (int)(c_exp + 132 - a_exp - b_exp);
    if (shift > 5 && a_exp < 255 && b_exp < 255 && c_exp - 1 < 254) {
        if (shift > 31) return c; /* A zero factor usually returns here too. */
        if (!a_exp || !b_exp) return k_fma_general(a, b, c);
        uint32_t x = (a_bits << 9 >> 9) | 0x800000, y = (b_bits << 9 >> 9) | 0x800000, high = multiply_mantissas(x, y);
        uint32_t ulps = high >> shift, rest = (high << (32 - shift)) | ((x * y << 14) != 0), sum;
        ulps += (rest | ((c_bits ^ ulps) & 1)) > 0x80000000u; /* A tie goes to the even sum. */
        if ((a_bits ^ b_bits ^ c_bits) >> 31) {
            sum = c_bits - ulps;
            if (!(((sum - 1) ^ c_bits) >> 23)) return k_from_bits((int)sum);
        } else {
            sum = c_bits + ulps;
            if (!((sum ^ c_bits) >> 23)) return k_from_bits((int)sum);
        }
    }
    return k_fma_general(a, b, c);
}
#endif

/* Inline assembly, because __builtin_sqrtf calls libm to set errno. */
#if defined(__GNUC__) && defined(__aarch64__) && defined(__ARM_FP)
INLINE float k_sqrt(float x) { __asm__("fsqrt %s0, %s1" : "=w"(x) : "w"(x)); return x; }
#elif defined(__GNUC__) && defined(__ARM_FP)
INLINE float k_sqrt(float x) { __asm__("vsqrt.f32 %0, %1" : "=t"(x) : "t"(x)); return x; }
#elif defined(__GNUC__) && defined(__riscv_fsqrt)
INLINE float k_sqrt(float x) { __asm__("fsqrt.s %0, %1" : "=f"(x) : "f"(x)); return x; }
#elif defined(__GNUC__) && defined(__AVX__)
INLINE float k_sqrt(float x) { __asm__("vsqrtss %1, %1, %0" : "=x"(x) : "x"(x)); return x; }
#else
NOINLINE float k_sqrt(float x) {
    int bits = k_to_bits(x), exponent = bits >> 23;
    uint32_t rest = (uint32_t)bits & 0x7FFFFF, root = 0, digit;
    if (bits == 0 || bits == INT_MIN || exponent == 255) return x;
    if (bits < 0) return k_from_bits(0x7FC00000);
    if (exponent) rest |= 0x800000;
    else for (rest += rest; !(rest >> 23); exponent--) rest += rest;
    rest <<= exponent & 1 ? 1 : 2;
    for (digit = 1 << 24; digit; digit >>= 1, rest += rest) {
        if (root + root + digit <= rest) rest -= root + root + digit, root += digit;
    }
    /* 25 digits. A root is never halfway between two floats, so the last digit alone decides the rounding. */
    return k_from_bits((int)((root + 1) >> 1) + ((exponent + 125) >> 1) * 0x800000);
}
#endif

#if HALF && defined(__GNUC__) && defined(__arm__) && defined(__ARM_FEATURE_FMA) && defined(__ARM_FP)
INLINE float k_from_half(int half) {
    float x = k_from_bits(half);
    __asm__("vcvtb.f32.f16 %0, %0" : "+t"(x));
    return x;
}
#elif HALF
NOINLINE float k_from_half(int half) {
    int sign = k_shift_left(half >> 15, 31), rest = half & 0x7FFF;
    if (rest < 0x400) return k_from_bits(sign | k_to_bits((float)rest * 5.9604645e-8f));
    return k_from_bits(sign | ((rest << 13) + (rest < 0x7C00 ? 0x38000000 : 0x70000000)));
}
#endif

#if HALF && defined(__GNUC__) && defined(__arm__) && defined(__ARM_FEATURE_FMA) && defined(__ARM_FP)
INLINE int k_to_half(float x) { __asm__("vcvtb.f16.f32 %0, %0" : "+t"(x)); return k_to_bits(x) & 0xFFFF; }
#elif HALF
NOINLINE int k_to_half(float x) {
    int sign = k_to_bits(x) >> 16 & 0x8000, rest = k_to_bits(x) & 0x7FFFFFFF;
    if (rest >= 0x47800000) return sign | (rest > 0x7F800000 ? 0x7E00 : 0x7C00);
    /* The ULP of 0.5f equals that of a float16 subnormal, so the addition does the rounding. */
    if (rest < 0x38800000) return sign | (k_to_bits(k_from_bits(rest) + 0.5f) - 0x3F000000);
    return sign | ((rest - 0x38000000 + 0xFFF + (rest >> 13 & 1)) >> 13);
}
#endif
