/*
 * A function task: the number of steps that the Collatz sequence takes to reach 1. It starts from
 * the number in its input, or else from the array index.
 *
 *     cc -shared -fPIC -Iinclude examples/functions/collatz.c -o libcollatz.so
 *     xcectl run --function ./libcollatz.so:collatz --input 27
 *     xcectl results $(xcectl submit --wait --array 1-100000 --function ./libcollatz.so:collatz)
 */
#include <stdio.h>
#include <stdlib.h>

#include <xce_function.h>

xce_function collatz;

int collatz(xce_call *call)
{
    uint64_t start = call->input_length ? strtoull(call->input, NULL, 10) : (uint64_t)call->index;
    unsigned steps = 0;

    if (start == 0 || start > UINT32_MAX) {
        call->output_length = (size_t)sprintf(call->output, "give a number from 1 to 2^32 - 1\n");
        return 1;
    }
    for (uint64_t number = start; number != 1; steps++)
        number = number % 2 ? 3 * number + 1 : number / 2;
    call->output_length = (size_t)sprintf(call->output, "%u\n", steps);
    return 0;
}
