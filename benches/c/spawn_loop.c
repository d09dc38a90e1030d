/* spawn_loop TASKS THREADS: spawns and reaps /bin/true on several threads, as fast as it can. */
#include <pthread.h>
#include <spawn.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <sys/wait.h>

extern char **environ;
static atomic_long left;

static void *spawn_all(void *unused) {
    char *words[] = {"/bin/true", NULL};
    while (left-- > 0) {
        pid_t pid;
        int status;
        if (posix_spawn(&pid, *words, NULL, NULL, words, environ) || waitpid(pid, &status, 0) < 0 || status)
            exit(1);
    }
    return unused;
}

int main(int count, char **words) {
    pthread_t threads[256];
    int wanted = count == 3 ? atoi(words[2]) : 0;
    if (wanted < 1 || wanted > 256) return 2;
    left = atol(words[1]);
    for (int each = 0; each < wanted; each++)
        if (pthread_create(&threads[each], NULL, spawn_all, NULL)) return 1;
    for (int each = 0; each < wanted; each++) pthread_join(threads[each], NULL);
    return 0;
}
