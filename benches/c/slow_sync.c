/* Preloaded into a controller, this makes each sync 5 ms slower, as on a spinning disk. */
#define _GNU_SOURCE
#include <sys/syscall.h>
#include <unistd.h>

int fsync(int descriptor) {
    usleep(5000);
    return (int)syscall(SYS_fsync, descriptor);
}

int fdatasync(int descriptor) {
    usleep(5000);
    return (int)syscall(SYS_fdatasync, descriptor);
}
