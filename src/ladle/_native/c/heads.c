/* Reads the first bytes of many files. Threads keep a cold disk or a file server busy. */
#include <errno.h>

#include "kernel.h"

enum { FILES_PER_THREAD = 32 };

typedef struct {
    const char *const *paths;
    int64_t count, head_bytes;
    char *heads;
    int64_t *status;
    _Atomic int64_t next;
    _Atomic int is_unsupported;
} job;

static void *read_some(void *argument) {
    job *work = argument;
    for (int64_t i; (i = work->next++) < work->count;) {
        const int error = ladle_os_read_head(work->paths[i], work->heads + i * work->head_bytes,
                                             work->head_bytes, work->status + 4 * i);
        if (error) work->status[4 * i] = -1;
        if (error == ENOSYS) work->is_unsupported = 1;
    }
    return NULL;
}

int ladle_read_heads(const char *const *paths, int64_t count, char *heads, int64_t head_bytes,
                     int64_t *status) {
    job work = {.paths = paths, .count = count, .head_bytes = head_bytes, .heads = heads, .status = status};
    ladle_os_parallel(read_some, &work, count / FILES_PER_THREAD);
    return !work.is_unsupported;
}
