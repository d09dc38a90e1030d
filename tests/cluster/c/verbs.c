/* Every control verb, on a cluster with the host "local" and the shared resource "matlab". */
#define _POSIX_C_SOURCE 200809L

#include <signal.h>
#include <time.h>
#include <unistd.h>

#include "check.h"

/* The test that runs this gives up on it if a condition never comes. */
#define UNTIL(condition)                                                                           \
    while (!(condition)) {                                                                         \
        const struct timespec pause = {0, 10 * 1000 * 1000};                                       \
        nanosleep(&pause, NULL);                                                                   \
    }

static xce_client *client;

static xce_state state_of(uint64_t id)
{
    xce_job *job;
    xce_state state;

    OK(xce_job_get(client, id, XCE_WHOLE_JOB, &job));
    state = xce_job_state(job);
    xce_job_free(job);
    return state;
}

static int take_file(const char *name)
{
    return unlink(name) == 0;
}

static int says(xce_json *json, const char *part)
{
    int found = strstr(xce_json_text(json), part) != NULL;

    xce_json_free(json);
    return found;
}

static int shows(const char *subject, const char *part)
{
    xce_json *json;

    OK(xce_describe(client, subject, &json));
    return says(json, part);
}

static void in_bulk(void)
{
    const char *argv[] = {"true", NULL}, *options[] = {"priority=3", NULL};
    xce_job_spec *spec = xce_job_spec_new(argv);
    uint64_t ids[3] = {0, 1000000, 0};
    xce_status statuses[3];

    OK(xce_job_spec_set(spec, "hold", "true"));
    OK(xce_submit(client, spec, &ids[0]));
    OK(xce_submit(client, spec, &ids[2]));
    OK(xce_control_bulk(client, "update", options, ids, 1, NULL));
    CHECK(xce_control_bulk(client, "cancel", options, ids, 3, statuses) == XCE_INVALID);
    CHECK(statuses[2] == XCE_INVALID && state_of(ids[2]) == XCE_STATE_HELD);
    CHECK(xce_control_bulk(client, "cancel", NULL, ids, 3, statuses) == XCE_NOT_FOUND);
    CHECK(statuses[0] == XCE_OK && statuses[1] == XCE_NOT_FOUND && statuses[2] == XCE_OK);
    CHECK(state_of(ids[0]) == XCE_STATE_CANCELLED && state_of(ids[2]) == XCE_STATE_CANCELLED);
    xce_job_spec_free(spec);
}

static void before_it_starts(const xce_job_spec *spec, uint64_t *id)
{
    const char *options[] = {"name=renamed", "priority=5", NULL}, *held[] = {"state=held", NULL};
    xce_job_list *list;
    xce_json *why;
    xce_job *job;

    OK(xce_queue_close(client, "normal"));
    CHECK(xce_submit(client, spec, id) == XCE_CONFLICT);
    OK(xce_queue_open(client, "normal"));
    OK(xce_dry_run(client, spec));
    OK(xce_queue_inactivate(client, "normal"));
    CHECK(xce_dry_run(client, spec) == XCE_CANNOT_START);
    OK(xce_submit(client, spec, id));
    OK(xce_why(client, *id, XCE_WHOLE_JOB, &why));
    CHECK(says(why, "queue_inactive"));

    OK(xce_hold(client, *id, XCE_WHOLE_JOB));
    OK(xce_queue_activate(client, "normal"));
    OK(xce_update(client, *id, XCE_WHOLE_JOB, options));
    OK(xce_job_list_open(client, held, &list));
    OK(xce_job_list_next(list, &job));
    CHECK(xce_job_id(job) == *id && strcmp(xce_job_name(job), "renamed") == 0);
    xce_job_free(job);
    xce_job_list_free(list);
    CHECK(xce_suspend(client, *id, XCE_WHOLE_JOB) == XCE_CONFLICT);
    CHECK(xce_wait(client, *id, XCE_WHOLE_JOB, 10, &job) == XCE_TIMEOUT);
    OK(xce_release(client, *id, XCE_WHOLE_JOB));
}

static void while_it_runs(uint64_t id)
{
    xce_job *job;

    UNTIL(take_file("ready"));
    OK(xce_signal(client, id, XCE_WHOLE_JOB, SIGWINCH));
    UNTIL(take_file("winch"));
    OK(xce_signal_main(client, id, XCE_WHOLE_JOB, SIGUSR2));
    UNTIL(take_file("usr2"));
    CHECK(xce_signal(client, id, XCE_WHOLE_JOB, 4096) == XCE_INVALID);
    OK(xce_checkpoint(client, id, XCE_WHOLE_JOB));
    UNTIL(take_file("usr1"));
    OK(xce_suspend(client, id, XCE_WHOLE_JOB));
    UNTIL(state_of(id) == XCE_STATE_SUSPENDED);
    OK(xce_resume(client, id, XCE_WHOLE_JOB));
    UNTIL(state_of(id) == XCE_STATE_RUNNING);
    OK(xce_requeue(client, id, XCE_WHOLE_JOB));
    UNTIL(take_file("ready"));

    OK(xce_cancel(client, id, XCE_WHOLE_JOB));
    OK(xce_wait(client, id, XCE_WHOLE_JOB, -1, &job));
    CHECK(xce_job_state(job) == XCE_STATE_CANCELLED && xce_job_attempt(job) == 2);
    CHECK(xce_job_exit_code(job) == -1 && strcmp(xce_job_host(job, 0), "local") == 0);
    xce_job_free(job);
    CHECK(xce_cancel(client, id + 1, XCE_WHOLE_JOB) == XCE_NOT_FOUND);
}

static void administer(void)
{
    OK(xce_host_close(client, "local", "new fans"));
    CHECK(shows("hosts", "new fans"));
    OK(xce_host_open(client, "local"));
    CHECK(!shows("hosts", "new fans"));
    OK(xce_host_label(client, "local", "rack", "seven"));
    CHECK(shows("hosts", "seven"));
    OK(xce_host_reserve(client, "repair", "local", NULL, "+1h", "1h"));
    CHECK(shows("reservations", "repair"));
    OK(xce_host_unreserve(client, "repair"));
    CHECK(!shows("reservations", "repair"));
    OK(xce_resource_set(client, "matlab", NULL, 4242));
    OK(xce_reload(client));
    CHECK(shows("resources", "4242"));
    CHECK(xce_host_remove(client, "local") == XCE_CONFLICT);
    OK(xce_host_drain(client, "local", NULL));
    UNTIL(xce_host_remove(client, "local") == XCE_OK);
    CHECK(!shows("hosts", "seven"));
    OK(xce_shutdown(client));
}

int main(void)
{
    const char *argv[] = {"sh", "-c",
                          "trap ': >usr1' USR1; trap ': >usr2' USR2; trap ': >winch' WINCH;"
                          ": >ready; while :; do sleep 0.02; done",
                          NULL};
    xce_job_spec *spec = xce_job_spec_new(argv);
    uint64_t id;

    OK(xce_connect(NULL, &client));
    OK(xce_job_spec_set(spec, "checkpoint-signal", "USR1"));
    before_it_starts(spec, &id);
    while_it_runs(id);
    in_bulk();
    administer();
    xce_job_spec_free(spec);
    xce_disconnect(client);
    return 0;
}
