/* Placing, tasks, members and resizing, on a cluster that has the hosts a and b. */

#include <poll.h>
#include <signal.h>

#include "check.h"

#define REFUSED(call) CHECK((call) == XCE_NULL_ARGUMENT)

static void nulls(xce_client *client)
{
    const char *argv[] = {"true", NULL};
    const xce_task_event *event;
    xce_members *members;
    xce_tasks *tasks;
    size_t taken;

    REFUSED(xce_tasks_start(NULL, 1, XCE_WHOLE_JOB, argv, NULL, &tasks));
    REFUSED(xce_tasks_start(client, 1, XCE_WHOLE_JOB, NULL, NULL, &tasks));
    REFUSED(xce_tasks_start(client, 1, XCE_WHOLE_JOB, argv, NULL, NULL));
    REFUSED(xce_tasks_next(NULL, 0, &event));
    REFUSED(xce_tasks_signal(NULL, SIGTERM));
    REFUSED(xce_tasks_stop(NULL));
    REFUSED(xce_tasks_write(NULL, "", 0, &taken));
    REFUSED(xce_signal_tasks(NULL, 1, XCE_WHOLE_JOB, SIGTERM));
    REFUSED(xce_members_get(NULL, 1, XCE_WHOLE_JOB, XCE_ANY, 0, &members));
    REFUSED(xce_members_get(client, 1, XCE_WHOLE_JOB, XCE_ANY, 0, NULL));
    REFUSED(xce_resize(client, 1, XCE_WHOLE_JOB, 1, NULL, 1, XCE_ANY));
    REFUSED(xce_scheduler_dispatch_parallel(NULL, 0, NULL, 0));
    CHECK(xce_tasks_size(NULL) == 0 && xce_tasks_fd(NULL) == -1 && xce_tasks_exit_code(NULL) == -1);
    CHECK(xce_members_size(NULL) == 0 && xce_members_generation(NULL) == -1);
    CHECK(xce_members_own_rank(NULL) == -1 && xce_members_at(NULL, 0) == NULL);
    xce_tasks_free(NULL);
    xce_members_free(NULL);
    CHECK(xce_tasks_start(client, XCE_THIS_JOB, 0, argv, NULL, &tasks) == XCE_INVALID && !tasks);
}

/* The next event of this kind, by way of the descriptor. */
static const xce_task_event *next_of(xce_tasks *tasks, xce_task_event_kind kind)
{
    struct pollfd bell = {0, POLLIN, 0};
    const xce_task_event *event;

    bell.fd = xce_tasks_fd(tasks);
    for (;;) {
        xce_status status = xce_tasks_next(tasks, 0, &event);
        if (status == XCE_TIMEOUT) {
            CHECK(poll(&bell, 1, -1) == 1);
            continue;
        }
        CHECK(status == XCE_OK && event);
        if (event->kind == kind)
            return event;
    }
}

static void input_and_signals(xce_client *client, uint64_t id)
{
    const char *argv[] = {"sh", "-c", "cat; exec sleep 1000", NULL};
    const char *options[] = {"host=b,a", "stdin=1", "keep-going", NULL};
    const xce_task_event *event;
    xce_tasks *tasks;
    size_t taken;

    OK(xce_tasks_start(client, id, XCE_WHOLE_JOB, argv, options, &tasks));
    CHECK(xce_tasks_size(tasks) == 2);
    CHECK(next_of(tasks, XCE_TASK_STARTED)->pid > 0 && next_of(tasks, XCE_TASK_STARTED)->pid > 0);
    OK(xce_tasks_write(tasks, "a\0b", 3, &taken));
    event = next_of(tasks, XCE_TASK_STDOUT);
    CHECK(taken == 3 && event->rank == 1 && strcmp(event->host, "a") == 0);
    CHECK(event->length == 3 && memcmp(event->data, "a\0b", 4) == 0);

    OK(xce_tasks_signal(tasks, SIGHUP));
    CHECK(next_of(tasks, XCE_TASK_ENDED)->signal == SIGHUP);
    CHECK(next_of(tasks, XCE_TASK_ENDED)->exit_code == -1);
    OK(xce_tasks_next(tasks, -1, &event));
    CHECK(!event && xce_tasks_exit_code(tasks) == 128 + SIGHUP);
    xce_tasks_free(tasks);
}

