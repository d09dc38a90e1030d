/*
 * Submits a batch of jobs in one step, and learns of their ends through poll(), as a program with
 * an event loop of its own would. Each job tests a number, and exits 0 if it is prime.
 */
#define _POSIX_C_SOURCE 200809L

#include <inttypes.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>

#include <xce.h>

enum { FIRST = 100, JOBS = 20 };

static void check(xce_status status)
{
    if (status != XCE_OK) {
        fprintf(stderr, "events: %s\n", xce_last_error());
        exit(1);
    }
}

static void submit_batch(xce_client *client, uint64_t ids[JOBS])
{
    static const char script[] = "#!/bin/sh\n"
                                 "#XCE --stdout none --time 1m\n"
                                 "test \"$(factor \"$1\")\" = \"$1: $1\"\n";
    xce_job_spec *specs[JOBS];

    for (int i = 0; i < JOBS; i++) {
        char number[16];
        const char *argv[] = {"is-prime", number, NULL};

        snprintf(number, sizeof number, "%d", FIRST + i);
        specs[i] = xce_job_spec_new_script(script, argv);
    }
    check(xce_submit_bulk(client, (const xce_job_spec *const *)specs, JOBS, ids));
    for (int i = 0; i < JOBS; i++)
        xce_job_spec_free(specs[i]);
}

/* The position in the batch of the job that this event ends, or -1. */
static int ended_job(const xce_event *event, const uint64_t ids[JOBS])
{
    if (xce_event_end_state(event) != XCE_STATE_NONE)
        for (int i = 0; i < JOBS; i++)
            if (ids[i] == xce_event_job_id(event))
                return i;
    return -1;
}

int main(void)
{
    xce_client *client;
    xce_events *events;
    uint64_t ids[JOBS];
    int ended = 0, primes = 0;

    check(xce_connect(NULL, &client));
    /* Before submitting, so that no end can be missed. */
    check(xce_events_open(client, XCE_EVENTS_FROM_NOW, &events));
    submit_batch(client, ids);

    while (ended < JOBS) {
        struct pollfd ready = {xce_events_fd(events), POLLIN, 0};
        xce_event *event;
        int position;

        poll(&ready, 1, -1);
        check(xce_events_next(events, &event));
        if (event == NULL)
            continue;
        position = ended_job(event, ids);
        if (position >= 0) {
            ended++;
            if (xce_event_exit_code(event) == 0) {
                primes++;
                printf("job %" PRIu64 ": %d is prime\n", ids[position], FIRST + position);
            }
        }
        xce_event_free(event);
    }
    printf("%d primes in %d jobs\n", primes, ended);

    xce_events_free(events);
    xce_disconnect(client);
    return 0;
}
