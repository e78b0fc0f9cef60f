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
