/* The order of a mixture. Checkpoints depend on every bit: see docs/formats.md. */
#include <stdlib.h>
#include <string.h>

#include "kernel.h"

enum { PIECE = 1 << 14, SHORT = 1024 };

typedef struct {
    const ladle_source *sources;
    int64_t *starts; /* the running total of their counts */
    uint64_t phase_key;
    int shuffle;
    int64_t *out, draws[PIECE];
    uint16_t upper_slots[PIECE], slots[PIECE];
} job;

/* Consecutive draws of one cycle become its rows. */
static void shuffle_draws(int64_t *draws, int64_t count, int64_t length, uint64_t key) {
    if (length > SHORT) {
        ladle_permute(draws, count, length, key);
        return;
    }
    uint16_t deck[SHORT];
    for (int64_t i = 0; i < length; i++) deck[i] = (uint16_t)i;
    const int64_t first = draws[0];
    for (int64_t i = 0; i < first + count; i++) {
        const uint64_t pick = (ladle_splitmix64(key, (uint64_t)i) >> 32) * (uint64_t)(length - i) >> 32;
        if (i >= first) draws[i - first] = deck[i + (int64_t)pick];
        deck[i + (int64_t)pick] = deck[i];
    }
}

static void draw(job *work, const ladle_source *source, int64_t first, const uint16_t *slots,
                 int64_t count) {
    uint64_t cycle = source->cycle + (uint64_t)((source->drawn + first) / source->length);
    int64_t next = (source->drawn + first) % source->length;
    for (int64_t at = 0; at < count; cycle++, next = 0) {
        const int64_t some = count - at < source->length - next ? count - at : source->length - next;
        for (int64_t i = 0; i < some; i++) work->draws[i] = next + i;
        if (work->shuffle)
            shuffle_draws(work->draws, some, source->length, ladle_splitmix64(source->key, cycle));
        for (int64_t i = 0; i < some; i++) work->out[slots[at++]] = source->first + work->draws[i];
    }
}

/* The sources from `low` up to `high` have these slots, which are their turns from `first` on.
 * The lower half gets its share evenly, by Bresenham's line algorithm. */
static void divide(job *work, int64_t low, int64_t high, int64_t first, uint16_t *slots,
                   int64_t count) {
    if (!count) return;
    if (high - low == 1) {
        draw(work, work->sources + low, first, slots, count);
        return;
    }
    const int64_t middle = (low + high) / 2;
    const int64_t all = work->starts[high] - work->starts[low];
    const int64_t lower = work->starts[middle] - work->starts[low];
    const uint64_t phase = ladle_splitmix64(work->phase_key, (uint64_t)middle) % (uint64_t)all;
    const unsigned __int128 line = (unsigned __int128)first * (uint64_t)lower + phase;
    const int64_t before = (int64_t)(line / (uint64_t)all);
    int64_t rest = (int64_t)(line - (unsigned __int128)before * (uint64_t)all), kept = 0;
    for (int64_t i = 0; i < count; i++) {
        const int64_t raised = rest + lower, is_lower = raised >= all;
        rest = is_lower ? raised - all : raised;
        work->upper_slots[i - kept] = slots[kept] = slots[i];
        kept += is_lower;
    }
    memcpy(slots + kept, work->upper_slots, (size_t)(count - kept) * sizeof *slots);
    divide(work, low, middle, before, slots, kept);
    divide(work, middle, high, first - before, slots + kept, count - kept);
}

static int are_valid(const ladle_source *sources, int64_t count, int64_t *starts) {
    const int64_t limit = INT64_C(1) << 62;
    starts[0] = 0;
    for (int64_t i = 0; i < count; i++) {
        const ladle_source *one = sources + i;
        if (one->count < 0 || one->count > limit - starts[i]) return 0;
        starts[i + 1] = starts[i] + one->count;
        if (one->count && (one->drawn < 0 || one->drawn >= one->length || one->first < 0 ||
                           one->first > limit - one->length))
            return 0;
    }
    return 1;
}

int ladle_mixture_rows(int64_t *positions, int64_t count, const ladle_source *sources,
                int64_t source_count, uint64_t phase_key, int shuffle) {
    job *work = malloc(sizeof *work);
    int64_t *starts = malloc((size_t)(source_count + 1) * sizeof *starts);
    int ok = work && starts && are_valid(sources, source_count, starts);
    for (int64_t at = 0, run = 0; ok && at < count; at += run) {
        const int64_t first = positions[at];
        if (!(ok = first >= 0 && first < starts[source_count])) break;
        int64_t limit = count - at < PIECE ? count - at : PIECE;
        if (limit > starts[source_count] - first) limit = starts[source_count] - first;
        for (run = 0; run < limit && positions[at + run] == first + run; run++)
            work->slots[run] = (uint16_t)run;
        work->sources = sources;
        work->starts = starts;
        work->phase_key = phase_key;
        work->shuffle = shuffle;
        work->out = positions + at;
        divide(work, 0, source_count, first, work->slots, run);
    }
    free(work);
    free(starts);
    return ok;
}
