// Vectors of the host's width. Everything that depends on the instruction set is here.
//
// The compiler may not fuse or reorder arithmetic, so the source alone fixes every sum's order.

#pragma once

#include <math.h>
#include <stdint.h>
#include <string.h>

#if defined(__AVX512F__)
#include <immintrin.h>
#define AVX512 1
enum { LANES = 16, REGISTERS = 32 };
#elif defined(__AVX2__) && defined(__FMA__) && defined(__F16C__)
#include <immintrin.h>
#define AVX2 1
enum { LANES = 8, REGISTERS = 16 };
#elif defined(__aarch64__)
#include <arm_neon.h>
#define NEON 1
enum { LANES = 4, REGISTERS = 32 };
#else
enum { LANES = 4, REGISTERS = 16 };
#endif

// A function that is inlined with constant sizes, and unrolled, keeps its arrays in registers.
#define INLINE static inline __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 16")
#define PAIRED _Pragma("GCC unroll 2")
#define ALIGNED __attribute__((aligned(64)))

typedef float floats __attribute__((vector_size(4 * LANES)));
typedef int32_t ints __attribute__((vector_size(4 * LANES)));
typedef uint32_t words __attribute__((vector_size(4 * LANES)));
typedef uint16_t shorts __attribute__((vector_size(2 * LANES)));
typedef uint8_t bytes __attribute__((vector_size(LANES)));

// How values are stored. Activations come in none of the formats after BFLOAT16.
typedef enum { FLOAT32, FLOAT16, BFLOAT16, INT8, FP8, INT4, TABLE4, MXFP4 } Format;

INLINE long least(long a, long b) { return a < b ? a : b; }
INLINE long most(long a, long b) { return a > b ? a : b; }
INLINE long divide_up(long a, long b) { return (a + b - 1) / b; }
INLINE long round_up(long a, long b) { return divide_up(a, b) * b; }

INLINE floats splat(float value) { return value - (floats){0}; }
INLINE floats to_floats(ints values) { return __builtin_convertvector(values, floats); }

INLINE floats load(const void *from) {
    floats values;
    memcpy(&values, from, sizeof values);
    return values;
}

INLINE void store(void *to, floats values) { memcpy(to, &values, sizeof values); }

// On AMD, what is read once can pass through the caches without evicting Python from them.
INLINE void prefetch(const void *address, int read_once) {
#ifdef __SSE4A__
    if (read_once) return __builtin_prefetch(address, 0, 0);
#endif
    __builtin_prefetch(address, 0, 2);
}

