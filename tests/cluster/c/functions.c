/* Function tasks that do what the tests need, mischief included. */
#define _POSIX_C_SOURCE 200809L
#include <fcntl.h>
#include <inttypes.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

#include <xce_function.h>

xce_function echo, complain, whoami, tally, overflow, leave, hog, daemonise, meddle;
xce_function occupy_gpu, break_gpu;

static void nap(void)
{
    struct timespec moment = {0, 10000000};
    nanosleep(&moment, NULL);
}

int echo(xce_call *call)
{
    call->output_length = call->input_length;
    if (call->input_length <= call->output_capacity)
        memcpy(call->output, call->input, call->input_length);
    return 0;
}

int both(xce_call *call)
{
    call->output_length = sprintf(call->output, "%s %s", call->shared_input, call->input);
    return 0;
}

int complain(xce_call *call)
{
    return echo(call) + 3;
}

int whoami(xce_call *call)
{
    printf("printed by job %s\n", getenv("XCE_JOB_ID"));
    call->output_length = (size_t)sprintf(call->output, "%d %d %" PRIu64 " %" PRId64 " %" PRIu32,
                                          (int)getpid(), (int)getuid(), call->job_id, call->index,
                                          call->attempt);
    return 0;
}

/* Whether the input has the word, such as `crash=7;`, for this call's index. */
static int asks(const xce_call *call, const char *what)
{
    char word[64];
    sprintf(word, "%s=%" PRId64 ";", what, call->index);
    return strstr(call->input, word) != NULL;
}

/* Adds its index to the file `ran`, and returns it. */
int tally(xce_call *call)
{
    static int ran = -1;

    if (ran < 0)
        ran = open("ran", O_WRONLY | O_CREAT | O_APPEND, 0666);
    call->output_length = (size_t)sprintf(call->output, "%" PRId64 "\n", call->index);
    if (write(ran, call->output, call->output_length) < 0)
        return 1;
    if (asks(call, "crash"))
        raise(SIGSEGV);
    while (asks(call, "hang") && access("go", F_OK) != 0)
        nap();
    return asks(call, "fail") ? 3 : 0;
}

int overflow(xce_call *call)
{
    call->output_length = call->output_capacity + 1;
    return 0;
}

int leave(xce_call *call)
{
    exit(atoi(call->input));
}

int hog(xce_call *call)
{
    enum { BYTES = 200 << 20 };
    char *memory = malloc(BYTES);

    if (memory)
        memset(memory, (int)call->attempt, BYTES);
    while (memory && memory[0])
        nap();
    return 1;
}

/* Leaves a process behind, and returns its id. */
int daemonise(xce_call *call)
{
    pid_t child = fork();

    if (child == 0 && setsid() > 0)
        for (;;)
            pause();
    call->output_length = (size_t)sprintf(call->output, "%d", (int)child);
    return child < 0;
}

/* Returns what it finds of its process's state, and then changes that state. */
int meddle(xce_call *call)
{
    static int calls;

    call->output_length = (size_t)sprintf(call->output, "%d %d %d %d", calls++, umask(0777) == 0777,
                                          getenv("MEDDLED") != NULL, access("libf.so", F_OK) != 0);
    return setenv("MEDDLED", "1", 1) || chdir("/");
}

/* Puts memory on device 0 of gpu_driver.c, where it stays for as long as the process does. */
int occupy_gpu(xce_call *call)
{
    char path[64];
    FILE *file;

    sprintf(path, "driver/0/use.%d", (int)getpid());
    file = fopen(path, "w");
    call->output_length = (size_t)sprintf(call->output, "%d\n", (int)getpid());
    return !file || fputs("4096", file) < 0 || fclose(file);
}

/* Fails its first attempt, together with device 0 of gpu_driver.c. */
int break_gpu(xce_call *call)
{
    FILE *file = call->attempt == 1 ? fopen("driver/0/ecc", "w") : NULL;

    return file && fputs("1", file) >= 0 && fclose(file) == 0;
}
