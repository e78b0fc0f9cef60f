/* Finds the processor's vector instructions. __builtin_cpu_supports needs a run-time library that
 * not every compiler has. NEON needs no check, since every 64-bit ARM processor has it. */
#include "kernel.h"

int ladle_has_avx2;

#if defined(__x86_64__)
#include <cpuid.h>

void ladle_detect_processor(void) {
    enum { VECTOR_STATE = 6 }; /* the system saves the SSE and the AVX registers */
    unsigned a, b, c, d;
    if (!__get_cpuid(1, &a, &b, &c, &d) || !(c & bit_OSXSAVE)) return;
    __asm__ volatile("xgetbv" : "=a"(a), "=d"(d) : "c"(0));
    ladle_has_avx2 = (a & VECTOR_STATE) == VECTOR_STATE && __get_cpuid_count(7, 0, &a, &b, &c, &d) && (b & bit_AVX2);
}
#else
void ladle_detect_processor(void) {}
#endif
