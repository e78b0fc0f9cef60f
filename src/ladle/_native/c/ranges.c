/* Works on byte ranges of a table's files: copies them, or has the system start to read them. */
#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "kernel.h"

enum {
    PREFETCH_ROWS = 8,
    GAP = 8 << 10,          /* copying this much costs less than another system call */
    LONGEST_READ = 1 << 19, /* of several ranges at once */
    ADVICE = 128 << 10,     /* Linux ignores what exceeds a device's read-ahead, by default this */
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
    const void *address = ladle_guarded(copy_all, &work);
    if (address) *failure = (ladle_failure){ladle_file_at(table, address), 0};
    free(work.scratch);
    return ladle_files_finish(table, &work.reader, work.failed, failure);
}

#ifndef POSIX_FADV_WILLNEED /* as on macOS */
#define posix_fadvise(...) (void)0
#endif

/* Only a hint, so nothing here can fail: the read that follows finds any failure. */
void ladle_advise(ladle_files *table, const ladle_range *ranges, int64_t count, int wanted) {
    const int64_t page = sysconf(_SC_PAGESIZE);
    ladle_open_file reader = {-1, -1};
    for (const ladle_range *range = ranges; range < ranges + count; range++) {
        if (!ladle_range_is_inside(table, range) || !range->bytes) continue;
        ladle_file *file = table->files + range->file;
        if (file->state == FILE_UNTRIED) ladle_file_map(table, file);
        const int state = file->state, is_mapped = state == FILE_MAPPED;
        const int64_t first = range->offset & -page, end = range->offset + range->bytes;
        if (state == FILE_BUFFER) continue;
        if (!(wanted && is_mapped) && reader.file != range->file) {
            if (reader.fd >= 0) close(reader.fd);
            reader = (ladle_open_file){ladle_file_open(file), range->file};
        }
        if (!wanted) { /* a page stays if it is partly outside, or if another process maps it */
            if (is_mapped) madvise((void *)(file->base + first), (size_t)(end - first), MADV_DONTNEED);
            posix_fadvise(reader.fd, range->offset, range->bytes, POSIX_FADV_DONTNEED);
        }
        for (int64_t at = first; wanted && at < end; at += ADVICE) {
            const int64_t bytes = end - at < ADVICE ? end - at : ADVICE;
            if (is_mapped) madvise((void *)(file->base + at), (size_t)bytes, MADV_WILLNEED);
            else posix_fadvise(reader.fd, at, bytes, POSIX_FADV_WILLNEED);
        }
    }
    if (reader.fd >= 0) close(reader.fd);
}
