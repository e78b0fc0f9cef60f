/* Copies rows, picked by index from many files, into one buffer per column. */
#include <errno.h>
#include <stdlib.h>

#include "streaming.h"

enum {
    BLOCK = COLD_CHECK_ROWS,
    PREFETCH_ROWS = 16,
    SHORT_ROW = 8 * LINE,
    LONG_ROW = 16 * LINE,
    NEAR_BYTES = 4096,      /* the processor finds a longer row's later lines by itself */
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
    const ladle_column *column;
    const uint32_t *visit_order; /* or NULL, for the order of the index */
    ladle_copy_method method;
    void *scratch;
    char *stored_row; /* where a row that is not mapped waits for its ops */
    ladle_open_file reader;
    ladle_failure *failure;
    ladle_cold_detector detector;
    int failed;
} job;

/* Rows that are in memory and are still to be copied. */
typedef struct {
    const char *from[BLOCK];
    int64_t slot[BLOCK];
    const ladle_file *file[BLOCK];
    int count;
} copies;

static int out_of_bounds(job *work) {
    *work->failure = (ladle_failure){FAILURE_BOUNDS, 0};
    return -1;
}

/* Finds the rows' addresses. Rows of files that are not mapped are read here and now. */
static int resolve(job *work, int64_t at, int count, copies *rows) {
    const ladle_column *column = work->column;
    const int64_t bytes = column->row_bytes;
    int64_t slot[BLOCK], index[BLOCK], found[BLOCK], ends[2] = {INT64_MAX, INT64_MIN}, within[2];
    for (int i = 0; i < count; i++) {
        slot[i] = work->visit_order ? work->visit_order[at + i] : at + i;
        index[i] = work->index[slot[i]];
        ends[0] = index[i] < ends[0] ? index[i] : ends[0];
        ends[1] = index[i] > ends[1] ? index[i] : ends[1];
    }
    /* In visit order, a block's rows are in few of the segments. */
    ladle_locate(column->starts, column->segment_count, ends, 2, within);
    ladle_locate(column->starts + within[0], within[1] - within[0] + 1, index, count, found);
    int kept = 0;
    for (int i = 0; i < count; i++) {
        const int64_t *start = column->starts + within[0] + found[i];
        const ladle_segment *segment = column->segments + within[0] + found[i];
        int64_t offset;
        if (index[i] < start[0] || index[i] >= start[1] ||
            (uint64_t)segment->file >= (uint64_t)work->table->count ||
            __builtin_sub_overflow(index[i], start[0], &offset) ||
            __builtin_mul_overflow(offset, segment->stride, &offset) ||
            __builtin_add_overflow(offset, segment->offset, &offset))
            return out_of_bounds(work);
        ladle_file *file = work->table->files + segment->file;
        if (offset < 0 || offset > file->version.size - bytes) return out_of_bounds(work);
        if (file->state == FILE_UNTRIED) ladle_file_map(work->table, file);
        if (file->state >= FILE_MAPPED) {
            rows->from[kept] = file->base + offset;
            rows->slot[kept] = slot[i];
            rows->file[kept++] = file;
            continue;
        }
        char *to = column->out + slot[i] * column->out_bytes;
        if (ladle_file_read(work->table, segment->file, offset, bytes,
                            column->ops ? work->stored_row : to, &work->reader, work->failure))
            return -1;
        if (column->ops)
            ladle_apply_ops(column->ops, slot[i], work->stored_row, to, work->scratch,
                       work->method != COPY_PLAIN);
    }
    rows->count = kept;
    return 0;
}

typedef enum { PLAIN, PLAIN_INTERLEAVED, STREAMED, WITH_OPS } row_copy;

/* The second-level cache can wait for more lines at once than the first. */
INLINE void prefetch(const char *line, int to_l2) {
    if (to_l2) __builtin_prefetch(line, 0, 2);
    else __builtin_prefetch(line);
}

