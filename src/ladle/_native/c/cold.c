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

ladle_cold_detector ladle_cold_detector_start(int detect_cold) {
    return detect_cold ? (ladle_cold_detector){1, disk_activity(), ladle_now()} : (ladle_cold_detector){0, 0, 0};
}

int ladle_check_cold(ladle_cold_detector *detector, ladle_failure *failure) {
    if (!detector->detect_cold) return 0;
    const int64_t before = detector->checked_ns;
    detector->checked_ns = ladle_now();
    if (detector->checked_ns - before < SLOW_NS || disk_activity() == detector->disk_activity)
        return 0;
    *failure = (ladle_failure){FAILURE_COLD, 0};
    return -1;
}