static void resizing(xce_client *client, uint64_t id, const xce_members *first)
{
    const uint32_t oldest = 0;
    xce_members *second;

    CHECK(xce_members_get(client, id, XCE_WHOLE_JOB, 1, 0, &second) == XCE_TIMEOUT && !second);
    OK(xce_resize(client, id, XCE_WHOLE_JOB, XCE_ANY, &oldest, 1, 0));
    CHECK(xce_resize(client, id, XCE_WHOLE_JOB, 2, NULL, 0, 0) == XCE_CONFLICT);
    OK(xce_members_get(client, id, XCE_WHOLE_JOB, 1, -1, &second));
    CHECK(xce_members_generation(second) == 1 && xce_members_size(second) == 1);
    CHECK(strcmp(xce_members_at(second, 0)->host, xce_members_at(first, 1)->host) == 0);
    CHECK(xce_members_at(second, 0)->id == 2 && !xce_members_at(second, 1));
    xce_members_free(second);
}

/* As a policy, gives a job of three tasks to the hosts unevenly, after trying it wrongly. */
static void placing(xce_client *client, const char *access)
{
    const char *argv[] = {"true", NULL};
    const uint32_t too_few[] = {1, 1}, all[] = {1, 2};
    xce_job_spec *spec = xce_job_spec_new(argv);
    const xce_demand *demand;
    xce_scheduler *scheduler;
    xce_client *policy;
    xce_job *job;
    uint64_t id;

    OK(xce_connect(access, &policy));
    OK(xce_scheduler_join(policy, "test", &scheduler));
    OK(xce_job_spec_set(spec, "nodes", "2"));
    OK(xce_job_spec_set(spec, "tasks", "3"));
    OK(xce_submit(client, spec, &id));
    while (!(demand = xce_scheduler_demand(scheduler, 0)))
        OK(xce_scheduler_wait(scheduler, -1));
    CHECK(demand->tasks == 3 && demand->tasks_per_host == 2 && demand->hosts == 2);
    CHECK(!xce_scheduler_fits(scheduler, 0, 0));
    CHECK(xce_scheduler_dispatch(scheduler, 0, 0, 1) == XCE_CONFLICT);
    CHECK(xce_scheduler_dispatch_parallel(scheduler, 0, too_few, 2) == XCE_CONFLICT);
    OK(xce_scheduler_dispatch_parallel(scheduler, 0, all, 2));
    OK(xce_wait(client, id, XCE_WHOLE_JOB, -1, &job));
    CHECK(xce_job_exit_code(job) == 0);

    xce_job_free(job);
    xce_job_spec_free(spec);
    xce_scheduler_free(scheduler);
    xce_disconnect(policy);
}

int main(void)
{
    const char *argv[] = {"sleep", "1000", NULL};
    xce_job_spec *spec = xce_job_spec_new(argv);
    xce_members *members;
    xce_client *client;
    uint64_t id;

    OK(xce_connect(NULL, &client));
    nulls(client);
    placing(client, "scheduler.access");
    OK(xce_job_spec_set(spec, "nodes", "1:2"));
    OK(xce_submit(client, spec, &id));
    OK(xce_members_get(client, id, XCE_WHOLE_JOB, 0, -1, &members));
    CHECK(xce_members_size(members) == 2 && xce_members_own_rank(members) == -1);
    input_and_signals(client, id);
    resizing(client, id, members);

    xce_members_free(members);
    xce_job_spec_free(spec);
    xce_disconnect(client);
    return 0;
}
