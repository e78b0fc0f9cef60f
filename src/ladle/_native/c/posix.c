/* All of the kernel that depends on POSIX. kernel.h describes each function. */
#ifndef _WIN32
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <setjmp.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

#include "kernel.h"

#ifdef __APPLE__
#define st_mtim st_mtimespec
#define st_ctim st_ctimespec
#endif
#ifndef RUSAGE_THREAD
#define RUSAGE_THREAD RUSAGE_SELF
#endif

enum { STACK = 256 << 10 };
enum { ADVICE = 128 << 10 }; /* Linux ignores advice beyond a device's read-ahead, by default this */

static int64_t nanoseconds(struct timespec time) {
    return (int64_t)((uint64_t)time.tv_sec * 1000000000 + (uint64_t)time.tv_nsec);
}

int64_t ladle_os_now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return nanoseconds(time);
}

int64_t ladle_os_page_size(void) { return sysconf(_SC_PAGESIZE); }

long ladle_os_disk_activity(void) {
    struct rusage usage;
    return getrusage(RUSAGE_THREAD, &usage) ? 0 : usage.ru_inblock + usage.ru_majflt;
}

void *ladle_os_allocate(size_t alignment, size_t bytes) {
    void *memory;
    return posix_memalign(&memory, alignment, bytes) ? NULL : memory;
}

void ladle_os_free(void *memory) { free(memory); }

/* O_NONBLOCK: a pipe that has replaced the file must not hang us. */
int ladle_os_open(const char *path) { return open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK); }

void ladle_os_close(int fd) {
    if (fd >= 0) close(fd);
}

int ladle_os_version(const char *path, int fd, ladle_version *version) {
    struct stat found;
    if (path ? stat(path, &found) : fstat(fd, &found)) return errno;
    *version = (ladle_version){found.st_size, nanoseconds(found.st_mtim), (int64_t)found.st_ino};
    return 0;
}

int ladle_os_read(int fd, int64_t offset, int64_t bytes, char *out) {
    for (int64_t done = 0; done < bytes;) {
        const ssize_t got = pread(fd, out + done, (size_t)(bytes - done), offset + done);
        if (got > 0) done += got;
        else if (got == 0 || errno != EINTR) return got ? errno : -1;
    }
    return 0;
}

int ladle_os_read_head(const char *path, char *out, int64_t bytes, int64_t status[4]) {
    struct stat found;
    const int fd = ladle_os_open(path);
    const int failed = fd < 0 || fstat(fd, &found) || !S_ISREG(found.st_mode) ||
                       ladle_os_read(fd, 0, found.st_size < bytes ? found.st_size : bytes, out);
    ladle_os_close(fd);
    if (failed) return -1;
    status[0] = found.st_size;
    status[1] = nanoseconds(found.st_mtim);
    status[2] = (int64_t)found.st_ino;
    status[3] = nanoseconds(found.st_ctim);
    return 0;
}

/* Not Python's mmap, which keeps a descriptor per mapping and dies if the file shrinks. */
const char *ladle_os_map(int fd, int64_t offset, int64_t bytes) {
    void *base = mmap(NULL, (size_t)bytes, PROT_READ, MAP_SHARED, fd, offset);
    return base == MAP_FAILED ? NULL : base;
}

void ladle_os_unmap(const char *base, int64_t bytes) { munmap((void *)base, (size_t)bytes); }

#ifdef __APPLE__
/* Here MADV_WILLNEED waits for the disk, and nothing evicts a file's pages. */
int ladle_os_advise_mapping(const char *base, int64_t offset, int64_t bytes, int will_need) {
    return !will_need;
}

