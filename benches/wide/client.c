/* client OPERATION NUMBER [WORD...]: does one thing through the C library, and prints the answer.
 * NUMBER is a job's id, or how many jobs, inputs or ids stdin has. A job is a line of NAME=VALUE
 * options. Whatever there is only one of is left for the exit to free. */
#include <inttypes.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <xce.h>

static xce_client *client;
static uint64_t number;
static const char *operation, *const *words;

static void check(xce_status status) {
    if (status != XCE_OK) {
        fprintf(stderr, "%s\n", xce_last_error());
        exit(1);
    }
}

static int is(const char *name) { return !strcmp(operation, name); }

static void print(uint64_t value) { printf("%" PRIu64 "\n", value); }

/* The line lasts until the next call. */
static char *read_line(void) {
    static char *line;
    static size_t room;
    ssize_t length = getline(&line, &room, stdin);
    if (length < 1) exit(2);
    line[length - 1] = 0;
    return line;
}

static xce_job_spec *read_job(void) {
    xce_job_spec *spec = xce_job_spec_new((const char *[]){"true", NULL});
    for (char *name = strtok(read_line(), "="); name; name = strtok(NULL, "="))
        check(xce_job_spec_set(spec, name, strtok(NULL, " ")));
    return spec;
}

static uint64_t run(const xce_job_spec *spec) {
    uint64_t id;
    check(xce_submit(client, spec, &id));
    check(xce_wait(client, id, XCE_WHOLE_JOB, -1, NULL));
    return id;
}

static void submit(void) {
    const xce_job_spec **specs = calloc(number, sizeof *specs);
    uint64_t *ids = calloc(number, sizeof *ids);
    for (size_t i = 0; i < number; i++) specs[i] = read_job();
    if (is("bulk")) check(xce_submit_bulk(client, specs, number, ids));
    else for (size_t i = 0; i < number; i++) check(xce_submit(client, specs[i], ids + i));
    for (size_t i = 0; i < number; i++) print(ids[i]);
}

/* After each job comes a line with the positions of the steps that it follows. */
static void graph(void) {
    xce_graph *graph = xce_graph_new("graph");
    uint32_t *after = calloc(number, sizeof *after);
    uint64_t id;
    for (size_t step = 0; step < number; step++) {
        xce_job_spec *spec = read_job();
        size_t count = 0;
        for (char *it = strtok(read_line(), " "); it; it = strtok(NULL, " ")) after[count++] = atoi(it);
        check(xce_graph_add(graph, spec, after, count, NULL));
        xce_job_spec_free(spec);
    }
    check(xce_graph_submit(client, graph, 0, &id));
    check(xce_wait(client, id + number - 1, XCE_WHOLE_JOB, -1, NULL));
    print(id);
}

static void calls(void) {
    xce_job_spec *spec = xce_job_spec_new_function(words[0], NULL, 0);
    const void **inputs = calloc(number, sizeof *inputs);
    size_t *lengths = calloc(number, sizeof *lengths);
    xce_results *results;
    const xce_result *result;
    for (size_t i = 0; i < number; i++) lengths[i] = strlen(inputs[i] = strdup(read_line()));
    check(xce_job_spec_set_inputs(spec, inputs, lengths, number));
    check(xce_results_open(client, run(spec), XCE_WHOLE_JOB, &results));
    while (check(xce_results_next(results, &result)), result) puts(result->bytes);
}

static void tasks(void) {
    xce_tasks *tasks;
    const xce_task_event *event;
    check(xce_tasks_start(client, number, XCE_WHOLE_JOB, words, NULL, &tasks));
    while (check(xce_tasks_next(tasks, -1, &event)), event)
        if (event->kind == XCE_TASK_STDOUT) fwrite(event->data, 1, event->length, stdout);
    xce_tasks_free(tasks);
}

static void jobs(void) {
    xce_job_list *list;
    check(xce_job_list_open(client, words, &list));
    for (xce_job *job; check(xce_job_list_next(list, &job)), job; xce_job_free(job)) {
        if (xce_job_index(job) == XCE_WHOLE_JOB) print(xce_job_id(job));
        else printf("%" PRIu64 "_%" PRId64 "\n", xce_job_id(job), xce_job_index(job));
    }
}

static void control(void) {
    uint64_t *ids = calloc(number, sizeof *ids);
    for (size_t i = 0; i < number; i++) ids[i] = strtoull(read_line(), NULL, 10);
    check(xce_control_bulk(client, operation, is("update") ? words : NULL, ids, number, NULL));
}

static void logs(void) {
    static char buffer[1 << 16];
    xce_output *output;
    size_t length;
    check(xce_output_open(client, number, XCE_WHOLE_JOB, 0, &output));
    while (check(xce_output_read(output, buffer, sizeof buffer, &length)), length) fwrite(buffer, 1, length, stdout);
}

static void events(void) {
    xce_events *events;
    check(xce_events_open(client, 0, &events));
    for (xce_event *event; number > 0; xce_event_free(event)) {
        check(xce_events_next(events, &event));
        if (event) print(xce_event_sequence(event)), number--;
        else poll(&(struct pollfd){xce_events_fd(events), POLLIN, 0}, 1, -1);
    }
}

int main(int argc, char **argv) {
    xce_job *job;
    xce_json *json;
    xce_attempt *attempt;
    if (argc < 3) return 2;
    operation = argv[1], number = strtoull(argv[2], NULL, 10), words = (const char *const *)argv + 3;
    check(xce_connect(NULL, &client));
    if (is("submit") || is("bulk")) submit();
    else if (is("run")) print(run(read_job()));
    else if (is("graph")) graph();
    else if (is("calls")) calls();
    else if (is("tasks")) tasks();
    else if (is("jobs")) jobs();
    else if (is("hold") || is("release") || is("cancel") || is("update")) control();
    else if (is("logs")) logs();
    else if (is("events")) events();
    else if (is("show")) check(xce_job_get(client, number, XCE_WHOLE_JOB, &job)), puts(xce_job_json(job));
    else if (is("peak")) check(xce_attempt_get(client, number, XCE_WHOLE_JOB, 0, &attempt)), print(xce_attempt_peak_mem(attempt));
    else if (is("why")) check(xce_why(client, number, XCE_WHOLE_JOB, &json)), puts(xce_json_text(json));
    else if (is("flow")) check(xce_flow_get(client, number, &json)), puts(xce_json_text(json));
    else if (is("describe")) check(xce_describe(client, words[0], &json)), puts(xce_json_text(json));
    else return 2;
    xce_disconnect(client);
    return 0;
}
