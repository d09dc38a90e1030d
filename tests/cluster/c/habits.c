/* Things that jobs do and that a shell cannot. The first argument chooses one. */
#define _GNU_SOURCE
#include <fcntl.h>
#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <sys/xattr.h>
#include <unistd.h>

enum { UNSUPPORTED = 77 };

/* Holds 40 MiB, and lends it to a child of vfork for a second. */
static int lend(void)
{
    enum { BYTES = 40 << 20 };
    char *volatile memory = malloc(BYTES);

    memset(memory, 1, BYTES);
    if (vfork() == 0) {
        sleep(1);
        _exit(0);
    }
    return wait(NULL) < 0;
}

/* Reads all of a file through a mapping, and keeps the mapping for a second. */
static int map(const char *path)
{
    int file = open(path, O_RDONLY);
    off_t size = lseek(file, 0, SEEK_END);
    volatile char *bytes = mmap(NULL, (size_t)size, PROT_READ, MAP_SHARED, file, 0);

    for (off_t at = 0; at < size; at += 4096)
        (void)bytes[at];
    return (int)sleep(1);
}

/* Gives a folder a default ACL that opens new files to everybody. */
static int open_up(const char *folder)
{
    struct entry { uint16_t tag, rights; uint32_t id; };
    struct { uint32_t version; struct entry entries[3]; } acl = {
        2, {{0x01, 7, UINT32_MAX}, {0x04, 7, UINT32_MAX}, {0x20, 7, UINT32_MAX}}};

    return setxattr(folder, "system.posix_acl_default", &acl, sizeof acl, 0) ? UNSUPPORTED : 0;
}

/* Forks and exits for as long as the file exists. Whichever process is alive has the file locked. */
static int hop(const char *path, int changes_session)
{
    if (flock(open(path, O_RDONLY), LOCK_EX) != 0 || puts("hopping") < 0 || fflush(stdout) != 0)
        return 1;
    setsid();
    while (access(path, F_OK) == 0 && fork() <= 0)
        if (changes_session)
            setsid();
    _exit(0);
}

/* Prints each USR1 and TERM, until two seconds after the first TERM. */
static int listen_for_signals(void)
{
    struct timespec patience = {600, 0};
    sigset_t wanted;
    int number;

    sigemptyset(&wanted);
    sigaddset(&wanted, SIGUSR1);
    sigaddset(&wanted, SIGTERM);
    sigprocmask(SIG_BLOCK, &wanted, NULL);
    setbuf(stdout, NULL);
    printf("ready\n");
    while ((number = sigtimedwait(&wanted, NULL, &patience)) > 0) {
        printf(number == SIGTERM ? "TERM\n" : "USR1\n");
        if (number == SIGTERM)
            patience.tv_sec = 2;
    }
    return 0;
}

int main(int count, char **words)
{
    const char *habit = count > 1 ? words[1] : "", *path = count > 2 ? words[2] : "";

    if (!strcmp(habit, "lend"))
        return lend();
    if (!strcmp(habit, "map"))
        return map(path);
    if (!strcmp(habit, "open-up"))
        return open_up(path);
    if (!strcmp(habit, "hop") || !strcmp(habit, "hop-sessions"))
        return hop(path, habit[3] != 0);
    if (!strcmp(habit, "listen"))
        return listen_for_signals();
    return 2;
}
