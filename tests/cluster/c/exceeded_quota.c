/* Preloaded, it fails each positioned write with EDQUOT while the file over-quota exists. SQLite
 * makes all of its writes that way. */
#define _GNU_SOURCE
#include <errno.h>
#include <sys/syscall.h>
#include <unistd.h>

ssize_t pwrite64(int file, const void *bytes, size_t count, off64_t offset) {
    if (access("over-quota", F_OK) == 0) {
        errno = EDQUOT;
        return -1;
    }
    return syscall(SYS_pwrite64, file, bytes, count, offset);
}
