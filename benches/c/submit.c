/* submit JOBS BATCH THREADS [wait]: submits separate jobs, no two alike, from several threads that
 * share one client. A BATCH of 0 pushes each job to a submit queue.
 * With `wait`, it then waits for the last. */
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <xce.h>

static xce_client *client;
static uint64_t *ids;
static long jobs, batch, threads;

static void check(xce_status status) {
    if (status != XCE_OK) {
        fprintf(stderr, "%s\n", xce_last_error());
        exit(1);
    }
}

static xce_job_spec *job(long position) {
    char number[24];
    snprintf(number, sizeof number, "%ld", position);
    xce_job_spec *spec = xce_job_spec_new((const char *[]){"/bin/true", number, NULL});
    check(xce_job_spec_set(spec, "stdout", "none"));
    return spec;
}

static void *push_share(void *thread) {
    xce_submit_queue *queue;
    check(xce_submit_queue_open(client, &queue));
    for (long i = (long)thread; i < jobs; i += threads) {
        xce_job_spec *spec = job(i);
        check(xce_submit_queue_push(queue, spec));
        xce_job_spec_free(spec);
    }
    for (long i = (long)thread; i < jobs; i += threads) check(xce_submit_queue_next(queue, -1, ids + i));
    xce_submit_queue_free(queue);
    return NULL;
}

static void *submit_share(void *thread) {
    xce_job_spec **specs = calloc((size_t)batch, sizeof *specs);
    for (long first = (long)thread * batch; first < jobs; first += threads * batch) {
        long count = jobs - first < batch ? jobs - first : batch;
        for (long i = 0; i < count; i++) specs[i] = job(first + i);
        check(xce_submit_bulk(client, (const xce_job_spec *const *)specs, (size_t)count, ids + first));
        for (long i = 0; i < count; i++) xce_job_spec_free(specs[i]);
    }
    free(specs);
    return NULL;
}

int main(int argc, char **argv) {
    if (argc < 4) return 2;
    jobs = atol(argv[1]), batch = atol(argv[2]), threads = atol(argv[3]);
    ids = calloc((size_t)jobs, sizeof *ids);
    pthread_t *handles = calloc((size_t)threads, sizeof *handles);
    check(xce_connect(NULL, &client));
    for (long i = 0; i < threads; i++) pthread_create(&handles[i], NULL, batch ? submit_share : push_share, (void *)i);
    for (long i = 0; i < threads; i++) pthread_join(handles[i], NULL);
    if (argc > 4) check(xce_wait(client, ids[jobs - 1], XCE_WHOLE_JOB, -1, NULL));
    xce_disconnect(client);
    return 0;
}
