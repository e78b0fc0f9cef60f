/* A table of files: mapped on first use, holding no descriptor, and watched for changes.
 * There are no locks, so a table stays usable in a forked child. */
#include <errno.h>

#include "kernel.h"

enum {
    MAX_MAPPINGS = 50000,   /* of all tables. Linux allows a process 65,530. */
    FEW_FILES = 8,           /* up to here, every read is followed by a check for changes */
    CHECK_PERIOD = 100,    /* with more files, checks take 1% of the time */
    CHECK_BATCH = 128,       /* files that a thread takes at a time */
    BLOCK = 4096,
    SLOW_NS = 300000, /* the system is asked for disk activity only after a copy this slow */
};

static _Atomic int64_t mappings;

/* Returns 0, errno, or -1 if the file has changed. */
static int check_version(const ladle_file *file, int fd) {
    ladle_version then = file->version, now = then;
    const int error = ladle_os_version(fd < 0 ? file->path : NULL, fd, &now);
    if (error || now.size != then.size) return error ? error : -1;
    return -(file->check != CHECK_SIZE && (now.mtime_ns != then.mtime_ns || now.inode != then.inode));
}

static int fail(ladle_failure *failure, int64_t file, int error) {
    *failure = (ladle_failure){file, error < 0 ? 0 : error};
    return -1;
}

static int place_sentinel(ladle_file *file, int fd) {
    const int64_t page_start = (file->version.size - 1) & -ladle_os_page_size();
    char block[BLOCK];
    file->sentinel = file->base + file->version.size - 1;
    file->sentinel_value = 0;
    for (int64_t end = file->version.size; end > page_start;) {
        const int64_t start = end - BLOCK > page_start ? end - BLOCK : page_start;
        if (ladle_os_read(fd, start, end - start, block)) return 0;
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
    if (file->version.size == 0) return;
    const int fd = ladle_os_open(file->path);
    if (fd >= 0 && (file->base = ladle_os_map(fd, 0, file->version.size))) {
        if (place_sentinel(file, fd) && !check_version(file, fd)) {
            mappings++;
            table->mappings++;
            table->was_read[file - table->files] = 1;
            file->state = FILE_MAPPED;
        } else {
            ladle_os_unmap(file->base, file->version.size);
        }
    }
    ladle_os_close(fd);
}

void ladle_files_unmap(ladle_files *table) {
    for (ladle_file *file = table->files; file < table->files + table->count; file++) {
        if (file->state != FILE_MAPPED) continue;
        ladle_os_unmap(file->base, file->version.size);
        mappings--;
    }
}

int64_t ladle_file_at(const ladle_files *table, const void *address) {
    for (int64_t i = 0; i < table->count; i++) {
        const ladle_file *file = table->files + i;
        if (file->state >= FILE_MAPPED &&
            (uintptr_t)address - (uintptr_t)file->base < (uintptr_t)file->version.size)
            return i;
    }
    return FAILURE_BOUNDS;
}

/* The check comes after the reads, so that it vouches for them. */
static int close_reader(ladle_files *table, ladle_open_file *reader, ladle_failure *failure) {
    if (reader->fd < 0) return 0;
    const int error = check_version(table->files + reader->file, reader->fd);
    ladle_os_close(reader->fd);
    reader->fd = -1;
    if (error) return fail(failure, reader->file, error);
    if (!table->was_read[reader->file]) table->was_read[reader->file] = 1;
    return 0;
}

int ladle_file_read(ladle_files *table, int64_t file, int64_t offset, int64_t bytes, char *out,
                    ladle_open_file *reader, ladle_failure *failure) {
    if (reader->fd < 0 || reader->file != file) {
        if (close_reader(table, reader, failure)) return -1;
        *reader = (ladle_open_file){ladle_os_open(table->files[file].path), file};
        if (reader->fd < 0) return fail(failure, file, errno);
    }
    const int error = ladle_os_read(reader->fd, offset, bytes, out);
    return error ? fail(failure, file, error) : 0;
}

int ladle_file_open_direct(ladle_files *table, int64_t file, ladle_open_file *reader,
                           ladle_failure *failure) {
    if (close_reader(table, reader, failure)) return -1;
    *reader = (ladle_open_file){ladle_os_open_direct(table->files[file].path), file};
    return reader->fd < 0 ? fail(failure, file, errno) : 0;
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
            const int error = check_version(file, -1);
            int64_t none = -1;
            if (!error) work->checked++;
            else if (atomic_compare_exchange_strong(&work->changed, &none, i)) work->error = error;
        }
    return NULL;
}

/* Checks the files that have been read from, and those that are only watched. */
int ladle_check_unchanged(ladle_files *table, int force, ladle_failure *failure) {
    const int64_t start = ladle_os_now();
    if (!force && start < table->next_check_ns) return 0;
    change_check work = {table, 0, 0, -1, 0};
    /* A check is forced at each end of a pass, when the consumer waits and the workers are idle. */
    ladle_os_parallel(check_some, &work, force ? table->count / (4 * CHECK_BATCH) : 1);
    if (work.changed >= 0) {
        table->next_check_ns = 0;
        return fail(failure, work.changed, work.error);
    }
    if (table->count > FEW_FILES && work.checked)
        table->next_check_ns = start + (ladle_os_now() - start) * CHECK_PERIOD;
    return 0;
}

int ladle_files_finish(ladle_files *table, ladle_open_file *reader, int failed, ladle_failure *failure) {
    if (!failed) return close_reader(table, reader, failure) ? -1 : ladle_check_unchanged(table, 0, failure);
    ladle_os_close(reader->fd);
    return -1;
}

ladle_cold_detector ladle_cold_detector_start(int is_on) {
    if (!is_on) return (ladle_cold_detector){0, 0, 0};
    return (ladle_cold_detector){1, ladle_os_disk_activity(), ladle_os_now()};
}

int ladle_check_cold(ladle_cold_detector *detector, ladle_failure *failure) {
    if (!detector->is_on) return 0;
    const int64_t before = detector->checked_ns;
    detector->checked_ns = ladle_os_now();
    if (detector->checked_ns - before < SLOW_NS) return 0;
    return ladle_os_disk_activity() == detector->disk_activity ? 0 : fail(failure, FAILURE_COLD, 0);
}
