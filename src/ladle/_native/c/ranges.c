/* Works on byte ranges of a table's files: copies them, or has the system start to read them. */
#include <errno.h>
#include <stdlib.h>
#include <string.h>

#include "kernel.h"

enum {
    PREFETCH_ROWS = 8,
    GAP = 8 << 10,          /* copying this much costs less than another system call */
    LONGEST_READ = 1 << 19, /* of several ranges at once */
    LONGEST_DIRECT = 1 << 20,
};

typedef struct {
    ladle_files *table;
    const ladle_range *ranges, *end;
    char *out, *scratch;
    ladle_open_file reader;
    ladle_failure *failure;
    ladle_cold_detector detector;
    int failed;
} job;

/* One read serves `first` and the ranges that closely follow it. Returns the next, or NULL. */
static const ladle_range *read_together(job *work, const ladle_range *first) {
    const ladle_range *next = first + 1;
    int64_t bytes = first->bytes;
    for (; bytes <= LONGEST_READ && next < work->end && next->file == first->file; next++) {
        const int64_t start = next->offset - first->offset;
        if (start < 0 || start > bytes + GAP || start + next->bytes > LONGEST_READ) break;
        if (start + next->bytes > bytes) bytes = start + next->bytes;
    }
    const int alone = next == first + 1;
    if (!alone && !work->scratch && !(work->scratch = malloc(LONGEST_READ))) {
        *work->failure = (ladle_failure){FAILURE_BOUNDS, ENOMEM};
        return NULL;
    }
    char *to = alone ? work->out + first->place : work->scratch;
    if (ladle_file_read(work->table, first->file, first->offset, bytes, to, &work->reader,
                        work->failure))
        return NULL;
    for (const ladle_range *one = first; !alone && one < next; one++)
        memcpy(work->out + one->place, to + (one->offset - first->offset), (size_t)one->bytes);
    return next;
}

static void copy_all(void *argument) {
    job *work = argument;
    int64_t unchecked = 0;
    for (const ladle_range *range = work->ranges; range < work->end;) {
        if (unchecked > COLD_CHECK_BYTES) {
            if (ladle_check_cold(&work->detector, work->failure)) return;
            unchecked = 0;
        }
        unchecked += range->bytes + COLD_CHECK_BYTES / COLD_CHECK_ROWS;
        if (work->end - range > PREFETCH_ROWS) {
            const ladle_file *later = work->table->files + range[PREFETCH_ROWS].file;
            if (later->state >= FILE_MAPPED) __builtin_prefetch(later->base + range[PREFETCH_ROWS].offset);
        }
        ladle_file *file = work->table->files + range->file;
        if (file->state == FILE_UNTRIED) ladle_file_map(work->table, file);
        if (file->state < FILE_MAPPED) {
            if (!(range = read_together(work, range))) return;
            continue;
        }
        if (range->bytes) {
            const char *from = file->base + range->offset;
            memcpy(work->out + range->place, from, (size_t)range->bytes);
            if (ladle_row_was_truncated(file, from, range->bytes)) {
                *work->failure = (ladle_failure){range->file, 0};
                return;
            }
        }
        range++;
    }
    work->failed = ladle_check_cold(&work->detector, work->failure);
}

int ladle_copy(ladle_files *table, const ladle_range *ranges, int64_t count, char *out,
               int64_t out_bytes, int detect_cold, ladle_failure *failure) {
    *failure = (ladle_failure){FAILURE_BOUNDS, 0};
    for (const ladle_range *one = ranges; one < ranges + count; one++)
        if (!ladle_range_is_inside(table, one) || one->place < 0 ||
            one->place > out_bytes - one->bytes)
            return -1;
    job work = {table, ranges, ranges + count, out, NULL, {-1, -1}, failure, ladle_cold_detector_start(detect_cold), 1};
    const void *address = ladle_os_guarded(copy_all, &work);
    if (address) *failure = (ladle_failure){ladle_file_at(table, address), 0};
    free(work.scratch);
    return ladle_files_finish(table, &work.reader, work.failed, failure);
}

