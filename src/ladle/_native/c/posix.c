/* All of the kernel that depends on the operating system. kernel.h describes each function. */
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
#ifdef __linux__
#include <linux/aio_abi.h>
#include <sys/syscall.h>
#endif

#include "kernel.h"

#ifdef __APPLE__
#define st_mtim st_mtimespec
#define posix_fadvise(...) (void)0
#endif
#ifndef RUSAGE_THREAD
#define RUSAGE_THREAD RUSAGE_SELF
#endif
#ifndef MADV_POPULATE_READ
#define MADV_POPULATE_READ 22 /* Linux before 5.14 refuses it, and nothing is loaded */
#endif

enum { MAX_THREADS = 8, STACK = 256 << 10 };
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

/* Not Python's mmap, which keeps a descriptor per mapping and dies if the file shrinks. */
const char *ladle_os_map(int fd, int64_t offset, int64_t bytes) {
    void *base = mmap(NULL, (size_t)bytes, PROT_READ, MAP_SHARED, fd, offset);
    return base == MAP_FAILED ? NULL : base;
}

void ladle_os_unmap(const char *base, int64_t bytes) { munmap((void *)base, (size_t)bytes); }

void ladle_os_advise(const char *base, int fd, int64_t offset, int64_t bytes, int will_need) {
    const int64_t first = offset & -ladle_os_page_size(), end = offset + bytes;
    if (!will_need) { /* a page stays if it is partly outside, or if another process maps it */
        if (base) madvise((void *)(base + first), (size_t)(end - first), MADV_DONTNEED);
        posix_fadvise(fd, offset, bytes, POSIX_FADV_DONTNEED);
    }
    for (int64_t at = first; will_need && at < end; at += ADVICE) {
        const int64_t some = end - at < ADVICE ? end - at : ADVICE;
        if (base) madvise((void *)(base + at), (size_t)some, MADV_WILLNEED);
        else posix_fadvise(fd, at, some, POSIX_FADV_WILLNEED);
    }
}

void ladle_os_load_huge_page(int fd, int64_t offset, int64_t bytes) {
#ifdef __linux__
    void *start = (void *)ladle_os_map(fd, offset, bytes);
    if (!start) return;
    if (!madvise(start, (size_t)bytes, MADV_HUGEPAGE) && !madvise(start, (size_t)bytes, MADV_RANDOM))
        madvise(start, 1, MADV_POPULATE_READ);
    ladle_os_unmap(start, bytes);
#endif
}

#ifdef __linux__
/* Linux's own asynchronous reads need no threads, and containers allow them, unlike io_uring. */
enum { QUEUE_DEPTH = 256, SUBMIT_READS = 32, IDLE_QUEUES = 64 };

struct ladle_queue {
    aio_context_t context;
    pid_t process;
    int added, in_flight, error;
    struct iocb reads[SUBMIT_READS];
};

/* They are reused, since destroying a context takes tens of milliseconds. */
static ladle_queue *_Atomic idle_queues[IDLE_QUEUES];

ladle_queue *ladle_os_queue_open(void) {
    ladle_queue *queue = NULL;
    for (int i = 0; !queue && i < IDLE_QUEUES; i++) queue = atomic_exchange(idle_queues + i, NULL);
    if (queue && queue->process == getpid()) return queue;
    free(queue); /* a forked child does not inherit the context */
    if (!(queue = calloc(1, sizeof *queue))) return NULL;
    queue->process = getpid();
    if (!syscall(SYS_io_setup, QUEUE_DEPTH, &queue->context)) return queue;
    free(queue);
    return NULL;
}

int ladle_os_open_direct(const char *path) {
    return open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK | O_DIRECT);
}

static void wait_until(ladle_queue *queue, int in_flight) {
    struct io_event done[QUEUE_DEPTH];
    while (queue->in_flight > in_flight) {
        const long least = queue->in_flight - in_flight;
        const long count = syscall(SYS_io_getevents, queue->context, least, QUEUE_DEPTH, done, NULL);
        if (count < 0 && errno != EINTR) { /* destroying the context waits for its reads too */
            queue->error = errno;
            syscall(SYS_io_destroy, queue->context);
            queue->process = queue->in_flight = 0;
        }
        for (long i = 0; i < count; i++, queue->in_flight--)
            if (done[i].res < (int64_t)done[i].data) queue->error = done[i].res < 0 ? (int)-done[i].res : EIO;
    }
}

void ladle_os_queue_submit(ladle_queue *queue) {
    struct iocb *reads[SUBMIT_READS];
    for (int i = 0; i < queue->added; i++) reads[i] = queue->reads + i;
    wait_until(queue, QUEUE_DEPTH - queue->added);
    for (long at = 0, count; at < queue->added && !queue->error; at += count) {
        count = syscall(SYS_io_submit, queue->context, queue->added - at, reads + at);
        if (count > 0) queue->in_flight += (int)count;
        else queue->error = count ? errno : EAGAIN;
    }
    queue->added = 0;
}

void ladle_os_queue_read(ladle_queue *queue, int fd, int64_t offset, int64_t bytes, int64_t least,
                         char *out) {
    queue->reads[queue->added++] = (struct iocb){
        .aio_data = (uint64_t)least, .aio_lio_opcode = IOCB_CMD_PREAD, .aio_fildes = (uint32_t)fd,
        .aio_buf = (uintptr_t)out, .aio_nbytes = (uint64_t)bytes, .aio_offset = offset,
    };
    if (queue->added == SUBMIT_READS) ladle_os_queue_submit(queue);
}

int ladle_os_queue_close(ladle_queue *queue) {
    ladle_os_queue_submit(queue);
    wait_until(queue, 0);
    const int error = queue->error;
    queue->error = 0;
    for (int i = 0; queue && i < IDLE_QUEUES; i++) queue = atomic_exchange(idle_queues + i, queue);
    if (queue) syscall(SYS_io_destroy, queue->context);
    free(queue);
    return error;
}
#else
ladle_queue *ladle_os_queue_open(void) { return NULL; }
int ladle_os_open_direct(const char *path) { return ladle_os_open(path); }
void ladle_os_queue_read(ladle_queue *queue, int fd, int64_t offset, int64_t bytes, int64_t least,
                         char *out) {}
void ladle_os_queue_submit(ladle_queue *queue) {}
int ladle_os_queue_close(ladle_queue *queue) { return ENOSYS; }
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
