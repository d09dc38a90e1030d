/* Preloaded, it moves the wall clock by the size of $STEP_FILE, less a day, in seconds. */
#define _GNU_SOURCE
#include <stdlib.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

int clock_gettime(clockid_t clock, struct timespec *now)
{
    const char *path = getenv("STEP_FILE");
    struct stat step;

    if (syscall(SYS_clock_gettime, clock, now) != 0)
        return -1;
    if (clock == CLOCK_REALTIME && path && stat(path, &step) == 0)
        now->tv_sec += step.st_size - 86400;
    return 0;
}
