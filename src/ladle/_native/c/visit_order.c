/* The order in which to copy scattered rows. Finding a short row in the page tables costs more
 * than copying it, and nearby rows share most of that walk. */
#include <stdlib.h>

#include "kernel.h"

enum {
    MIN_ROWS = 8192,   /* fewer have too few neighbours among them */
    TLB_REACH = 8 << 20, /* bytes whose pages stay in the TLB anyway */
    MAX_BINS = 1 << 15,
};

/* One pass of a counting sort, on the leading bits. */
uint32_t *ladle_visit_order(const int64_t *index, int64_t count, int64_t row_bytes) {
    if (count < MIN_ROWS || count > UINT32_MAX) return NULL;
    int64_t ascending = 1;
    while (ascending < count && index[ascending - 1] <= index[ascending]) ascending++;
    if (ascending == count) return NULL;
    uint64_t lowest = UINT64_MAX, highest = 0;
    for (int64_t i = 0; i < count; i++) {
        const uint64_t row = (uint64_t)index[i];
        lowest = row < lowest ? row : lowest;
        highest = row > highest ? row : highest;
    }
    const uint64_t span = highest - lowest;
    if (span < 2 * (uint64_t)count || span < (uint64_t)(TLB_REACH / row_bytes)) return NULL;
    size_t bins = MAX_BINS;
    while (bins > 2 * (size_t)count) bins /= 2;
    int shift = 0;
    while (span >> shift >= bins) shift++;

    uint32_t *slots = malloc(((size_t)count + bins + 1) * sizeof *slots + (size_t)count * 2);
    if (!slots) return NULL;
    uint32_t *next = slots + count;
    /* Kept and masked, so that an index that another thread changes cannot overfill a bin. */
    uint16_t *bin = (uint16_t *)(next + bins + 1);
    for (size_t i = 0; i <= bins; i++) next[i] = 0;
    for (int64_t i = 0; i < count; i++) {
        bin[i] = (uint16_t)(((uint64_t)index[i] - lowest) >> shift & (bins - 1));
        next[bin[i] + 1]++;
    }
    for (size_t i = 1; i < bins; i++) next[i] += next[i - 1];
    for (int64_t i = 0; i < count; i++) slots[next[bin[i]]++] = (uint32_t)i;
    return slots;
}
