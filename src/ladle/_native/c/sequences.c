/* Works along the sequence axis of a padded batch. */
#include "streaming.h"

/* Each row is searched only beyond the longest so far. Bytes are all padding if they begin with
 * one item of it, and equal themselves moved by an item. */
int64_t ladle_used_bytes(const char *rows, int64_t count, int64_t row_bytes, const char *pad,
                         int64_t item, int64_t used) {
    for (const char *row = rows; count-- && used < row_bytes; row += row_bytes) {
        if (!memcmp(row + used, pad, (size_t)item) &&
            !memcmp(row + used, row + used + item, (size_t)(row_bytes - used - item)))
            continue;
        used = row_bytes;
        while (!memcmp(row + used - item, pad, (size_t)item)) used -= item;
    }
    return used;
}

enum { TILE = 512, STREAMED_VALUES = 1 << 18 };

/* The runs are short and unaligned, so they are put together in a tile that is then streamed. */
INLINE void number_runs_inline(const int64_t *sizes, const int64_t *numbers, int64_t count, int counts_up,
                               int64_t *out, int64_t values) {
    const int streams = values >= STREAMED_VALUES && can_stream();
    int64_t tile[TILE], filled = 0;
    for (int64_t run = 0; run < count; run++) {
        const int64_t step = counts_up && numbers[run];
        int64_t value = counts_up ? 0 : numbers[run];
        for (int64_t left = sizes[run] < values ? sizes[run] : values; left > 0;) {
            const int64_t some = left < TILE - filled ? left : TILE - filled;
            if (step) for (int64_t i = 0; i < some; i++) tile[filled + i] = value + i;
            else for (int64_t i = 0; i < some; i++) tile[filled + i] = value;
            value += step * some, left -= some, filled += some, values -= some;
            if (filled < TILE) continue;
            if (streams) streaming_copy((char *)out, (const char *)tile, sizeof tile);
            else memcpy(out, tile, sizeof tile);
            out += TILE, filled = 0;
        }
    }
    if (filled) memcpy(out, tile, (size_t)filled * sizeof *tile);
    end_streaming();
}

VECTORISED(number_runs, number_runs_inline,
           (const int64_t *sizes, const int64_t *numbers, int64_t count, int counts_up, int64_t *out, int64_t values),
           (sizes, numbers, count, counts_up, out, values))

void ladle_number_runs(const int64_t *sizes, const int64_t *numbers, int64_t count, int counts_up,
                       int64_t *out, int64_t values) {
    number_runs(sizes, numbers, count, counts_up, out, values);
}

void ladle_prepend_rows(const char *rows, int64_t count, int64_t row_bytes, const char *front,
                  int64_t front_bytes, char *out, int64_t out_bytes) {
    const int64_t bytes = out_bytes - front_bytes;
    const int streams = count * bytes >= 1 << 19 && bytes >= 16 * LINE && can_stream();
    for (int64_t i = 0; i < count; i++, rows += row_bytes, out += out_bytes) {
        memcpy(out, front, (size_t)front_bytes);
        if (streams) streaming_copy(out + front_bytes, rows, bytes);
        else memcpy(out + front_bytes, rows, (size_t)bytes);
    }
    end_streaming();
}
