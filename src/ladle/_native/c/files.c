/* A table of files: mapped on first use, holding no descriptor, and watched for changes.
 * There are no locks, so a table stays usable in a forked child. */
#include <errno.h>
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

#include "kernel.h"

#ifdef __APPLE__
#define st_mtim st_mtimespec
#endif

enum {
    MAX_MAPPINGS = 50000,   /* of all tables. Linux allows a process 65,530. */
    FEW_FILES = 8,           /* up to here, every read is followed by a sweep */
    CHECK_PERIOD = 100,    /* beyond, sweeps take one part in this many of the time */
    CHECK_BATCH = 128,       /* files that a thread takes at a time */
    BLOCK = 4096,
};

static _Atomic int64_t mappings;

static int64_t nanoseconds(struct timespec time) {
    return (int64_t)((uint64_t)time.tv_sec * 1000000000 + (uint64_t)time.tv_nsec);
}

int64_t ladle_now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return nanoseconds(time);
}

static int is_same(const ladle_file *file, const struct stat *found) {
    if (found->st_size != file->size) return 0;
    return file->check == CHECK_SIZE ||
           (nanoseconds(found->st_mtim) == file->mtime_ns && (int64_t)found->st_ino == file->inode);
}

static int fail(ladle_failure *failure, int64_t file, int error) {
    *failure = (ladle_failure){file, error};
    return -1;
}

/* O_NONBLOCK: a pipe that took the file's place must not hang us. */
int ladle_file_open(const ladle_file *file) {
    return open(file->path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
}

static int place_sentinel(ladle_file *file, int fd) {
    const int64_t page_start = (file->size - 1) & -(int64_t)sysconf(_SC_PAGESIZE);
    char block[BLOCK];
    file->sentinel = file->base + file->size - 1;
    file->sentinel_value = 0;
    for (int64_t end = file->size; end > page_start;) {
        const int64_t start = end - BLOCK > page_start ? end - BLOCK : page_start;
        if (pread(fd, block, (size_t)(end - start), start) != end - start) return 0;
        for (; end > start; end--) {
            if (!block[end - 1 - start]) continue;
            file->sentinel = file->base + end - 1;
            file->sentinel_value = block[end - 1 - start];
            return 1;
        }
    }
    return 1;
}

/* Whatever goes wrong, the file stays FILE_UNMAPPED, and the plain read that follows says why.
 * Over a limit it stays FILE_UNTRIED, since there may be room later. */
void ladle_file_map(ladle_files *table, ladle_file *file) {
    if (mappings >= MAX_MAPPINGS || table->mappings >= table->max_mappings) return;
    int untried = FILE_UNTRIED;
    if (!atomic_compare_exchange_strong(&file->state, &untried, FILE_UNMAPPED)) return;
    if (file->size == 0) return;
    const int fd = ladle_file_open(file);
    if (fd < 0) return;
    void *base = mmap(NULL, (size_t)file->size, PROT_READ, MAP_SHARED, fd, 0);
    if (base != MAP_FAILED) {
        struct stat found;
        file->base = base;
        if (place_sentinel(file, fd) && !fstat(fd, &found) && is_same(file, &found)) {
            mappings++;
            table->mappings++;
            table->was_read[file - table->files] = 1;
            file->state = FILE_MAPPED;
        } else {
            munmap(base, (size_t)file->size);
        }
    }
    close(fd);
}

void ladle_files_unmap(ladle_files *table) {
    for (ladle_file *file = table->files; file < table->files + table->count; file++) {
        if (file->state != FILE_MAPPED) continue;
        munmap((void *)file->base, (size_t)file->size);
        mappings--;
    }
}

int64_t ladle_file_at(const ladle_files *table, const void *address) {
    for (int64_t i = 0; i < table->count; i++) {
        const ladle_file *file = table->files + i;
        if (file->state >= FILE_MAPPED &&
            (uintptr_t)address - (uintptr_t)file->base < (uintptr_t)file->size)
            return i;
    }
    return FAILURE_BOUNDS;
}

/* The check comes after the reads, so that it vouches for them. */
static int close_reader(ladle_files *table, ladle_open_file *reader, ladle_failure *failure) {
    if (reader->fd < 0) return 0;
    struct stat found;
    const int error = fstat(reader->fd, &found) ? errno : 0;
    close(reader->fd);
    reader->fd = -1;
    if (error || !is_same(&table->files[reader->file], &found))
        return fail(failure, reader->file, error);
    if (!table->was_read[reader->file]) table->was_read[reader->file] = 1;
    return 0;
}

int ladle_file_read(ladle_files *table, int64_t file, int64_t offset, int64_t bytes, char *out,
                    ladle_open_file *reader, ladle_failure *failure) {
    if (reader->fd < 0 || reader->file != file) {
        if (close_reader(table, reader, failure)) return -1;
        *reader = (ladle_open_file){ladle_file_open(&table->files[file]), file};
        if (reader->fd < 0) return fail(failure, file, errno);
    }
    for (int64_t done = 0; done < bytes;) {
        const ssize_t got = pread(reader->fd, out + done, (size_t)(bytes - done), offset + done);
        if (got > 0) done += got;
        else if (got == 0 || errno != EINTR) return fail(failure, file, got ? errno : 0);
    }
    return 0;
}

typedef struct {
    const ladle_files *table;
    _Atomic int64_t next, checked, changed;
    int error;
} change_check;

static void *check_some(void *argument) {
    change_check *work = argument;
    const int64_t count = work->table->count;
    for (int64_t first; (first = atomic_fetch_add(&work->next, CHECK_BATCH)) < count;)
        for (int64_t i = first; i < count && i < first + CHECK_BATCH && work->changed < 0; i++) {
            const ladle_file *file = &work->table->files[i];
            if (!file->path || (!work->table->was_read[i] && file->check != CHECK_ALWAYS)) continue;
            struct stat found;
            const int error = stat(file->path, &found) ? errno : 0;
            int64_t none = -1;
            if (!error && is_same(file, &found)) work->checked++;
            else if (atomic_compare_exchange_strong(&work->changed, &none, i)) work->error = error;
        }
    return NULL;
}

/* Checks the files that have been read from, and those that are only watched. */
int ladle_check_unchanged(ladle_files *table, int force, ladle_failure *failure) {
    const int64_t start = ladle_now();
    if (!force && start < table->next_check_ns) return 0;
    change_check work = {table, 0, 0, -1, 0};
    /* A sweep is forced at each end of a pass, when the consumer waits and the workers are idle. */
    ladle_parallel(check_some, &work, force ? table->count / (4 * CHECK_BATCH) : 1);
    if (work.changed >= 0) {
        table->next_check_ns = 0;
        return fail(failure, work.changed, work.error);
    }
    if (table->count > FEW_FILES && work.checked)
        table->next_check_ns = start + (ladle_now() - start) * CHECK_PERIOD;
    return 0;
}

int ladle_files_finish(ladle_files *table, ladle_open_file *reader, int failed, ladle_failure *failure) {
    if (!failed) return close_reader(table, reader, failure) ? -1 : ladle_check_unchanged(table, 0, failure);
    if (reader->fd >= 0) close(reader->fd);
    return -1;
}
