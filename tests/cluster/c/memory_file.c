/* memory_file memfd|shm|mapped MEBIBYTES SECONDS: holds a file in memory for a while. */
#define _GNU_SOURCE
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

int main(int argc, char **argv)
{
    if (argc != 4)
        return 2;
    size_t bytes = (size_t)atoi(argv[2]) << 20;
    int file = strcmp(argv[1], "shm") ? memfd_create("data", 0) : open("/dev/shm", O_TMPFILE | O_RDWR, 0600);
    if (file < 0 || posix_fallocate(file, 0, bytes))
        return 3;
    if (!strcmp(argv[1], "mapped"))
        memset(mmap(NULL, bytes, PROT_WRITE, MAP_SHARED, file, 0), 1, bytes);
    return sleep(atoi(argv[3]));
}
