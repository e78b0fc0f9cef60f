/* Brings files into the page cache in huge pages, where the system has them. That costs a tenth of
 * the processor time of small ones, and rows are then copied from them faster. Linux reads a huge
 * page only for a fault, which waits, so several threads take the faults. */
#define _GNU_SOURCE
#include <sys/mman.h>
#include <unistd.h>

#include "kernel.h"

#ifdef __linux__
#ifndef MADV_POPULATE_READ
#define MADV_POPULATE_READ 22 /* a system older than 5.14 refuses it, and nothing is loaded */
#endif

typedef struct {
    const ladle_files *table;
    const ladle_range *extents;
    int64_t count;
    _Atomic int64_t next;
} job;

static void *load_some(void *argument) {
    job *work = argument;
    for (int64_t i; (i = work->next++) < work->count;) {
        const ladle_range *extent = work->extents + i;
        const ladle_file *file = work->table->files + extent->file;
        const int fd = ladle_range_is_inside(work->table, extent) && file->state == FILE_MAPPED
                           ? ladle_file_open(file) : -1;
        if (fd < 0) continue;
        const size_t bytes = (size_t)extent->bytes;
        void *start = mmap(NULL, bytes, PROT_READ, MAP_SHARED, fd, extent->offset);
        close(fd);
        if (start == MAP_FAILED) continue;
        if (!madvise(start, bytes, MADV_HUGEPAGE) && !madvise(start, bytes, MADV_RANDOM))
            madvise(start, 1, MADV_POPULATE_READ);
        munmap(start, bytes);
    }
    return NULL;
}

void ladle_load_huge_pages(ladle_files *table, const ladle_range *extents, int64_t count) {
    job work = {table, extents, count, 0};
    for (const ladle_range *one = extents; one < extents + count; one++)
        if (ladle_range_is_inside(table, one)) ladle_file_map(table, table->files + one->file);
    ladle_parallel(load_some, &work, count);
}

#else
void ladle_load_huge_pages(ladle_files *table, const ladle_range *extents, int64_t count) {}
#endif
