/* Crops, flips, converts and scales a row on its way out, a tile at a time. A tile stays in the
 * first-level cache, so memory sees each value read once and written once. */
#include <stdlib.h>

#include "stream.h"

enum { TILE = 1024, WIDEST = 8, FAR = 1 << 30 }; /* values a tile; bytes a value; pixels */

/* The same order as TYPES in twin.py. */
enum { U8, I8, U16, I16, U32, I32, I64, F32, F64, TYPES };
static const int64_t SIZES[TYPES] = {1, 1, 2, 2, 4, 4, 8, 4, 8};

INLINE int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }
INLINE int64_t clamp(int64_t x, int64_t low, int64_t high) { return x < low ? low : least(x, high); }

INLINE int converts(const ladle_recipe *r) { return r->in_type != r->out_type || r->channels; }
INLINE int64_t tile_pixels(const ladle_recipe *r) { return r->depth < TILE ? TILE / r->depth : 1; }

static int product(const int64_t factors[5], int64_t *result) {
    *result = 1;
    for (int i = 0; i < 5; i++)
        if (factors[i] < 1 || __builtin_mul_overflow(*result, factors[i], result)) return 0;
    return 1;
}

int ladle_recipe_is_valid(const ladle_recipe *r, int64_t row_bytes, int64_t *out_bytes) {
    int64_t in_bytes;
    if (!product((int64_t[]){r->planes, r->height, r->width, r->depth, r->in_size}, &in_bytes) ||
        !product((int64_t[]){r->planes, r->out_height, r->out_width, r->depth, r->out_size},
                 out_bytes) || in_bytes != row_bytes || r->depth > FAR)
        return 0;
    if (!r->geometry && (r->out_height != r->height || r->out_width != r->width)) return 0;
    if (!converts(r)) return r->in_size == r->out_size;
    if (r->in_type < 0 || r->in_type >= TYPES || r->out_type < I32 || r->out_type >= TYPES ||
        (r->in_type >= F32 && r->out_type < F32) || r->in_size != SIZES[r->in_type] ||
        r->out_size != SIZES[r->out_type])
        return 0;
    return !r->channels || (r->out_type == F32 && (r->depth == 1 || r->depth == r->channels));
}

/* Four tiles: for arranged values, converted ones, and each one's scale and shift. */
INLINE char *tile(const ladle_recipe *r, void *scratch, int which) {
    return (char *)scratch + which * WIDEST * tile_pixels(r) * r->depth;
}

void *ladle_recipe_scratch(const ladle_recipe *r) {
    const int64_t values = tile_pixels(r) * r->depth;
    void *scratch;
    if (posix_memalign(&scratch, LINE, (size_t)(4 * WIDEST * values))) return NULL;
    for (int64_t i = 0; r->channels && r->depth > 1 && i < values; i++) {
        ((float *)tile(r, scratch, 2))[i] = r->scale[i % r->depth];
        ((float *)tile(r, scratch, 3))[i] = r->shift[i % r->depth];
    }
    return scratch;
}

/* `from` is the first pixel to take, and the others lie before it. */
INLINE void reverse_as(char *restrict to, const char *restrict from, int64_t count, int64_t size) {
    for (int64_t i = 0; i < count; i++) memcpy(to + i * size, from - i * size, (size_t)size);
}

INLINE void reverse(char *to, const char *from, int64_t count, int64_t size) {
    switch (size) { /* constant sizes vectorise */
    case 1: reverse_as(to, from, count, 1); break;
    case 2: reverse_as(to, from, count, 2); break;
    case 3: reverse_as(to, from, count, 3); break;
    case 4: reverse_as(to, from, count, 4); break;
    case 8: reverse_as(to, from, count, 8); break;
    case 12: reverse_as(to, from, count, 12); break;
    default: reverse_as(to, from, count, size);
    }
}

