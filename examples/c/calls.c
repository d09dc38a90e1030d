/*
 * Calls a function for each index of an array, and finds the largest of the numbers it returns.
 *
 *     ./calls ./libcollatz.so:collatz 1-100000
 *
 * Any further arguments are the elements' inputs:
 *
 *     ./calls ./libcollatz.so:collatz 1-3 6 27 9
 */
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include <xce.h>

static xce_status set_inputs(xce_job_spec *spec, char **texts, size_t count)
{
    size_t i, *lengths = (size_t *)calloc(count, sizeof *lengths);
    xce_status status;

    for (i = 0; lengths && i < count; i++)
        lengths[i] = strlen(texts[i]);
    status = xce_job_spec_set_inputs(spec, (const void *const *)texts, lengths, count);
    free(lengths);
    return status;
}

int main(int argc, char **argv)
{
    xce_client *client = NULL;
    xce_job_spec *spec;
    xce_results *results = NULL;
    const xce_result *result = NULL;
    xce_status status;
    uint64_t id = 0;
    int64_t best_index = 0;
    long count = 0, best = 0;

    if (argc < 3) {
        fprintf(stderr, "usage: calls LIBRARY:SYMBOL INDEXES [INPUT]...\n");
        return 2;
    }
    spec = xce_job_spec_new_function(argv[1], NULL, 0);
    status = spec ? xce_job_spec_set(spec, "array", argv[2]) : XCE_INVALID;
    if (!status && argc > 3)
        status = set_inputs(spec, argv + 3, (size_t)argc - 3);
    if (!status)
        status = xce_connect(NULL, &client);
    if (!status)
        status = xce_submit(client, spec, &id);
    if (!status)
        status = xce_wait(client, id, XCE_WHOLE_JOB, -1, NULL);
    if (!status)
        status = xce_results_open(client, id, XCE_WHOLE_JOB, &results);
    while (!status && !(status = xce_results_next(results, &result)) && result) {
        if (result->exit_code == 0 && atol(result->bytes) > best) {
            best = atol(result->bytes);
            best_index = result->index;
        }
        count++;
    }

    if (status)
        fprintf(stderr, "calls: %s\n", xce_last_error());
    else
        printf("%ld results; the largest is %ld, from %" PRId64 "\n", count, best, best_index);
    xce_results_free(results);
    xce_job_spec_free(spec);
    xce_disconnect(client);
    return status != XCE_OK;
}
