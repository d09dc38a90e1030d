/* Answers come in the order of the pushes, and a refusal is one job's own. */
#include "check.h"

#define JOBS 500
#define IS_REFUSED(position) ((position) % 100 == 7)

int main(void)
{
    const char *argv[] = {"true", NULL};
    xce_job_spec *good = xce_job_spec_new(argv), *bad = xce_job_spec_new(argv);
    xce_client *client;
    xce_submit_queue *queue;
    uint64_t id, last = 0;
    int position;

    OK(xce_connect(NULL, &client));
    OK(xce_submit_queue_open(client, &queue));
    OK(xce_job_spec_set(bad, "queue", "nowhere"));
    for (position = 0; position < JOBS; position++)
        OK(xce_submit_queue_push(queue, IS_REFUSED(position) ? bad : good));
    OK(xce_job_spec_set(bad, "input", "only for functions"));
    CHECK(xce_submit_queue_push(queue, bad) == XCE_INVALID);

    for (position = 0; position < JOBS; position++) {
        xce_status status = xce_submit_queue_next(queue, -1, &id);
        if (IS_REFUSED(position))
            CHECK(status != XCE_OK && id == 0 && strstr(xce_last_error(), "nowhere"));
        else
            CHECK(status == XCE_OK && id == ++last);
    }
    CHECK(xce_submit_queue_next(queue, -1, &id) == XCE_OK && id == 0);

    /* Freeing the queue loses no job, also once its client is gone. */
    OK(xce_submit_queue_push(queue, good));
    xce_disconnect(client);
    xce_submit_queue_free(queue);
    xce_job_spec_free(good);
    xce_job_spec_free(bad);
    return 0;
}
