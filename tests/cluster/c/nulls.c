/* Passes NULL to every function: first for all pointers, and then beside valid handles. */
#include "check.h"

#define REFUSED(call) CHECK((call) == XCE_NULL_ARGUMENT && strstr(xce_last_error(), "is NULL"))

static void calls(void)
{
    REFUSED(xce_connect(NULL, NULL));
    REFUSED(xce_connect_timeout(NULL, 1, NULL));
    REFUSED(xce_job_spec_set(NULL, NULL, NULL));
    REFUSED(xce_job_spec_set_inputs(NULL, NULL, NULL, 1));
    REFUSED(xce_submit(NULL, NULL, NULL));
    REFUSED(xce_submit_queue_open(NULL, NULL));
    REFUSED(xce_submit_queue_push(NULL, NULL));
    REFUSED(xce_submit_queue_next(NULL, 0, NULL));
    xce_submit_queue_free(NULL);
    REFUSED(xce_submit_bulk(NULL, NULL, 1, NULL));
    REFUSED(xce_resubmit(NULL, 1, 1, NULL, NULL));
    REFUSED(xce_attempt_get(NULL, 1, 1, 1, NULL));
    REFUSED(xce_dry_run(NULL, NULL));
    REFUSED(xce_wait(NULL, 1, 1, 1, NULL));
    REFUSED(xce_job_get(NULL, 1, 1, NULL));
    REFUSED(xce_job_list_open(NULL, NULL, NULL));
    REFUSED(xce_job_list_next(NULL, NULL));
    REFUSED(xce_why(NULL, 1, 1, NULL));
    REFUSED(xce_describe(NULL, NULL, NULL));
    REFUSED(xce_cancel(NULL, 1, 1));
    REFUSED(xce_hold(NULL, 1, 1));
    REFUSED(xce_control_bulk(NULL, NULL, NULL, NULL, 1, NULL));
    REFUSED(xce_release(NULL, 1, 1));
    REFUSED(xce_suspend(NULL, 1, 1));
    REFUSED(xce_resume(NULL, 1, 1));
    REFUSED(xce_requeue(NULL, 1, 1));
    REFUSED(xce_checkpoint(NULL, 1, 1));
    REFUSED(xce_checkpoint_done(NULL));
    CHECK(xce_heartbeat() == XCE_OK);
    REFUSED(xce_signal(NULL, 1, 1, 1));
    REFUSED(xce_signal_main(NULL, 1, 1, 1));
    REFUSED(xce_signal_tasks(NULL, 1, 1, 1));
    REFUSED(xce_update(NULL, 1, 1, NULL));
    REFUSED(xce_resize(NULL, 1, 1, 1, NULL, 1, 1));
    REFUSED(xce_members_get(NULL, 1, 1, 1, 1, NULL));
    REFUSED(xce_tasks_start(NULL, 1, 1, NULL, NULL, NULL));
    REFUSED(xce_tasks_next(NULL, 1, NULL));
    REFUSED(xce_tasks_signal(NULL, 1));
    REFUSED(xce_tasks_stop(NULL));
    REFUSED(xce_tasks_write(NULL, NULL, 1, NULL));
    REFUSED(xce_scheduler_dispatch_parallel(NULL, 1, NULL, 1));
    REFUSED(xce_host_open(NULL, NULL));
    REFUSED(xce_host_close(NULL, NULL, NULL));
    REFUSED(xce_host_down(NULL, NULL, NULL));
    REFUSED(xce_host_drain(NULL, NULL, NULL));
    REFUSED(xce_host_label(NULL, NULL, NULL, NULL));
    REFUSED(xce_host_remove(NULL, NULL));
    REFUSED(xce_host_reserve(NULL, NULL, NULL, NULL, NULL, NULL));
    REFUSED(xce_host_unreserve(NULL, NULL));
    REFUSED(xce_queue_open(NULL, NULL));
    REFUSED(xce_queue_close(NULL, NULL));
    REFUSED(xce_queue_activate(NULL, NULL));
    REFUSED(xce_queue_inactivate(NULL, NULL));
    REFUSED(xce_resource_set(NULL, NULL, NULL, 1));
    REFUSED(xce_reload(NULL));
    REFUSED(xce_shutdown(NULL));
    REFUSED(xce_results_open(NULL, 1, 1, NULL));
    REFUSED(xce_results_next(NULL, NULL));
    REFUSED(xce_graph_add(NULL, NULL, NULL, 1, NULL));
    REFUSED(xce_graph_submit(NULL, NULL, 1, NULL));
    REFUSED(xce_flow_get(NULL, 1, NULL));
    CHECK(!xce_graph_new(NULL));
    CHECK(!xce_job_spec_new_function(NULL, NULL, 0));
    CHECK(!xce_job_spec_new_function("l:s", NULL, 1));
    xce_graph_free(NULL);
    xce_results_free(NULL);
    REFUSED(xce_output_open(NULL, 1, 1, 1, NULL));
    REFUSED(xce_output_read(NULL, NULL, 1, NULL));
    REFUSED(xce_events_open(NULL, 1, NULL));
    REFUSED(xce_events_next(NULL, NULL));
    REFUSED(xce_scheduler_join(NULL, NULL, NULL));
    REFUSED(xce_scheduler_wait(NULL, 1));
    REFUSED(xce_scheduler_dispatch(NULL, 1, 1, 1));
    REFUSED(xce_scheduler_set_reason(NULL, 1, NULL, NULL));
    REFUSED(xce_scheduler_clear_reason(NULL, 1));
}

