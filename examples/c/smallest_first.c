/*
 * A scheduling policy: of the jobs that can start, the one with the fewest CPUs goes first, on the
 * fullest host that takes it. Large jobs can starve. Ctrl-C hands back to the built-in scheduler.
 *
 *     xcectl access issue --role scheduler -o scheduler.access
 *     ./smallest_first scheduler.access
 */
#define _POSIX_C_SOURCE 200809L

#include <signal.h>
#include <stdio.h>
#include <string.h>

#include <xce.h>

#define NONE ((size_t)-1)

/* Each reason costs a round trip, so only the oldest jobs get one. */
enum { JOBS_EXPLAINED = 20, WAIT_MS = 200 };

static volatile sig_atomic_t stopping;

static void stop(int signal_number)
{
    (void)signal_number;
    stopping = 1;
}

static void complain(void)
{
    fprintf(stderr, "smallest_first: %s\n", xce_last_error());
}

static size_t fullest_host(const xce_scheduler *scheduler, size_t demand)
{
    const xce_host *host;
    size_t best = NONE;

    for (size_t h = 0; (host = xce_scheduler_host(scheduler, h)) != NULL; h++)
        if (xce_scheduler_fits(scheduler, demand, h) &&
            (best == NONE || host->free_cpus < xce_scheduler_host(scheduler, best)->free_cpus))
            best = h;
    return best;
}

/* Returns whether any job could start. */
static int start_smallest(xce_scheduler *scheduler)
{
    const xce_demand *demand, *smallest = NULL;
    size_t chosen = NONE, host = NONE;

    for (size_t d = 0; (demand = xce_scheduler_demand(scheduler, d)) != NULL; d++) {
        size_t place = NONE;

        if (smallest == NULL || demand->cpus < smallest->cpus)
            place = fullest_host(scheduler, d);
        if (place != NONE) {
            smallest = demand;
            chosen = d;
            host = place;
        }
    }
    /* A refusal means that the cluster has moved on, which the next view will show. */
    if (smallest != NULL && xce_scheduler_dispatch(scheduler, chosen, host, 1) != XCE_OK)
        complain();
    return smallest != NULL;
}

/* For the smallest jobs the built-in reason is the better one: it says what they lack. */
static void explain(const xce_scheduler *scheduler)
{
    const xce_demand *demand;
    uint32_t fewest = UINT32_MAX;

    for (size_t d = 0; (demand = xce_scheduler_demand(scheduler, d)) != NULL; d++)
        if (demand->cpus < fewest)
            fewest = demand->cpus;
    for (size_t d = 0; d < JOBS_EXPLAINED && (demand = xce_scheduler_demand(scheduler, d)); d++)
        if (demand->cpus > fewest)
            xce_scheduler_set_reason(scheduler, demand->job_id, "larger", "waits for smaller jobs");
        else
            xce_scheduler_clear_reason(scheduler, demand->job_id);
}

/* Returns the exit code. */
static int schedule(xce_scheduler *scheduler)
{
    while (!stopping) {
        switch (xce_scheduler_wait(scheduler, WAIT_MS)) {
        case XCE_OK:
            if (!start_smallest(scheduler))
                explain(scheduler);
            break;
        case XCE_TIMEOUT:
        case XCE_CONFLICT: /* Another scheduler is in charge, and this one stands by. */
            break;
        case XCE_UNREACHABLE:
            complain();
            break;
        default:
            complain();
            return 1;
        }
    }
    return 0;
}

int main(int argc, char **argv)
{
    xce_client *client = NULL;
    xce_scheduler *scheduler = NULL;
    struct sigaction action;
    int code = 1;

    memset(&action, 0, sizeof action);
    action.sa_handler = stop;
    sigaction(SIGINT, &action, NULL);
    sigaction(SIGTERM, &action, NULL);

    if (xce_connect(argc > 1 ? argv[1] : NULL, &client) != XCE_OK ||
        xce_scheduler_join(client, "smallest-first", &scheduler) != XCE_OK)
        complain();
    else
        code = schedule(scheduler);
    xce_scheduler_free(scheduler);
    xce_disconnect(client);
    return code;
}
