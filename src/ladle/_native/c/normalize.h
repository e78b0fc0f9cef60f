/* Normalises bytes in float32 arithmetic, with the result that float64 arithmetic would give.
 * That is three times as fast, and a byte has few enough values to check them all. */
#ifndef LADLE_NORMALIZE_H
#define LADLE_NORMALIZE_H

#include "streaming.h"

/* The byte nearest the mean, then a scale and a shift, each as a sum. The high parts have so few
 * bits that they round nothing. */
typedef struct {
    float centre, scale_high, shift_high, scale_low, shift_low;
} byte_scaling;

INLINE float normalize_byte(double x, double mean, double inverse_std) {
    return (float)((x - mean) * inverse_std);
}

/* For one float, or a vector of them. */
#define SCALED(x, centre, scale_high, shift_high, scale_low, shift_low) \
    ((((x) - centre) * scale_high + shift_high) + (((x) - centre) * scale_low + shift_low))
#define SCALED_BY(x, by) SCALED(x, by.centre, by.scale_high, by.shift_high, by.scale_low, by.shift_low)

/* Finds the scaling with which SCALED_BY equals normalize_byte. Returns 0 if it finds none. */
static int find_byte_scaling(double mean, double inverse_std, byte_scaling *found) {
    const double rounder = inverse_std * 0x1p38; /* adding it rounds to 15 bits of the scale */
    const double centre = mean < 0 ? 0 : mean < 255 ? (int)(mean + 0.5) : 255;
    const double rest = (centre - mean) * inverse_std, rest_high = rest + rounder - rounder;
    for (int attempt = 0; attempt < 8; attempt++) { /* each rounds the low parts differently */
        const double high = inverse_std * (1 + attempt * 0x1p-14) + rounder - rounder;
        *found = (byte_scaling){(float)centre, (float)high, (float)rest_high,
                                (float)(inverse_std - high), (float)(rest - rest_high)};
        int wrong = 0;
        for (int x = 0; x < 256; x++)
            wrong |= SCALED_BY((float)x, (*found)) != normalize_byte(x, mean, inverse_std);
        if (!wrong) return 1;
    }
    return 0;
}

#if defined(__x86_64__)
/* Streams whole, aligned vectors straight from the registers, so that the arithmetic overlaps the
 * stores. Values take their scaling from five arrays of `parts`, `n` apart, or if that is NULL, `by`. */
AVX2 static inline void stream_scaled_bytes(char *to, const char *from, int64_t count,
                                            byte_scaling by, const float *parts, int64_t n) {
    for (int64_t i = 0; i < count; i += 8) {
        const __m128i bytes = _mm_loadl_epi64((const __m128i *)(from + i));
        const __m256 x = _mm256_cvtepi32_ps(_mm256_cvtepu8_epi32(bytes));
#define PART(which) _mm256_loadu_ps(parts + which * n + i)
        _mm256_stream_ps((float *)to + i, parts ? SCALED(x, PART(0), PART(1), PART(2), PART(3), PART(4))
                                                : SCALED_BY(x, by));
#undef PART
    }
}
#elif defined(__aarch64__)
INLINE uint8x16_t scaled_quad(uint16x4_t values, byte_scaling by, const float *parts, int64_t n, int64_t i) {
    const float32x4_t x = vcvtq_f32_u32(vmovl_u16(values));
#define PART(which) vld1q_f32(parts + which * n + i)
    return vreinterpretq_u8_f32(parts ? SCALED(x, PART(0), PART(1), PART(2), PART(3), PART(4)) : SCALED_BY(x, by));
#undef PART
}

static inline void stream_scaled_bytes(char *to, const char *from, int64_t count, byte_scaling by,
                                       const float *parts, int64_t n) {
    for (int64_t i = 0; i < count; i += 8) {
        const uint16x8_t values = vmovl_u8(vld1_u8((const uint8_t *)from + i));
        stream_pair(to + 4 * i, scaled_quad(vget_low_u16(values), by, parts, n, i),
                    scaled_quad(vget_high_u16(values), by, parts, n, i + 4));
    }
}
#else
#define stream_scaled_bytes(...) (void)0 /* nothing is streamed here */
#endif

#endif