void ladle_os_advise_file(int fd, int64_t offset, int64_t bytes, int will_need) {
    for (int64_t at = 0; at < bytes; at += ADVICE) {
        struct radvisory range = {offset + at, (int)(bytes - at < ADVICE ? bytes - at : ADVICE)};
        fcntl(fd, F_RDADVISE, &range);
    }
}
#else
int ladle_os_advise_mapping(const char *base, int64_t offset, int64_t bytes, int will_need) {
    if (!base) return 0;
    const int64_t first = offset & -ladle_os_page_size(), end = offset + bytes;
    if (!will_need) madvise((void *)(base + first), (size_t)(end - first), MADV_DONTNEED);
    for (int64_t at = first; will_need && at < end; at += ADVICE)
        madvise((void *)(base + at), (size_t)(end - at < ADVICE ? end - at : ADVICE), MADV_WILLNEED);
    return will_need;
}

void ladle_os_advise_file(int fd, int64_t offset, int64_t bytes, int will_need) {
    const int64_t first = offset & -ladle_os_page_size(), end = offset + bytes;
    /* A page stays if it is partly outside, or if another process maps it. */
    if (!will_need) posix_fadvise(fd, offset, bytes, POSIX_FADV_DONTNEED);
    for (int64_t at = first; will_need && at < end; at += ADVICE)
        posix_fadvise(fd, at, end - at < ADVICE ? end - at : ADVICE, POSIX_FADV_WILLNEED);
}
#endif

void ladle_os_parallel(void *(*work)(void *), void *argument, int64_t count) {
    pthread_t threads[MAX_THREADS];
    pthread_attr_t small;
    int started = 0;
    if (count > 1 && !pthread_attr_init(&small)) {
        pthread_attr_setstacksize(&small, STACK);
        while (started < MAX_THREADS - 1 && started < count - 1 &&
               !pthread_create(threads + started, &small, work, argument))
            started++;
        pthread_attr_destroy(&small);
    }
    work(argument);
    while (started) pthread_join(threads[--started], NULL);
}

static _Thread_local sigjmp_buf *volatile jump_target;
static _Thread_local const void *volatile fault_address;
static _Thread_local volatile int forwarding;
static struct sigaction previous;

static void die(void) {
    signal(SIGBUS, SIG_DFL);
    raise(SIGBUS);
}

static void on_bus_error(int number, siginfo_t *info, void *context) {
    const int is_fault = info->si_code > 0; /* not sent by kill or raise */
    if (is_fault && jump_target) {
        fault_address = info->si_addr;
        siglongjmp(*jump_target, 1);
    }
    /* The previous handler may have had ours as its own previous one, or may have been switched
     * off since. Either would loop for ever: by calling us back, or by fixing nothing. */
    if (forwarding || (is_fault && fault_address == info->si_addr) || previous.sa_handler == SIG_DFL) {
        die();
        return;
    }
    fault_address = is_fault ? info->si_addr : NULL;
    forwarding = 1;
    if (previous.sa_flags & SA_SIGINFO) previous.sa_sigaction(number, info, context);
    else if (previous.sa_handler != SIG_IGN) previous.sa_handler(number);
    forwarding = 0;
}

/* faulthandler and DataLoader workers install handlers whenever they like, so each read checks. */
void ladle_os_guard_install(void) {
    struct sigaction current, ours = {.sa_flags = SA_SIGINFO | SA_NODEFER | SA_ONSTACK};
    sigaction(SIGBUS, NULL, &current);
    if ((current.sa_flags & SA_SIGINFO) && current.sa_sigaction == on_bus_error) return;
    previous = current;
    ours.sa_sigaction = on_bus_error;
    sigemptyset(&ours.sa_mask);
    sigaction(SIGBUS, &ours, NULL);
}

const void *ladle_os_guarded(void (*work)(void *), void *argument) {
    sigjmp_buf here;
    fault_address = NULL;
    /* SA_NODEFER leaves the signal mask alone, so it need not be saved. */
    if (!sigsetjmp(here, 0)) {
        jump_target = &here;
        work(argument);
    }
    jump_target = NULL;
    const void *address = fault_address;
    fault_address = NULL;
    return address;
}
#endif
