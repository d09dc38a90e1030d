/* Preloaded, this library kills its process just before the $KILL_AT_STEP-th call that syncs,
 * renames, truncates or deletes a file. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/types.h>

static long steps_left;

__attribute__((constructor)) static void set_up(void)
{
    const char *step = getenv("KILL_AT_STEP");

    steps_left = step ? atol(step) : 0;
    /* Child processes, such as hooks and shepherds, are left alone. */
    unsetenv("KILL_AT_STEP");
}

#define STEP(name, parameters, arguments)                                                          \
    int name parameters                                                                            \
    {                                                                                              \
        int(*real) parameters = dlsym(RTLD_NEXT, #name);                                           \
        if (__atomic_sub_fetch(&steps_left, 1, __ATOMIC_SEQ_CST) == 0)                             \
            raise(SIGKILL);                                                                        \
        return real arguments;                                                                     \
    }

STEP(fsync, (int file), (file))
STEP(fdatasync, (int file), (file))
STEP(ftruncate, (int file, off_t length), (file, length))
STEP(ftruncate64, (int file, off64_t length), (file, length))
STEP(rename, (const char *from, const char *to), (from, to))
STEP(renameat, (int at, const char *from, int to_at, const char *to), (at, from, to_at, to))
STEP(unlink, (const char *path), (path))
STEP(unlinkat, (int at, const char *path, int flags), (at, path, flags))
STEP(rmdir, (const char *path), (path))
