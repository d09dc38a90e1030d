/* Preloaded, it fails each look-up of a user by name while the file `outage` exists. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <pwd.h>
#include <unistd.h>

int getpwnam_r(const char *name, struct passwd *entry, char *buffer, size_t size,
               struct passwd **found)
{
    __typeof__(&getpwnam_r) real = dlsym(RTLD_NEXT, "getpwnam_r");

    if (access("outage", F_OK) != 0)
        return real(name, entry, buffer, size, found);
    *found = NULL;
    return errno = EIO;
}