static void accessors(void)
{
    CHECK(!xce_attempt_number(NULL) && !xce_attempt_host(NULL) && !xce_attempt_reason_code(NULL));
    CHECK(!xce_attempt_started_at(NULL) && !xce_attempt_ended_at(NULL));
    CHECK(!xce_attempt_cpus(NULL) && !xce_attempt_mem(NULL) && !xce_attempt_gpu(NULL, 0));
    CHECK(!xce_attempt_run_time(NULL) && !xce_attempt_cpu_time(NULL) && !xce_attempt_peak_mem(NULL));
    CHECK(xce_attempt_gpu_utilisation(NULL) < 0 && !xce_attempt_gpu_peak_mem(NULL));
    CHECK(xce_attempt_gpu_energy(NULL) == 0);
    xce_attempt_free(NULL);
    CHECK(xce_job_spec_new(NULL) == NULL);
    CHECK(xce_job_spec_new_script(NULL, NULL) == NULL);
    CHECK(xce_job_name(NULL) == NULL);
    CHECK(xce_job_user(NULL) == NULL);
    CHECK(xce_job_queue(NULL) == NULL);
    CHECK(xce_job_host(NULL, 1) == NULL);
    CHECK(xce_job_reason_code(NULL) == NULL);
    CHECK(xce_job_reason(NULL) == NULL);
    CHECK(xce_job_json(NULL) == NULL);
    CHECK(xce_json_text(NULL) == NULL);
    CHECK(xce_event_kind(NULL) == NULL);
    CHECK(xce_event_json(NULL) == NULL);
    CHECK(xce_scheduler_demand(NULL, 1) == NULL);
    CHECK(xce_scheduler_host(NULL, 1) == NULL);

    CHECK(xce_job_id(NULL) == 0);
    CHECK(xce_job_index(NULL) == -1);
    CHECK(xce_job_state(NULL) == XCE_STATE_NONE);
    CHECK(xce_job_exit_code(NULL) == -1);
    CHECK(xce_job_signal(NULL) == 0);
    CHECK(xce_job_attempt(NULL) == 0);
    CHECK(xce_job_count(NULL, 1) == 0);
    CHECK(xce_job_submitted_at(NULL) == 0);
    CHECK(xce_job_started_at(NULL) == 0);
    CHECK(xce_job_ended_at(NULL) == 0);
    CHECK(xce_events_fd(NULL) == -1);
    CHECK(xce_event_sequence(NULL) == 0);
    CHECK(xce_event_time(NULL) == 0);
    CHECK(xce_event_job_id(NULL) == 0);
    CHECK(xce_event_job_index(NULL) == -1);
    CHECK(xce_event_end_state(NULL) == XCE_STATE_NONE);
    CHECK(xce_event_exit_code(NULL) == -1);
    CHECK(xce_scheduler_fits(NULL, 1, 1) == 0);
    CHECK(xce_members_at(NULL, 1) == NULL);
    CHECK(xce_members_generation(NULL) == -1);
    CHECK(xce_members_own_rank(NULL) == -1);
    CHECK(xce_members_size(NULL) == 0);
    CHECK(xce_tasks_exit_code(NULL) == -1);
    CHECK(xce_tasks_fd(NULL) == -1);
    CHECK(xce_tasks_size(NULL) == 0);
}

