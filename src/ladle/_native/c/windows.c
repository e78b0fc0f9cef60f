/* All of the kernel that depends on Windows. kernel.h describes each function. */
#ifdef _WIN32
#undef _WIN32_WINNT
#define _WIN32_WINNT 0x0A00
#define WIN32_LEAN_AND_MEAN
#include <errno.h>
#include <malloc.h>
#include <process.h>
#include <stdlib.h>
#include <windows.h>

#include "kernel.h"

enum { LONGEST_READ = 1 << 30 };
#define UNIX_EPOCH UINT64_C(116444736000000000) /* in a FILETIME's units of 100 ns */

/* Handles have 32 significant bits, so they serve as descriptors. */
static HANDLE handle_of(int fd) { return (HANDLE)(intptr_t)fd; }

static int last_errno(void) {
    switch (GetLastError()) {
    case ERROR_FILE_NOT_FOUND: case ERROR_PATH_NOT_FOUND: return ENOENT;
    case ERROR_ACCESS_DENIED: case ERROR_SHARING_VIOLATION: case ERROR_LOCK_VIOLATION: return EACCES;
    case ERROR_NOT_ENOUGH_MEMORY: case ERROR_OUTOFMEMORY: case ERROR_NO_SYSTEM_RESOURCES: return ENOMEM;
    case ERROR_TOO_MANY_OPEN_FILES: return EMFILE;
    default: return EIO;
    }
}

int64_t ladle_os_now(void) {
    LARGE_INTEGER ticks, rate;
    QueryPerformanceCounter(&ticks);
    QueryPerformanceFrequency(&rate);
    return (int64_t)((double)ticks.QuadPart * (1e9 / (double)rate.QuadPart));
}

int64_t ladle_os_page_size(void) { return 4096; }

/* Windows has no documented counter that tells a read from a disk from any other page fault. */
long ladle_os_disk_activity(void) { return 0; }

void *ladle_os_allocate(size_t alignment, size_t bytes) { return _aligned_malloc(bytes, alignment); }

void ladle_os_free(void *memory) { _aligned_free(memory); }

/* Python encodes paths as UTF-8. Others may go on writing, renaming and deleting the file. */
static int open_with(const char *path, DWORD access) {
    const int length = MultiByteToWideChar(CP_UTF8, 0, path, -1, NULL, 0);
    wchar_t *wide = length > 0 ? malloc((size_t)length * sizeof *wide) : NULL;
    if (!wide) return errno = ENOMEM, -1;
    MultiByteToWideChar(CP_UTF8, 0, path, -1, wide, length);
    const DWORD sharing = FILE_SHARE_READ | FILE_SHARE_WRITE | FILE_SHARE_DELETE;
    const HANDLE file = CreateFileW(wide, access, sharing, NULL, OPEN_EXISTING, 0, NULL);
    const int error = file == INVALID_HANDLE_VALUE ? last_errno() : 0;
    free(wide);
    return error ? (errno = error, -1) : (int)(intptr_t)file;
}

int ladle_os_open(const char *path) { return open_with(path, GENERIC_READ); }

void ladle_os_close(int fd) {
    if (fd >= 0) CloseHandle(handle_of(fd));
}

static int64_t joined(DWORD high, DWORD low) { return (int64_t)((uint64_t)high << 32 | low); }

int ladle_os_version(const char *path, int fd, ladle_version *version) {
    if (path && (fd = open_with(path, FILE_READ_ATTRIBUTES)) < 0) return errno;
    BY_HANDLE_FILE_INFORMATION found;
    const int error = GetFileInformationByHandle(handle_of(fd), &found) ? 0 : last_errno();
    if (!error) {
        const uint64_t written =
            (uint64_t)joined(found.ftLastWriteTime.dwHighDateTime, found.ftLastWriteTime.dwLowDateTime);
        int64_t inode = joined(found.nFileIndexHigh, found.nFileIndexLow);
        /* From 3.12, Python reports the 128-bit id, whose low half differs from this on ReFS. */
        FILE_ID_INFO id;
        if (inode != version->inode && GetFileInformationByHandleEx(handle_of(fd), FileIdInfo, &id, sizeof id))
            memcpy(&inode, &id.FileId, sizeof inode);
        *version = (ladle_version){joined(found.nFileSizeHigh, found.nFileSizeLow),
                                   (int64_t)((written - UNIX_EPOCH) * 100), inode};
    }
    if (path) ladle_os_close(fd);
    return error;
}

