/* A policy's view of one host that runs a job, and of one array that waits for that host. */
#include "check.h"

static const uint64_t GIB = 1 << 30;

static void check_view(const xce_scheduler *scheduler)
{
    const xce_demand *demand = xce_scheduler_demand(scheduler, 0);
    const xce_host *host = xce_scheduler_host(scheduler, 0);

    CHECK(demand != NULL && xce_scheduler_demand(scheduler, 1) == NULL);
    CHECK(demand->job_id == 2 && demand->count == 3 && demand->priority == 7);
    CHECK(demand->cpus == 4 && demand->mem == 2 * GIB && demand->gpus == 500);
    CHECK(demand->time_limit == 60 * 1000 * 1000 && strcmp(demand->queue, "normal") == 0);
    CHECK(host != NULL && xce_scheduler_host(scheduler, 1) == NULL);
    CHECK(strcmp(host->name, "n1") == 0 && host->cpus == 4 && host->free_cpus == 3);
    CHECK(host->mem == 4 * GIB && host->free_mem == 3 * GIB);
    CHECK(host->gpus == 2000 && host->free_gpus == 1000);
}

int main(void)
{
    xce_client *client, *other;
    xce_scheduler *scheduler, *standby;

    OK(xce_connect(NULL, &other));
    CHECK(xce_scheduler_join(other, "admin", &standby) == XCE_DENIED && standby == NULL);
    xce_disconnect(other);

    OK(xce_connect("scheduler.access", &client));
    OK(xce_scheduler_join(client, "first", &scheduler));
    OK(xce_scheduler_wait(scheduler, -1));
    while (xce_scheduler_wait(scheduler, 10) == XCE_OK)
        continue;
    check_view(scheduler);
    CHECK(!xce_scheduler_fits(scheduler, 0, 0) && !xce_scheduler_fits(scheduler, 9, 9));
    CHECK(xce_scheduler_dispatch(scheduler, 0, 0, 1) == XCE_CONFLICT);
    CHECK(strstr(xce_last_error(), "too little free") != NULL);
    CHECK(xce_scheduler_dispatch(scheduler, 1, 0, 1) == XCE_INVALID);
    CHECK(xce_scheduler_set_reason(scheduler, 2, "tide", NULL) == XCE_NULL_ARGUMENT);

    OK(xce_connect("scheduler.access", &other));
    OK(xce_scheduler_join(other, "second", &standby));
    CHECK(xce_scheduler_wait(standby, -1) == XCE_CONFLICT && !xce_scheduler_host(standby, 0));
    xce_scheduler_free(scheduler);
    xce_disconnect(client);
    while (xce_scheduler_wait(standby, -1) == XCE_CONFLICT)
        continue;
    check_view(standby);
    xce_disconnect(other);
    xce_scheduler_free(standby);
    return 0;
}
