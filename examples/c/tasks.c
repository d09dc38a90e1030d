/*
 * Inside a job: runs a command in each of the job's slots, reports what becomes of each task, and
 * exits with their worst code.
 *
 *     xcectl run --nodes 2 --tasks-per-node 2 -- ./tasks hostname
 */

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

#include <xce.h>

static void check(xce_status status)
{
    if (status != XCE_OK) {
        fprintf(stderr, "tasks: %s\n", xce_last_error());
        exit(125);
    }
}

static void report(const xce_task_event *event)
{
    switch (event->kind) {
    case XCE_TASK_STDOUT:
    case XCE_TASK_STDERR:
        fwrite(event->data, 1, event->length, event->kind == XCE_TASK_STDOUT ? stdout : stderr);
        break;
    case XCE_TASK_ENDED:
        printf("task %" PRIu32 " on %s ended with %d\n", event->rank, event->host, event->exit_code);
        break;
    case XCE_TASK_FAILED:
        printf("task %" PRIu32 " on %s failed: %s\n", event->rank, event->host, event->data);
        break;
    default:
        break;
    }
}

int main(int argc, char **argv)
{
    const char *options[] = {"keep-going", NULL};
    const xce_task_event *event;
    xce_client *client;
    xce_tasks *tasks;
    int code;

    if (argc < 2) {
        fprintf(stderr, "usage: tasks COMMAND [ARG]...\n");
        return 2;
    }
    check(xce_connect(NULL, &client));
    check(xce_tasks_start(client, XCE_THIS_JOB, 0, (const char *const *)argv + 1, options, &tasks));
    for (check(xce_tasks_next(tasks, -1, &event)); event; check(xce_tasks_next(tasks, -1, &event)))
        report(event);

    code = xce_tasks_exit_code(tasks);
    xce_tasks_free(tasks);
    xce_disconnect(client);
    return code;
}