static void destructors(void)
{
    xce_disconnect(NULL);
    xce_job_spec_free(NULL);
    xce_job_free(NULL);
    xce_job_list_free(NULL);
    xce_json_free(NULL);
    xce_output_free(NULL);
    xce_events_free(NULL);
    xce_event_free(NULL);
    xce_scheduler_free(NULL);
    xce_members_free(NULL);
    xce_tasks_free(NULL);
}

static void with_a_client(void)
{
    const char *argv[] = {"true", NULL};
    const xce_job_spec *no_spec = NULL;
    xce_job_spec *spec = xce_job_spec_new(argv);
    xce_scheduler *scheduler;
    xce_client *client;
    xce_json *json;
    uint64_t id;

    OK(xce_connect(NULL, &client));
    CHECK(xce_job_spec_new_script(NULL, argv) == NULL);
    REFUSED(xce_job_spec_set(spec, NULL, "1"));
    REFUSED(xce_job_spec_set_inputs(spec, NULL, NULL, 1));
    REFUSED(xce_submit(client, NULL, &id));
    REFUSED(xce_submit_bulk(client, NULL, 1, &id));
    REFUSED(xce_submit_bulk(client, &no_spec, 1, &id));
    REFUSED(xce_dry_run(client, NULL));
    REFUSED(xce_job_get(client, 1, XCE_WHOLE_JOB, NULL));
    REFUSED(xce_job_list_open(client, NULL, NULL));
    REFUSED(xce_why(client, 1, XCE_WHOLE_JOB, NULL));
    REFUSED(xce_describe(client, NULL, &json));
    REFUSED(xce_describe(client, "hosts", NULL));
    REFUSED(xce_update(client, 1, XCE_WHOLE_JOB, NULL));
    REFUSED(xce_host_open(client, NULL));
    REFUSED(xce_host_close(client, NULL, NULL));
    REFUSED(xce_host_label(client, "local", NULL, NULL));
    REFUSED(xce_host_reserve(client, "repair", NULL, NULL, NULL, "1h"));
    REFUSED(xce_queue_close(client, NULL));
    REFUSED(xce_resource_set(client, NULL, NULL, 1));
    REFUSED(xce_output_open(client, 1, XCE_WHOLE_JOB, 0, NULL));
    REFUSED(xce_events_open(client, 0, NULL));
    REFUSED(xce_scheduler_join(client, NULL, &scheduler));
    REFUSED(xce_scheduler_join(client, "test", NULL));
    xce_job_spec_free(spec);
    xce_disconnect(client);
}

int main(void)
{
    CHECK(*xce_last_error() == '\0' && *xce_version() != '\0');
    CHECK(strcmp(xce_state_name(xce_job_state(NULL)), "none") == 0);
    calls();
    accessors();
    destructors();
    with_a_client();
    return 0;
}