INLINE void prefetch_row(const char *row, int64_t bytes, int to_l2) {
    prefetch(row, to_l2);
    for (int64_t at = LINE; bytes <= SHORT_ROW && at < bytes; at += LINE) prefetch(row + at, to_l2);
    prefetch(row + bytes - 1, to_l2);
}

/* Copies `count` rows from `first` on, in turns of two lines, for processors with slow streaming
 * stores. A plain store must read its line first, so the output is prefetched too. */
INLINE void plain_copy_interleaved(char *out, const copies *rows, int64_t bytes, int first,
                                   int count, int next) {
    const int64_t body = bytes - bytes % (2 * LINE);
    for (int64_t at = 0; at < body; at += 2 * LINE) {
        const int in_next = at + 10 * LINE > bytes;
        const int64_t ahead = in_next ? at + 10 * LINE - bytes : at + 8 * LINE;
        for (int i = first; i < first + count; i++) {
            const int later = in_next ? i + next : i;
            for (int part = 0; part < 2 * LINE; part += LINE) {
                prefetch(rows->from[later] + ahead + part, 1);
                prefetch(out + rows->slot[later] * bytes + ahead + part, 1);
            }
            memcpy(out + rows->slot[i] * bytes + at, rows->from[i] + at, 2 * LINE);
        }
    }
    for (int i = first; i < first + count; i++)
        memcpy(out + rows->slot[i] * bytes + body, rows->from[i] + body, (size_t)(bytes - body));
}

/* Each row costs a walk of the page tables, so later rows are requested while this one is copied.
 * Returns a file that has been truncated, or NULL. */
INLINE const ladle_file *copy_with_prefetch(const job *work, const copies *rows, int64_t bytes,
                                    row_copy how) {
    const ladle_column *column = work->column;
    const int interleaves = bytes >= LONG_ROW && work->method >= COPY_PREFETCH_L2;
    const int non_temporal = work->method == COPY_PREFETCH_NON_TEMPORAL;
    /* On some processors, requesting a long row's ends early makes its copy a fifth slower. */
    const int in_order = work->method == COPY_PREFETCH_IN_ORDER;
    const int group = non_temporal || in_order ? MAX_INTERLEAVED : MAX_INTERLEAVED / 2;
    const int interleaved = interleaves ? rows->count & -group : 0;
    const int to_l2 = bytes < LONG_ROW && how != WITH_OPS && work->method >= COPY_PREFETCH_L2;
    for (int i = -PREFETCH_ROWS; i < rows->count; i++) {
        if (i + PREFETCH_ROWS < rows->count && !(in_order && i + PREFETCH_ROWS < interleaved)) {
            if (to_l2) prefetch_row(rows->from[i + PREFETCH_ROWS], bytes, 1);
            else prefetch_row(rows->from[i + PREFETCH_ROWS], bytes, 0);
        }
        if (i < 0) continue;
        const char *from = rows->from[i];
        char *to = column->out + rows->slot[i] * column->out_bytes;
        if (how == WITH_OPS && i + 1 < rows->count && bytes <= NEAR_BYTES)
            for (int64_t at = LINE; at < bytes; at += LINE) __builtin_prefetch(rows->from[i + 1] + at);
        const int next = i + group < interleaved ? group : 0;
        if (how == PLAIN || (how == PLAIN_INTERLEAVED && i >= interleaved))
            memcpy(to, from, (size_t)bytes);
        else if (how == WITH_OPS)
            ladle_apply_ops(column->ops, rows->slot[i], from, to, work->scratch,
                       work->method != COPY_PLAIN);
        else if (how == PLAIN_INTERLEAVED) {
            if (!(i & (group - 1))) plain_copy_interleaved(column->out, rows, bytes, i, group, next);
        } else if (bytes < LONG_ROW) streaming_copy_lines(to, from, bytes);
        else if (i >= interleaved) streaming_copy(to, from, bytes);
        else if (!(i & (group - 1))) {
            char *places[MAX_INTERLEAVED];
            for (int j = 0; j < group; j++) places[j] = column->out + rows->slot[i + j] * bytes;
            streaming_copy_interleaved(places, rows->from + i, bytes, group, next, non_temporal);
        }
        if (ladle_row_was_truncated(rows->file[i], from, bytes)) return rows->file[i];
    }
    return NULL;
}

