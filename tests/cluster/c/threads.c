/* Several threads share one client. Each gets its own answers, and its own last error. */
#define _POSIX_C_SOURCE 200809L

#include <pthread.h>

#include "check.h"

enum { THREADS = 6, ROUNDS = 5 };

static xce_client *client;

static void *work(void *argument)
{
    int number = *(int *)argument;
    char command[32], missing[32];
    const char *argv[] = {"sh", "-c", command, NULL};
    xce_job_spec *spec;

    snprintf(command, sizeof command, "exit %d", number);
    snprintf(missing, sizeof missing, "%d", 9000 + number);
    spec = xce_job_spec_new(argv);
    for (int round = 0; round < ROUNDS; round++) {
        xce_job *job;
        uint64_t id;

        CHECK(xce_job_get(client, 9000 + number, XCE_WHOLE_JOB, &job) == XCE_NOT_FOUND);
        OK(xce_submit(client, spec, &id));
        OK(xce_wait(client, id, XCE_WHOLE_JOB, -1, &job));
        CHECK(xce_job_id(job) == id && xce_job_exit_code(job) == number);
        CHECK(strstr(xce_last_error(), missing) != NULL);
        xce_job_free(job);
    }
    xce_job_spec_free(spec);
    return NULL;
}

int main(void)
{
    pthread_t threads[THREADS];
    int numbers[THREADS];

    OK(xce_connect(NULL, &client));
    for (int i = 0; i < THREADS; i++) {
        numbers[i] = i;
        CHECK(pthread_create(&threads[i], NULL, work, &numbers[i]) == 0);
    }
    for (int i = 0; i < THREADS; i++)
        CHECK(pthread_join(threads[i], NULL) == 0);
    xce_disconnect(client);
    return 0;
}
