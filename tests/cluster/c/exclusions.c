/* Jobs that each exclude two hosts, in a spec and in an update. */
#include "check.h"

int main(void)
{
    const char *argv[] = {"true", NULL};
    const char *changes[] = {"require=host!=n3", "require=host!=n4", NULL};
    xce_job_spec *spec = xce_job_spec_new(argv);
    xce_client *client;
    uint64_t id;

    OK(xce_connect(NULL, &client));
    OK(xce_job_spec_set(spec, "require", "host!=n1"));
    OK(xce_job_spec_set(spec, "require", "host!=n2"));
    OK(xce_submit(client, spec, &id));
    OK(xce_submit(client, spec, &id));
    OK(xce_update(client, id, XCE_WHOLE_JOB, changes));
    xce_job_spec_free(spec);
    xce_disconnect(client);
    return 0;
}
