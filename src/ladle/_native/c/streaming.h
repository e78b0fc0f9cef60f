/* A copy whose stores bypass the cache, which saves reading each line in before it is overwritten. */
#ifndef LADLE_STREAMING_H
#define LADLE_STREAMING_H

#include <string.h>

#include "kernel.h"

enum { LINE = 64, MAX_INTERLEAVED = 8 };

#if defined(__x86_64__)
#include <immintrin.h>

INLINE int can_stream(void) { return ladle_has_avx2; }

/* Makes the stores visible to other threads. */
INLINE void end_streaming(void) { _mm_sfence(); }

AVX2 INLINE void stream_vector(char *to, const char *from) {
    _mm256_stream_si256((__m256i *)to, _mm256_loadu_si256((const __m256i *)from));
}
#elif defined(__aarch64__)
#include <arm_neon.h>

INLINE int can_stream(void) { return 1; }

INLINE void end_streaming(void) { atomic_thread_fence(memory_order_release); }

/* The non-temporal store of a pair of registers has no intrinsic. */
INLINE void stream_pair(char *to, uint8x16_t low, uint8x16_t high) {
    __asm__("stnp %q1, %q2, [%3]" : "=m"(*(char(*)[32])to) : "w"(low), "w"(high), "r"(to));
}

INLINE void stream_vector(char *to, const char *from) {
    stream_pair(to, vld1q_u8((const uint8_t *)from), vld1q_u8((const uint8_t *)from + 16));
}
#else
INLINE int can_stream(void) { return 0; }
INLINE void end_streaming(void) {}
INLINE void stream_vector(char *to, const char *from) { memcpy(to, from, 32); }
#endif

/* Needs whole, aligned lines. */
AVX2 static inline void streaming_copy_lines(char *to, const char *from, int64_t bytes) {
    for (int64_t at = 0; at < bytes; at += LINE) {
        stream_vector(to + at, from + at);
        stream_vector(to + at + 32, from + at + 32);
    }
}

/* Needs whole, aligned vectors, or else at least one cache line. */
AVX2 static inline void streaming_copy(char *to, const char *from, int64_t bytes) {
    int64_t at = 0, end = bytes;
    if (((uintptr_t)to | (uintptr_t)bytes) % 32) { /* a line must not get stores of both kinds */
        at = (int64_t)(-(uintptr_t)to % LINE);
        end = bytes - (bytes - at) % LINE;
        memcpy(to, from, (size_t)at);
        memcpy(to + end, from + end, (size_t)(bytes - end));
    }
    for (; at < end; at += 32) stream_vector(to + at, from + at);
}

/* Copies `count` rows in turns of two lines. The processor reads ahead within a page only, so a
 * single row would wait at each page's start. The rows to be copied next begin at from[next]. */
AVX2 static inline void streaming_copy_interleaved(char *const to[], const char *const from[],
                                               int64_t bytes, int count, int next,
                                               int non_temporal) {
    int64_t head[MAX_INTERLEAVED], body = bytes;
    for (int i = 0; i < count; i++) {
        head[i] = (int64_t)(-(uintptr_t)to[i] % LINE);
        if (bytes - head[i] < body) body = bytes - head[i];
    }
    body -= body % (2 * LINE);
    for (int64_t at = 0; at < body; at += 2 * LINE)
        for (int i = 0; i < count; i++) {
            const int64_t start = head[i] + at;
            const int64_t ahead = start + 8 * LINE;
            const char *later = ahead < bytes ? from[i] + ahead : from[i + next] + (ahead - bytes);
            /* The non-temporal hint spares the cache on some processors, and halves the rate on
             * others. The other hint fetches into the second-level cache. */
            for (int part = 0; part < 2 * LINE; part += LINE) {
                if (non_temporal) __builtin_prefetch(later + part, 0, 0);
                else __builtin_prefetch(later + part, 0, 2);
            }
            for (int part = 0; part < 2 * LINE; part += 32)
                stream_vector(to[i] + start + part, from[i] + start + part);
        }
    for (int i = 0; i < count; i++) {
        const int64_t end = head[i] + body;
        memcpy(to[i], from[i], (size_t)head[i]);
        memcpy(to[i] + end, from[i] + end, (size_t)(bytes - end));
    }
}

#endif
