/* What the attempts of a job used, and the same job submitted again with more. */
#include "check.h"

static const uint64_t MIB = 1 << 20;

int main(void)
{
    const char *argv[] = {"perl", "-e", "$x = 1 x shift; 1 until (times)[0] > 0.2; exit 1", "30000000", NULL};
    const char *more[] = {"mem=300M", "retries=0", NULL};
    xce_job_spec *spec = xce_job_spec_new(argv);
    xce_client *client;
    xce_attempt *used;
    uint64_t id, again;

    OK(xce_connect(NULL, &client));
    OK(xce_job_spec_set(spec, "mem", "200M"));
    OK(xce_job_spec_set(spec, "gpus", "1"));
    OK(xce_job_spec_set(spec, "retries", "1"));
    OK(xce_submit(client, spec, &id));
    OK(xce_wait(client, id, XCE_WHOLE_JOB, -1, NULL));

    OK(xce_attempt_get(client, id, XCE_WHOLE_JOB, 0, &used));
    CHECK(xce_attempt_number(used) == 2 && strcmp(xce_attempt_host(used), "n1") == 0);
    CHECK(xce_attempt_cpus(used) == 1 && xce_attempt_mem(used) == 200 * MIB);
    CHECK(strcmp(xce_attempt_gpu(used, 0), "0") == 0 && xce_attempt_gpu(used, 1) == NULL);
    CHECK(xce_attempt_cpu_time(used) >= 200000 && xce_attempt_run_time(used) >= 200000);
    CHECK(xce_attempt_peak_mem(used) >= 28 * MIB && xce_attempt_peak_mem(used) < 200 * MIB);
    CHECK(xce_attempt_ended_at(used) > xce_attempt_started_at(used));
    CHECK(strcmp(xce_attempt_reason_code(used), "exit") == 0);
    CHECK(xce_attempt_gpu_utilisation(used) < 0 && xce_attempt_gpu_peak_mem(used) == 0);
    xce_attempt_free(used);
    CHECK(xce_attempt_get(client, id, XCE_WHOLE_JOB, 3, &used) == XCE_NOT_FOUND && used == NULL);

    OK(xce_resubmit(client, id, XCE_WHOLE_JOB, more, &again));
    OK(xce_wait(client, again, XCE_WHOLE_JOB, -1, NULL));
    OK(xce_attempt_get(client, again, XCE_WHOLE_JOB, 1, &used));
    CHECK(again != id && xce_attempt_mem(used) == 300 * MIB);
    xce_attempt_free(used);
    xce_job_spec_free(spec);
    xce_disconnect(client);
    return 0;
}
