/*
 * What a function task looks like to the function. Nothing needs to be linked:
 *
 *     cc -shared -fPIC -Iinclude square.c -o libsquare.so
 *     xcectl run --function ./libsquare.so:square --input 12
 *
 * It runs as the job's owner, in the job's folder, in a helper process that makes one call at a
 * time. The library may stay loaded for further calls, so it can keep what is costly to set up,
 * but must not count on that. The helper is ended with SIGKILL, so destructors do not run.
 */

#ifndef XCE_FUNCTION_H
#define XCE_FUNCTION_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/* One call. It and its buffers last until the function returns. Later releases add to its end. */
typedef struct xce_call {
    /*
     * The element's own input if the job has one for each, and otherwise the job's. A NUL follows
     * the bytes, and is not counted.
     */
    const char *input;
    size_t input_length;

    /* Room for the result: at least 65,536 bytes. */
    char *output;
    size_t output_capacity;
    /* Starts at 0. Set it to the result's length; more than the capacity fails the task. */
    size_t output_length;

    uint64_t job_id;
    /* The array element's index, or -1 if the job is not an array. */
    int64_t index;
    /* From 1. */
    uint32_t attempt;

    /* The job's input, also where the element has its own. A NUL follows it too. */
    const char *shared_input;
    size_t shared_input_length;
} xce_call;

/*
 * Returns 0 for success, or 1 to 255 as the task's exit code; any other value counts as 255. The
 * result is kept either way, so it can say what went wrong.
 *
 * Declare yours as `xce_function square;` to have its type checked. In C++, make it extern "C".
 */
typedef int xce_function(xce_call *call);

#ifdef __cplusplus
}
#endif

#endif
