/* A copy whose stores bypass the cache, which saves reading each line in before it is overwritten. */
#ifndef LADLE_STREAM_H
#define LADLE_STREAM_H

#include <string.h>

#include "kernel.h"

enum { LINE = 64, LONG_ROW = 8192 };

#if defined(__x86_64__)
#include <immintrin.h>

INLINE int can_stream(void) { return __builtin_cpu_supports("avx2"); }

/* Makes the stores visible to other threads. */
INLINE void end_streaming(void) { _mm_sfence(); }

/* Needs whole, aligned vectors, or else a line's length at least. It requests as much of
 * `next`, if that is not NULL, along the way. */
AVX2 static inline void streaming_copy(char *to, const char *from, int64_t bytes,
                                       const char *next) {
    int64_t at = 0, end = bytes;
    if (((uintptr_t)to | (uintptr_t)bytes) % 32) { /* a line must not get stores of both kinds */
        at = (int64_t)(-(uintptr_t)to % LINE);
        end = bytes - (bytes - at) % LINE;
        memcpy(to, from, (size_t)at);
        memcpy(to + end, from + end, (size_t)(bytes - end));
    }
    for (; at < end; at += 32) {
        if (next && !(at & 32)) __builtin_prefetch(next + at);
        /* Marked as read once, a long row pushes less of the interpreter out of the cache. */
        if (bytes > LONG_ROW && !(at & 32)) __builtin_prefetch(from + at + 8 * LINE, 0, 0);
        _mm256_stream_si256((__m256i *)(to + at), _mm256_loadu_si256((const __m256i *)(from + at)));
    }
}

#else
#define AVX2
INLINE int can_stream(void) { return 0; }
INLINE void end_streaming(void) {}
INLINE void streaming_copy(char *to, const char *from, int64_t bytes, const char *next) {
    memcpy(to, from, (size_t)bytes);
}
#endif

#endif