/* What Python reports as the inode and the ctime depends on its version. */
int ladle_os_read_head(const char *path, char *out, int64_t bytes, int64_t status[4]) {
    (void)path, (void)out, (void)bytes, (void)status;
    return ENOSYS;
}

int ladle_os_read(int fd, int64_t offset, int64_t bytes, char *out) {
    for (int64_t done = 0; done < bytes;) {
        OVERLAPPED at = {.Offset = (DWORD)(offset + done), .OffsetHigh = (DWORD)((offset + done) >> 32)};
        DWORD got = 0;
        const DWORD wanted = bytes - done < LONGEST_READ ? (DWORD)(bytes - done) : LONGEST_READ;
        if (!ReadFile(handle_of(fd), out + done, wanted, &got, &at))
            return GetLastError() == ERROR_HANDLE_EOF ? -1 : last_errno();
        if (!got) return -1;
        done += got;
    }
    return 0;
}

const char *ladle_os_map(int fd, int64_t offset, int64_t bytes) {
    const HANDLE section = CreateFileMappingW(handle_of(fd), NULL, PAGE_READONLY, 0, 0, NULL);
    if (!section) return NULL;
    const char *base = MapViewOfFile(section, FILE_MAP_READ, (DWORD)(offset >> 32), (DWORD)offset, (size_t)bytes);
    CloseHandle(section);
    return base;
}

void ladle_os_unmap(const char *base, int64_t bytes) { UnmapViewOfFile(base); }

int ladle_os_advise_mapping(const char *base, int64_t offset, int64_t bytes, int will_need) {
    if (!base) return 1;
    WIN32_MEMORY_RANGE_ENTRY range = {(void *)(base + offset), (size_t)bytes};
    if (will_need) PrefetchVirtualMemory(GetCurrentProcess(), 1, &range, 0);
    else VirtualUnlock(range.VirtualAddress, range.NumberOfBytes); /* leaves the working set */
    return 1;
}

void ladle_os_advise_file(int fd, int64_t offset, int64_t bytes, int will_need) {}

typedef struct {
    void *(*work)(void *);
    void *argument;
} task;

static unsigned __stdcall run_task(void *argument) {
    const task *one = argument;
    one->work(one->argument);
    return 0;
}

void ladle_os_parallel(void *(*work)(void *), void *argument, int64_t count) {
    HANDLE threads[MAX_THREADS];
    task one = {work, argument};
    int started = 0;
    while (started < MAX_THREADS - 1 && started < count - 1 &&
           (threads[started] = (HANDLE)_beginthreadex(NULL, 0, run_task, &one, 0, NULL)))
        started++;
    work(argument);
    while (started) {
        WaitForSingleObject(threads[--started], INFINITE);
        CloseHandle(threads[started]);
    }
}

static _Thread_local const CONTEXT *volatile jump_target;
static _Thread_local const void *volatile fault_address;

/* A mapped page that cannot be read, as when a network share has gone, is an in-page error. Wine
 * reports it as an access violation. */
static LONG CALLBACK on_exception(EXCEPTION_POINTERS *info) {
    const EXCEPTION_RECORD *record = info->ExceptionRecord;
    const DWORD code = record->ExceptionCode;
    if ((code != EXCEPTION_IN_PAGE_ERROR && code != EXCEPTION_ACCESS_VIOLATION) || !jump_target)
        return EXCEPTION_CONTINUE_SEARCH;
    const void *address = (const void *)record->ExceptionInformation[1];
    MEMORY_BASIC_INFORMATION region;
    if (!VirtualQuery(address, &region, sizeof region) || region.Type != MEM_MAPPED)
        return EXCEPTION_CONTINUE_SEARCH;
    fault_address = address;
    *info->ContextRecord = *jump_target;
    return EXCEPTION_CONTINUE_EXECUTION;
}

void ladle_os_guard_install(void) {
    static void *handler;
    if (!handler) handler = AddVectoredExceptionHandler(1, on_exception);
}

/* RtlCaptureContext returns a second time after a fault, so nothing local is used after `work`. */
__attribute__((noinline)) const void *ladle_os_guarded(void (*work)(void *), void *argument) {
    CONTEXT here;
    fault_address = NULL;
    jump_target = &here;
    RtlCaptureContext(&here);
    if (!fault_address) work(argument);
    jump_target = NULL;
    return fault_address;
}
#endif
