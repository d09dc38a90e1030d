/*
 * Submits a command, prints its output as it comes, and exits with its code.
 *
 *     ./submit sh -c 'echo hello from $XCE_HOST'
 */
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

#include <xce.h>

static void check(xce_status status)
{
    if (status != XCE_OK) {
        fprintf(stderr, "submit: %s\n", xce_last_error());
        exit(125);
    }
}

static void follow_output(xce_client *client, uint64_t id)
{
    xce_output *output;
    char buffer[4096];
    size_t length;

    check(xce_output_open(client, id, XCE_WHOLE_JOB, XCE_OUTPUT_FOLLOW, &output));
    do {
        check(xce_output_read(output, buffer, sizeof buffer, &length));
        fwrite(buffer, 1, length, stdout);
        fflush(stdout);
    } while (length > 0);
    xce_output_free(output);
}

int main(int argc, char **argv)
{
    xce_client *client;
    xce_job_spec *spec;
    xce_job *job;
    uint64_t id;
    int code;

    if (argc < 2) {
        fprintf(stderr, "usage: submit COMMAND [ARG]...\n");
        return 2;
    }
    check(xce_connect(NULL, &client));

    spec = xce_job_spec_new((const char *const *)argv + 1);
    check(xce_job_spec_set(spec, "time", "10m"));
    check(xce_submit(client, spec, &id));
    xce_job_spec_free(spec);

    follow_output(client, id);

    check(xce_wait(client, id, XCE_WHOLE_JOB, -1, &job));
    printf("job %" PRIu64 " %s: %s\n", id, xce_state_name(xce_job_state(job)), xce_job_reason(job));
    code = xce_job_exit_code(job);
    xce_job_free(job);
    xce_disconnect(client);
    return code < 0 ? 125 : code;
}
