/* Copies rows, picked by index from many files, into one buffer a column. */
#include <string.h>
#include <unistd.h>
#if defined(__x86_64__)
#include <immintrin.h>
#endif

#include "kernel.h"

enum {
    BLOCK = 256,
    AHEAD = 16,
    LINE = 64,
    BEYOND_CACHE = 2 << 20, /* an output that will have left the cache before it is used */
};

/* The last start at or below each value. The searches advance together, without branches, so
 * that the processor overlaps them. */
void ladle_locate(const int64_t *starts, int64_t start_count, const int64_t *values,
                  int64_t count, int64_t *found) {
    for (int64_t at = 0; at < count; at += BLOCK) {
        const int64_t end = count - at < BLOCK ? count : at + BLOCK;
        for (int64_t i = at; i < end; i++) found[i] = 0;
        for (int64_t span = start_count; span > 1; span -= span / 2) {
            const int64_t half = span / 2;
            for (int64_t i = at; i < end; i++)
                found[i] += half & -(int64_t)(starts[found[i] + half] <= values[i]);
        }
    }
}

typedef struct {
    ladle_files *table;
    const int64_t *index;
    int64_t count;
    const ladle_column *columns;
    int64_t column_count;
    ladle_reader reader;
    ladle_fault *fault;
    int failed;
} job;

/* Rows that lie in memory and are still to be copied. */
typedef struct {
    const char *from[BLOCK];
    char *to[BLOCK];
    const ladle_file *file[BLOCK];
    int count;
} copies;

static int out_of_bounds(job *work) {
    *work->fault = (ladle_fault){-1, 0};
    return -1;
}

/* Finds the rows' addresses. Rows of files that are not mapped are read here and now. */
static int resolve(job *work, const ladle_column *column, int64_t at, int count, copies *rows) {
    const int64_t *index = work->index + at, bytes = column->row_bytes;
    int64_t found[BLOCK];
    ladle_locate(column->starts, column->segment_count, index, count, found);
    int kept = 0;
    for (int i = 0; i < count; i++) {
        const int64_t *start = column->starts + found[i];
        const ladle_segment *segment = column->segments + found[i];
        int64_t offset;
        if (index[i] < start[0] || index[i] >= start[1] ||
            (uint64_t)segment->file >= (uint64_t)work->table->count ||
            __builtin_sub_overflow(index[i], start[0], &offset) ||
            __builtin_mul_overflow(offset, segment->stride, &offset) ||
            __builtin_add_overflow(offset, segment->offset, &offset))
            return out_of_bounds(work);
        ladle_file *file = work->table->files + segment->file;
        if (offset < 0 || offset > file->size - bytes) return out_of_bounds(work);
        if (file->state == FILE_UNTRIED) ladle_file_map(file);
        char *to = column->out + (at + i) * bytes;
        if (file->state >= FILE_MAPPED) {
            rows->from[kept] = file->base + offset;
            rows->to[kept] = to;
            rows->file[kept++] = file;
        } else if (ladle_file_read(work->table, segment->file, offset, bytes, to, &work->reader,
                                   work->fault)) {
            return -1;
        }
    }
    rows->count = kept;
    return 0;
}

INLINE void plain_copy(char *to, const char *from, int64_t bytes) {
    memcpy(to, from, (size_t)bytes);
}

/* Each row costs a walk of the page tables, so later rows are requested while this one is copied.
 * Returns a file that has been cut, or NULL. */
INLINE const ladle_file *copy_ahead(const copies *rows, int64_t bytes,
                                    void (*copy_row)(char *, const char *, int64_t)) {
    for (int i = -AHEAD; i < rows->count; i++) {
        if (i + AHEAD < rows->count) {
            __builtin_prefetch(rows->from[i + AHEAD]);
            __builtin_prefetch(rows->from[i + AHEAD] + bytes - 1);
        }
        if (i < 0) continue;
        copy_row(rows->to[i], rows->from[i], bytes);
        /* A cut zeroes the end of what it reaches, so only rows that end in zero are suspect. */
        if (!((const volatile char *)rows->from[i])[bytes - 1] && !ladle_file_intact(rows->file[i]))
            return rows->file[i];
    }
    return NULL;
}

#if defined(__x86_64__)
/* Stores that bypass the cache. They save reading each line in before it is overwritten. */
AVX2 INLINE void streaming_copy(char *to, const char *from, int64_t bytes) {
    int64_t at = 0, end = bytes;
    if (((uintptr_t)to | (uintptr_t)bytes) % 32) { /* a line must not get stores of both kinds */
        at = (int64_t)(-(uintptr_t)to % LINE);
        end = bytes - (bytes - at) % LINE;
        memcpy(to, from, (size_t)at);
        memcpy(to + end, from + end, (size_t)(bytes - end));
    }
    for (; at < end; at += 32)
        _mm256_stream_si256((__m256i *)(to + at), _mm256_loadu_si256((const __m256i *)(from + at)));
}

AVX2 static const ladle_file *copy_past_cache(const copies *rows, int64_t bytes) {
    const ladle_file *cut = copy_ahead(rows, bytes, streaming_copy);
    _mm_sfence(); /* makes the stores visible to other threads */
    return cut;
}
#endif

static const ladle_file *copy(const copies *rows, const ladle_column *column, int64_t count) {
    const int64_t bytes = column->row_bytes;
    switch (bytes) { /* a constant size turns memcpy into one move */
    case 1: return copy_ahead(rows, 1, plain_copy);
    case 2: return copy_ahead(rows, 2, plain_copy);
    case 4: return copy_ahead(rows, 4, plain_copy);
    case 8: return copy_ahead(rows, 8, plain_copy);
    }
#if defined(__x86_64__)
    const int whole_vectors = ((uintptr_t)column->out | (uintptr_t)bytes) % 32 == 0;
    if (count * bytes >= BEYOND_CACHE && (whole_vectors || bytes >= 16 * LINE) &&
        __builtin_cpu_supports("avx2"))
        return copy_past_cache(rows, bytes);
#endif
    return copy_ahead(rows, bytes, plain_copy);
}

static void run(void *argument) {
    job *work = argument;
    copies rows;
    for (int64_t c = 0; c < work->column_count; c++) {
        const ladle_column *column = work->columns + c;
        for (int64_t at = 0; at < work->count && column->row_bytes; at += BLOCK) {
            const int count = work->count - at < BLOCK ? (int)(work->count - at) : BLOCK;
            if (resolve(work, column, at, count, &rows)) return;
            const ladle_file *cut = copy(&rows, column, work->count);
            if (cut) {
                *work->fault = (ladle_fault){cut - work->table->files, 0};
                return;
            }
        }
    }
    work->failed = 0;
}

static int64_t file_at(const ladle_files *table, const void *address) {
    for (int64_t i = 0; i < table->count; i++) {
        const ladle_file *file = table->files + i;
        if (file->state >= FILE_MAPPED &&
            (uintptr_t)address - (uintptr_t)file->base < (uintptr_t)file->size)
            return i;
    }
    return -1;
}

int ladle_gather(ladle_files *table, const int64_t *index, int64_t count,
                 const ladle_column *columns, int64_t column_count, ladle_fault *fault) {
    job work = {table, index, count, columns, column_count, {-1, -1}, fault, 1};
    const void *address = ladle_guarded(run, &work);
    if (address) *fault = (ladle_fault){file_at(table, address), 0};
    if (work.failed) {
        if (work.reader.fd >= 0) close(work.reader.fd);
        return -1;
    }
    if (ladle_reader_close(table, &work.reader, fault)) return -1;
    return ladle_files_sweep(table, 0, fault);
}