INLINE ints counting_from(int first) {
    static const int32_t steps[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    return (ints)load(steps) + first;
}

INLINE floats choose(ints mask, floats yes, floats no) {
    return (floats)((mask & (ints)yes) | (~mask & (ints)no));
}

// These two give `a` if either is NaN.
INLINE floats larger(floats a, floats b) { return choose(b > a, b, a); }
INLINE floats smaller(floats a, floats b) { return choose(b < a, b, a); }

INLINE floats magnitude(floats values) { return (floats)((words)values & 0x7fffffff); }

INLINE float sum_of(floats values) {
    UNROLLED
    for (int half = LANES / 2; half; half /= 2) {
        UNROLLED
        for (int lane = 0; lane < half; lane++) values[lane] += values[lane + half];
    }
    return values[0];
}

INLINE float largest_of(floats values) {
    float largest = values[0];
    for (int lane = 1; lane < LANES; lane++)
        largest = values[lane] > largest ? values[lane] : largest;
    return largest;
}

INLINE int any_of(ints mask) {
#if AVX512
    return _mm512_test_epi32_mask((__m512i)mask, (__m512i)mask);
#elif AVX2
    return _mm256_movemask_ps((__m256)mask);
#else
    return mask[0] | mask[1] | mask[2] | mask[3];
#endif
}

INLINE floats multiply_add(floats a, floats b, floats c) {
#if AVX512
    return _mm512_fmadd_ps(a, b, c);
#elif AVX2
    return _mm256_fmadd_ps(a, b, c);
#elif NEON
    return (floats)vfmaq_f32((float32x4_t)c, (float32x4_t)a, (float32x4_t)b);
#else
    return a * b + c;
#endif
}

INLINE ints load_bytes(const void *from) {
#if AVX512
    return (ints)_mm512_cvtepu8_epi32(_mm_loadu_si128(from));
#elif AVX2
    return (ints)_mm256_cvtepu8_epi32(_mm_loadl_epi64(from));
#elif NEON
    uint32_t four;
    memcpy(&four, from, sizeof four);
    return (ints)vmovl_u16(vget_low_u16(vmovl_u8(vcreate_u8(four))));
#else
    bytes values;
    memcpy(&values, from, sizeof values);
    return __builtin_convertvector(values, ints);
#endif
}

INLINE shorts load_signed_bytes(const void *from) {
#if AVX512
    return (shorts)_mm256_cvtepi8_epi16(_mm_loadu_si128(from));
#elif AVX2
    return (shorts)_mm_cvtepi8_epi16(_mm_loadl_epi64(from));
#else
    return __builtin_convertvector((load_bytes(from) ^ 128) - 128, shorts);
#endif
}

INLINE shorts load_shorts(const void *from) {
    shorts values;
    memcpy(&values, from, sizeof values);
    return values;
}

// From a table of 16. Only the low four bits of a code count.
INLINE floats look_up(const float *table, ints codes) {
#if AVX512
    return _mm512_permutexvar_ps((__m512i)codes, load(table));
#elif AVX2
    __m256 low = _mm256_permutevar8x32_ps(load(table), (__m256i)codes);
    __m256 high = _mm256_permutevar8x32_ps(load(table + 8), (__m256i)codes);
    return _mm256_blendv_ps(low, high, (__m256)((words)codes << 28));
#elif NEON
    words places = (words)(codes & 15) * 0x04040404 + 0x03020100;
    return (floats)vqtbl4q_u8(vld1q_u8_x4((const uint8_t *)table), (uint8x16_t)places);
#else
    codes &= 15;
    return (floats){table[codes[0]], table[codes[1]], table[codes[2]], table[codes[3]]};
#endif
}

// `look_up` times `scales`, for MXFP4's table and the codes at bit 0 or 4 of each byte.
INLINE floats scale_mxfp4(const float *table, ints pairs, int shift, floats scales) {
#if AVX2
    // Shuffling bytes is quicker than permuting floats. Each value arrives in a lane's top byte.
    const __m256i doubled = _mm256_broadcastsi128_si256(
        _mm_setr_epi8(0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12));
    words codes = (words)pairs << (24 - shift) & 0x0f000000;
    return to_floats((ints)_mm256_shuffle_epi8(doubled, (__m256i)codes) >> 24) * (scales * 0.5f);
#else
    return look_up(table, pairs >> shift) * scales;
#endif
}

INLINE floats from_float16(shorts bits) {
#if AVX512
    return _mm512_cvtph_ps((__m256i)bits);
#elif AVX2
    return _mm256_cvtph_ps((__m128i)bits);
#elif NEON
    return (floats)vcvt_f32_f16((float16x4_t)bits);
#else
    words wide = __builtin_convertvector(bits, words), size = (wide & 0x7fff) << 13;
    words special = (words)(size >= 0x7c00 << 13) & 0x7f800000;
    return (floats)((words)((floats)size * 0x1p112f) | special | (wide & 0x8000) << 16);
#endif
}

INLINE shorts to_float16(floats values) {
    floats size = magnitude(values);
    words bits = (words)size;
    words normal = (bits - (112 << 23) + 0xfff + (bits >> 13 & 1)) >> 13;
    words subnormal = (words)(size + 0.5f) - 0x3f000000;
    words special = 0x7c00 | ((words)(size != size) & 0x200);
    floats finite = choose(size < 0x1p-14f, (floats)subnormal, (floats)normal);
    words result = (words)choose(size < 0x1p16f, finite, (floats)special);
    return __builtin_convertvector(result | ((words)values >> 16 & 0x8000), shorts);
}

// A 256th of their values, since the exponent of float16 starts lower.
INLINE floats from_fp8(const uint8_t *codes) {
    return from_float16(load_signed_bytes(codes) << 7 & 0xbfff);
}

// The nearest codes. They saturate, and NaN becomes zero.
INLINE bytes to_fp8(floats values) {
    values = choose(values == values, values, splat(0));
    floats size = smaller(magnitude(values), splat(448));
    words bits = (words)size;
    words normal = (bits - (120 << 23) + 0x7ffff + (bits >> 20 & 1)) >> 20;
    words subnormal = (words)(size + 0x1p14f) & 15;
    words codes = (words)choose(size < 0x1p-6f, (floats)subnormal, (floats)normal);
    return __builtin_convertvector(codes | ((words)values >> 24 & 0x80), bytes);
}

INLINE floats round_to_bfloat16(floats values) {
    words bits = (words)values, rounded = (bits + 0x7fff + (bits >> 16 & 1)) & 0xffff0000;
    return choose(values == values, (floats)rounded, splat(NAN));
}

// Good to the last place or two. It is 0 below -87, and stops growing at 88.
INLINE floats exponential(floats x) {
    floats clamped = smaller(larger(x, splat(-87)), splat(88));
    floats shifted = multiply_add(clamped, splat(1.44269504f), splat(0x1.8p23f));
    floats whole = shifted - 0x1.8p23f;
    floats rest = multiply_add(whole, splat(-0.693359375f), clamped);
    rest = multiply_add(whole, splat(2.12194440e-4f), rest);
    static const float taylor[] = {1.f / 720, 1.f / 120, 1.f / 24, 1.f / 6, 1.f / 2, 1, 1};
    floats series = splat(1.f / 5040);
    UNROLLED
    for (int term = 0; term < 7; term++) series = multiply_add(series, rest, splat(taylor[term]));
    return choose(x < -87, splat(0), series * (floats)(((words)shifted + 127) << 23));
}