int ladle_read_direct(ladle_files *table, const ladle_range *ranges, int64_t count, char *out,
                      int64_t out_bytes, ladle_failure *failure) {
    *failure = (ladle_failure){FAILURE_BOUNDS, 0};
    for (const ladle_range *one = ranges; one < ranges + count; one++) {
        const ladle_range start = {one->file, one->offset, 1, 0};
        if (!ladle_range_is_inside(table, &start) || !table->files[one->file].path ||
            one->bytes < 0 || one->place < 0 || one->place > out_bytes - one->bytes)
            return -1;
    }
    ladle_queue *queue = ladle_os_queue_open();
    if (!queue) {
        failure->error = ENOSYS;
        return -1;
    }
    ladle_open_file reader = {-1, -1};
    int failed = 0;
    for (const ladle_range *one = ranges; !failed && one < ranges + count; one++) {
        if (one->file != reader.file) {
            ladle_os_queue_submit(queue);
            failed = ladle_file_open_direct(table, one->file, &reader, failure);
        }
        const int64_t left = table->files[one->file].version.size - one->offset;
        for (int64_t at = 0; !failed && at < one->bytes && at < left; at += LONGEST_DIRECT) {
            const int64_t bytes = one->bytes - at < LONGEST_DIRECT ? one->bytes - at : LONGEST_DIRECT;
            const int64_t least = bytes < left - at ? bytes : left - at;
            ladle_os_queue_read(queue, reader.fd, one->offset + at, bytes, least, out + one->place + at);
        }
    }
    const int error = ladle_os_queue_close(queue);
    if (error && !failed) *failure = (ladle_failure){FAILURE_BOUNDS, error};
    return ladle_files_finish(table, &reader, failed || error, failure);
}

/* Only a hint, so nothing here can fail: the read that follows reports any error. */
void ladle_advise(ladle_files *table, const ladle_range *ranges, int64_t count, int wanted) {
    ladle_open_file reader = {-1, -1};
    for (const ladle_range *range = ranges; range < ranges + count; range++) {
        if (!ladle_range_is_inside(table, range) || !range->bytes) continue;
        ladle_file *file = table->files + range->file;
        if (file->state == FILE_UNTRIED) ladle_file_map(table, file);
        if (file->state == FILE_BUFFER) continue;
        const char *base = file->state == FILE_MAPPED ? file->base : NULL;
        if (ladle_os_advise_mapping(base, range->offset, range->bytes, wanted)) continue;
        if (reader.file != range->file) {
            ladle_os_close(reader.fd);
            reader = (ladle_open_file){ladle_os_open(file->path), range->file};
        }
        ladle_os_advise_file(reader.fd, range->offset, range->bytes, wanted);
    }
    ladle_os_close(reader.fd);
}

typedef struct {
    ladle_files *table;
    const ladle_range *extents;
    int64_t count;
    _Atomic int64_t next;
} loading;

static void *load_some(void *argument) {
    loading *work = argument;
    for (int64_t i; (i = work->next++) < work->count;) {
        const ladle_range *extent = work->extents + i;
        if (!ladle_range_is_inside(work->table, extent)) continue;
        const ladle_file *file = work->table->files + extent->file;
        const int fd = file->state == FILE_MAPPED ? ladle_os_open(file->path) : -1;
        if (fd >= 0) ladle_os_load_huge_page(fd, extent->offset, extent->bytes);
        ladle_os_close(fd);
    }
    return NULL;
}

/* Huge pages take a tenth of the processor time to load, and rows are copied from them faster.
 * Linux reads one only for a page fault, which blocks, so several threads take the faults. */
void ladle_load_huge_pages(ladle_files *table, const ladle_range *extents, int64_t count) {
    for (const ladle_range *one = extents; one < extents + count; one++)
        if (ladle_range_is_inside(table, one)) ladle_file_map(table, table->files + one->file);
    ladle_os_parallel(load_some, &(loading){table, extents, count, 0}, count);
}
