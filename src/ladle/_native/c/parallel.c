/* Shares work that waits for the system among a few short-lived threads. */
#include <pthread.h>

#include "kernel.h"

enum { MAX_THREADS = 8, STACK = 256 << 10 };

void ladle_parallel(void *(*work)(void *), void *argument, int64_t count) {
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
