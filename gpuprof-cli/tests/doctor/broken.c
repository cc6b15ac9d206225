/* A library that crashes or hangs whoever loads it. */
#include <signal.h>
#include <stdio.h>
#include <unistd.h>

__attribute__((constructor)) static void misbehave(void) {
    fputs("\033[2Jgoodbye\n", stderr);
#ifdef HANG
    signal(SIGTERM, SIG_IGN);
    for (;;) pause();
#else
    *(volatile int *)0 = 0;
#endif
}