/* Writes `count` pixels of an output plane, from pixel `first` on. */
INLINE void arrange(const ladle_recipe *r, const int64_t *geometry, const char *plane,
                    int64_t first, int64_t count, char *to) {
    const int64_t size = r->depth * r->in_size, width = r->width;
    const int64_t top = clamp(geometry[0], -FAR, FAR), left = clamp(geometry[1], -FAR, FAR);
    const int flipped = geometry[2] < 0;
    const int64_t inside_from = flipped ? left - width + 1 : -left;
    int64_t y = top + first / r->out_width, x = first % r->out_width;
    if (inside_from > 0 || inside_from + width < r->out_width || top < 0 ||
        top + r->out_height > r->height)
        memset(to, 0, (size_t)(count * size));
    while (count) {
        const int64_t end = least(x + count, r->out_width);
        const int64_t low = clamp(inside_from, x, end), high = clamp(inside_from + width, x, end);
        if (y >= 0 && y < r->height && low < high) {
            const char *from = plane + (y * width + (flipped ? left - low : left + low)) * size;
            if (flipped) reverse(to + (low - x) * size, from, high - low, size);
            else memcpy(to + (low - x) * size, from, (size_t)((high - low) * size));
        }
        to += (end - x) * size;
        count -= end - x;
        x = 0;
        y++;
    }
}

/* Stored values are often misaligned, hence memcpy for every load and store. */
#define EACH(In, Out, expression)                              \
    for (int64_t i = 0; i < count; i++) {                      \
        In x;                                                  \
        memcpy(&x, from + i * (int64_t)sizeof x, sizeof x);    \
        const Out y = expression;                              \
        memcpy(to + i * (int64_t)sizeof y, &y, sizeof y);      \
    }

#define FROM(code, In)                                                               \
    case code:                                                                       \
        if (scales) EACH(In, float, (float)x * scales[i] + shifts[i])                \
        else if (r->channels) EACH(In, float, (float)x * scale + shift)              \
        else if (r->out_type == F32) EACH(In, float, (float)x)                       \
        else if (r->out_type == F64) EACH(In, double, (double)x)                     \
        else if (code < F32 && r->out_type == I64) EACH(In, int64_t, (int64_t)x)     \
        else if (code < F32) EACH(In, int32_t, (int32_t)x)                           \
        break;

INLINE void convert(const ladle_recipe *r, int64_t plane, const char *restrict from, int64_t count,
                    char *restrict to, void *scratch) {
    const float *scales = r->channels && r->depth > 1 ? (float *)tile(r, scratch, 2) : NULL;
    const float *shifts = (float *)tile(r, scratch, 3);
    const float scale = r->channels ? r->scale[plane % r->channels] : 1;
    const float shift = r->channels ? r->shift[plane % r->channels] : 0;
    switch (r->in_type) {
        FROM(U8, uint8_t) FROM(I8, int8_t) FROM(U16, uint16_t) FROM(I16, int16_t)
        FROM(U32, uint32_t) FROM(I32, int32_t) FROM(I64, int64_t) FROM(F32, float) FROM(F64, double)
    }
}

INLINE void cook_row(const ladle_recipe *r, int64_t row, const char *from, char *to, void *scratch,
                     int streaming) {
    const int64_t pixels = r->out_height * r->out_width, step = tile_pixels(r);
    const int64_t in_pixel = r->depth * r->in_size, out_pixel = r->depth * r->out_size;
    for (int64_t plane = 0; plane < r->planes; plane++, from += r->height * r->width * in_pixel) {
        if (r->geometry && !converts(r)) {
            arrange(r, r->geometry + 3 * row, from, 0, pixels, to);
            to += pixels * out_pixel;
            continue;
        }
        for (int64_t first = 0; first < pixels; first += step) {
            const int64_t count = least(step, pixels - first), bytes = count * out_pixel;
            const char *values = r->geometry ? tile(r, scratch, 0) : from + first * in_pixel;
            if (r->geometry)
                arrange(r, r->geometry + 3 * row, from, first, count, tile(r, scratch, 0));
            const int streams = streaming && bytes >= 4 * LINE && converts(r);
            char *converted = streams ? tile(r, scratch, 1) : to;
            if (converts(r)) convert(r, plane, values, count * r->depth, converted, scratch);
            else memcpy(to, values, (size_t)bytes);
            if (streams) streaming_copy(to, converted, bytes);
            to += bytes;
        }
    }
}

VECTORISED(cook, cook_row,
           (const ladle_recipe *r, int64_t row, const char *from, char *to, void *scratch, int streaming),
           (r, row, from, to, scratch, streaming))

void ladle_cook(const ladle_recipe *r, int64_t row, const char *from, char *to, void *scratch,
                int streaming) {
    cook(r, row, from, to, scratch, streaming);
}
