/* Tells a copy that it is waiting for a disk, one page at a time. */
#define _GNU_SOURCE
#include <sys/resource.h>

#include "kernel.h"

#ifndef RUSAGE_THREAD
#define RUSAGE_THREAD RUSAGE_SELF
#endif

enum { SLOW_NS = 300000 }; /* only after so long between two looks is the system asked */

static long disk_activity(void) {
    struct rusage usage;
    return getrusage(RUSAGE_THREAD, &usage) ? 0 : usage.ru_inblock + usage.ru_majflt;
}

ladle_watch ladle_watch_start(int wary) {
    return wary ? (ladle_watch){1, disk_activity(), ladle_now()} : (ladle_watch){0, 0, 0};
}

int ladle_watch_look(ladle_watch *watch, ladle_fault *fault) {
    if (!watch->wary) return 0;
    const int64_t before = watch->looked_ns;
    watch->looked_ns = ladle_now();
    if (watch->looked_ns - before < SLOW_NS || disk_activity() == watch->disk_activity)
        return 0;
    *fault = (ladle_fault){FAULT_COLD, 0};
    return -1;
}
