/* Turns a bus error during one of our copies into a return value. */
#include <setjmp.h>
#include <signal.h>

#include "kernel.h"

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
     * off since. Either would loop for ever: by calling us back, or by mending nothing. */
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
void ladle_guard_install(void) {
    struct sigaction current, ours = {.sa_flags = SA_SIGINFO | SA_NODEFER | SA_ONSTACK};
    sigaction(SIGBUS, NULL, &current);
    if ((current.sa_flags & SA_SIGINFO) && current.sa_sigaction == on_bus_error) return;
    previous = current;
    ours.sa_sigaction = on_bus_error;
    sigemptyset(&ours.sa_mask);
    sigaction(SIGBUS, &ours, NULL);
}

const void *ladle_guarded(void (*work)(void *), void *argument) {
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
