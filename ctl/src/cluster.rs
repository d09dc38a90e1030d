//! The cluster as a whole: `cluster`, `reload` and `shutdown`.

use std::time::Duration;

use anyhow::Context;
use xce_cli::format::counted;
use xce_cli::table::{FieldList, Table};
use xce_cli::{CommandResult, GlobalOptions, print, status};
use xce_model::cluster::CandidateInfo;
use xce_model::units::Span;

const STOP_LIMIT: Duration = Duration::from_secs(120);

pub fn show(global: &GlobalOptions) -> CommandResult {
    let cluster = global.client()?.cluster().wait()?;
    if global.json {
        print::object(&cluster)?;
        return Ok(status::SUCCESS);
    }
    let mut fields = FieldList::without_headings();
    fields.field("Cluster", &cluster.id);
    fields.field("Version", &cluster.version);
    fields.field("Level", cluster.level);
    fields.field("Leader", format!("{}, in term {}", cluster.leader, cluster.term));
    let external = cluster.scheduler.as_ref().map(|name| format!("{name} (external)"));
    fields.field("Scheduler", external.as_deref().unwrap_or("built in"));
    fields.field("Hosts", format!("{} of {} ok", cluster.hosts_ok, cluster.hosts));
    fields.field("CPUs", format!("{} of {} in use", cluster.cpus_used, cluster.cpus));
    let has_jobs = cluster.counts.total() > 0;
    fields.field("Jobs", if has_jobs { cluster.counts.to_string() } else { "none".into() });
    fields.print()?;

    let mut table = Table::new(["CONTROLLER", "ADDRESS", "ROLE", "LAG", "VERSION", "LEVEL"]);
    for candidate in cluster.candidates {
        let CandidateInfo { name, address, role, lag, version, level } = candidate;
        let level = level.map(|level| level.to_string()).unwrap_or_default();
        table.push([name, address, role, lag.to_string(), version.unwrap_or_default(), level]);
    }
    print::line("")?;
    table.print()?;
    Ok(status::SUCCESS)
}

pub fn reload(global: &GlobalOptions) -> CommandResult {
    let conf = global.client()?.reload().wait()?;
    let queues = counted(conf.queues.len() as u64, "queue");
    let resources = counted(conf.resources.len() as u64, "shared resource");
    print::note(format_args!(
        "the settings are applied: {queues} and {resources}; changes to state_dir, listen, \
         advertise, vcpus, election_timeout and [local_worker] take a restart"
    ));
    Ok(status::SUCCESS)
}

pub fn shutdown(global: &GlobalOptions) -> CommandResult {
    let client = global.client()?;
    let stopped = client.shutdown().wait_timeout(STOP_LIMIT);
    stopped
        .with_context(|| format!("the controller has not stopped after {}", Span(STOP_LIMIT)))??;
    print::note("the controller has stopped; running jobs go on, and its next start picks them up");
    Ok(status::SUCCESS)
}
