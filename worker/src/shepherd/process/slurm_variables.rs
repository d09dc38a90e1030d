//! Slurm's variables, for the script and the sessions of a job that was submitted with its commands.

use std::ffi::CString;

use xce_model::job::RosterEntry;
use xce_model::job::slurm::Variables;

use super::prepared_job::{PreparedJob, c_string};
use crate::channel::{Launch, Setup};

pub fn of(prepared: &PreparedJob, launch: &Launch, setup: &Setup) -> Vec<CString> {
    let (options, assignment) = (&prepared.job_launch.spec.options, &launch.assignment);
    if options.slurm().is_none() {
        return Vec::new();
    }
    let host = &setup.site.host;
    let alone = [RosterEntry {
        id: 0,
        host: host.clone(),
        address: host.clone(),
        slots: 1,
        cpus: assignment.cpus,
    }];
    let membership = assignment.membership.as_ref();
    let members = membership.map_or(&alone[..], |it| &it.roster.members);
    let mut variables = Variables::of_job(prepared.paths(launch.attempt.index), members);
    if membership.is_some_and(|it| it.is_abridged) {
        variables.forget_members();
    }
    variables.add_host(host, assignment.cpus);
    if let Some(mem) = assignment.mem {
        variables.add_memory(options, mem, assignment.cpus);
    }
    variables.set("SLURM_NODEID", membership.map_or(0, |it| it.rank));
    for name in ["SLURM_PROCID", "SLURM_LOCALID", "SLURM_GTIDS"] {
        variables.set(name, 0);
    }
    variables.set("SLURM_JOB_UID", rustix::process::geteuid().as_raw());
    variables.set("SLURM_JOB_GID", rustix::process::getegid().as_raw());
    variables.set("SLURM_JOB_START_TIME", launch.at.to_jiff().as_second());
    if let Some(limit) = assignment.time_limit {
        variables.set("SLURM_JOB_END_TIME", (launch.at + limit).to_jiff().as_second());
    }
    if !assignment.gpus.is_empty() {
        variables.set("SLURM_GPUS_ON_NODE", assignment.gpus.len());
        variables.set("SLURM_JOB_GPUS", assignment.gpus.join(","));
    }
    if let starts @ 2.. = launch.attempt.number.saturating_sub(assignment.unstarted_attempts) {
        variables.set("SLURM_RESTART_COUNT", starts - 1);
    }
    variables.entries().map(c_string).collect()
}
