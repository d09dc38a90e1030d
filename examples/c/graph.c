/*
 * Submits four jobs as one graph: a list is split, each half is sorted, and the two are merged.
 * The controller sees it through, so the wait at the end is only for show.
 */
#include <stdio.h>
#include <stdlib.h>

#include <xce.h>

static void fail(void)
{
    fprintf(stderr, "graph: %s\n", xce_last_error());
    exit(1);
}

/* Returns the new step's position. */
static uint32_t add(xce_graph *graph, const char *name, const char *command, const uint32_t *after,
                    size_t count)
{
    const char *argv[] = {"sh", "-c", command, NULL};
    xce_job_spec *spec = xce_job_spec_new(argv);
    uint32_t position = 0;

    if (xce_job_spec_set(spec, "name", name) || xce_graph_add(graph, spec, after, count, &position))
        fail();
    xce_job_spec_free(spec);
    return position;
}

int main(void)
{
    xce_graph *graph = xce_graph_new("merge-sort");
    xce_client *client = NULL;
    xce_job *last = NULL;
    xce_json *run = NULL;
    uint32_t split, halves[2], merge;
    uint64_t id;
    int is_done;

    split = add(graph, "split", "seq 1000 | shuf | split -l 500 - half.", NULL, 0);
    halves[0] = add(graph, "left", "sort -n -o half.aa half.aa", &split, 1);
    halves[1] = add(graph, "right", "sort -n -o half.ab half.ab", &split, 1);
    merge = add(graph, "merge", "sort -n -m half.aa half.ab > sorted", halves, 2);

    if (xce_connect(NULL, &client) || xce_graph_submit(client, graph, 0, &id) ||
        xce_wait(client, id + merge, XCE_WHOLE_JOB, -1, &last) || xce_flow_get(client, id, &run))
        fail();
    puts(xce_json_text(run));
    is_done = xce_job_state(last) == XCE_STATE_DONE;

    xce_json_free(run);
    xce_job_free(last);
    xce_graph_free(graph);
    xce_disconnect(client);
    return !is_done;
}