AVX2 static const ladle_file *copy_streaming(const job *work, const copies *rows) {
    return copy_with_prefetch(work, rows, work->column->row_bytes, STREAMED);
}

static const ladle_file *copy(const job *work, const copies *rows) {
    const int64_t bytes = work->column->row_bytes;
    if (work->column->ops) return copy_with_prefetch(work, rows, bytes, WITH_OPS);
    switch (bytes) { /* a constant size turns memcpy into one move */
    case 1: return copy_with_prefetch(work, rows, 1, PLAIN);
    case 2: return copy_with_prefetch(work, rows, 2, PLAIN);
    case 4: return copy_with_prefetch(work, rows, 4, PLAIN);
    case 8: return copy_with_prefetch(work, rows, 8, PLAIN);
    }
    if (work->method == COPY_PLAIN_INTERLEAVED)
        return copy_with_prefetch(work, rows, bytes, PLAIN_INTERLEAVED);
    const int whole_lines = ((uintptr_t)work->column->out | (uintptr_t)bytes) % LINE == 0;
    if (work->method != COPY_PLAIN && (whole_lines || bytes >= LONG_ROW))
        return copy_streaming(work, rows);
    return copy_with_prefetch(work, rows, bytes, PLAIN);
}

static void gather_column(void *argument) {
    job *work = argument;
    copies rows;
    const int64_t fitting = (COLD_CHECK_BYTES / work->column->row_bytes / MAX_INTERLEAVED + 1) * MAX_INTERLEAVED;
    const int step = fitting < BLOCK ? (int)fitting : BLOCK;
    for (int64_t at = 0; at < work->count; at += step) {
        const int count = work->count - at < step ? (int)(work->count - at) : step;
        if (resolve(work, at, count, &rows)) return;
        const ladle_file *cut = copy(work, &rows);
        if (cut) {
            *work->failure = (ladle_failure){cut - work->table->files, 0};
            return;
        }
        if (ladle_check_cold(&work->detector, work->failure)) return;
    }
    work->failed = 0;
}

int ladle_copy_methods(void) { return can_stream() ? COPY_METHODS : 1; }

int ladle_gather(ladle_files *table, const int64_t *index, int64_t count,
                 const ladle_column *columns, int64_t column_count, int detect_cold,
                 ladle_copy_method method, ladle_failure *failure) {
    job work = {.table = table, .index = index, .count = count, .reader = {-1, -1}, .failure = failure,
                .detector = ladle_cold_detector_start(detect_cold), .method = can_stream() ? method : COPY_PLAIN};
    uint32_t *visit_order = NULL;
    for (int64_t c = 0; c < column_count && !work.failed; c++) {
        const ladle_column *column = work.column = columns + c;
        if (!column->row_bytes) continue;
        const int is_short = column->row_bytes < LONG_ROW && !column->ops;
        if (is_short && !visit_order) visit_order = ladle_visit_order(index, count, column->row_bytes);
        work.visit_order = is_short ? visit_order : NULL;
        work.scratch = column->ops ? ladle_ops_scratch(column->ops) : NULL;
        work.stored_row = column->ops ? malloc((size_t)column->row_bytes) : NULL;
        work.failed = 1;
        *failure = (ladle_failure){FAILURE_BOUNDS, ENOMEM};
        if (!column->ops || (work.scratch && work.stored_row)) {
            const void *address = ladle_os_guarded(gather_column, &work);
            if (address) *failure = (ladle_failure){ladle_file_at(table, address), 0};
        }
        ladle_os_free(work.scratch);
        free(work.stored_row);
    }
    free(visit_order);
    end_streaming();
    return ladle_files_finish(table, &work.reader, work.failed, failure);
}
