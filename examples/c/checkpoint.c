/*
 * A job that saves its progress when asked to, and resumes from it in its next attempt. It sums
 * the numbers up to its argument, slowly.
 *
 *     id=$(xcectl submit --checkpoint-signal USR1 --checkpoint-every 1s -- ./checkpoint 500)
 *     sleep 3; xcectl requeue $id; xcectl logs -f $id
 */
#define _POSIX_C_SOURCE 200809L

#include <fcntl.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#include <xce.h>

struct progress {
    long step;
    long sum;
};

static volatile sig_atomic_t checkpoint_wanted;

static void want_checkpoint(int signal_number)
{
    (void)signal_number;
    checkpoint_wanted = 1;
}

static void fail(const char *what)
{
    perror(what);
    exit(1);
}

static struct progress load(void)
{
    struct progress progress = {0, 0};
    FILE *file = fopen("progress", "r");

    if (file != NULL) {
        if (fscanf(file, "%ld %ld", &progress.step, &progress.sum) != 2)
            fail("progress");
        fclose(file);
    }
    return progress;
}

/* By renaming, so that being killed halfway leaves the checkpoint before it intact. */
static void save(struct progress progress)
{
    int file = open("progress.new", O_WRONLY | O_CREAT | O_TRUNC, 0666);

    if (file < 0 || dprintf(file, "%ld %ld\n", progress.step, progress.sum) < 0 ||
        fsync(file) != 0 || close(file) != 0 || rename("progress.new", "progress") != 0)
        fail("progress.new");
}

int main(int argc, char **argv)
{
    const struct timespec one_step = {0, 10 * 1000 * 1000};
    const char *folder = getenv("XCE_CHECKPOINT_DIR");
    long steps = argc > 1 ? atol(argv[1]) : 500;
    struct sigaction action;
    struct progress progress;
    xce_client *client;

    memset(&action, 0, sizeof action);
    action.sa_handler = want_checkpoint;
    sigaction(SIGUSR1, &action, NULL);

    if (folder == NULL) {
        fprintf(stderr, "checkpoint: submit this as a job, with --checkpoint-signal USR1\n");
        return 2;
    }
    if (chdir(folder) != 0)
        fail(folder);
    /* Inside a job, the default credential is the job's own. */
    if (xce_connect(NULL, &client) != XCE_OK) {
        fprintf(stderr, "checkpoint: %s\n", xce_last_error());
        return 1;
    }

    progress = load();
    printf("starting at step %ld\n", progress.step);
    fflush(stdout);
    while (progress.step < steps) {
        nanosleep(&one_step, NULL);
        progress.sum += ++progress.step;
        if (checkpoint_wanted) {
            checkpoint_wanted = 0;
            save(progress);
            /* The work is safe whether or not the controller hears of it. */
            if (xce_checkpoint_done(client) != XCE_OK)
                fprintf(stderr, "checkpoint: %s\n", xce_last_error());
        }
    }
    printf("the sum is %ld\n", progress.sum);
    xce_disconnect(client);
    return 0;
}
