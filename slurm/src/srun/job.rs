//! The job in which a step is to run, as `srun` needs to know it.

use std::collections::HashMap;

use anyhow::{Context, Result, ensure};
use xce_model::JobRef;
use xce_model::job::paths::ElementPaths;
use xce_model::job::slurm::Variables;
use xce_model::job::{AttemptInfo, JobOption, JobSpec, Options, RosterEntry};
use xceclient::Client;

pub struct RunningJob {
    pub id: JobRef,
    user: String,
    spec: JobSpec,
    /// One entry for each host, in the job's order, with the slots and CPUs of all members there.
    pub hosts: Vec<RosterEntry>,
    pub gpus: u32,
    pub has_run_before: bool,
}

impl RunningJob {
    pub fn find(client: &Client, id: JobRef) -> Result<Self> {
        let (roster, detail) = (client.members(id, None), client.job(id));
        let (detail, roster) =
            (detail.wait()?, roster.wait()?.with_context(|| format!("job {id} has ended"))?);
        let spec =
            detail.spec.with_context(|| format!("job {id} belongs to {}", detail.info.user))?;

        let attempt =
            detail.attempts.last().with_context(|| format!("job {id} has not started"))?;
        let hosts = merged_by_host(roster.members, attempt);
        ensure!(!hosts.is_empty(), "job {id} has no nodes now");
        let has_run = |attempt: &AttemptInfo| {
            attempt.outcome.as_ref().is_some_and(|outcome| !outcome.is_unstarted())
        };
        Ok(Self {
            id,
            hosts,
            gpus: detail.info.gpus.devices(),
            has_run_before: detail.attempts.iter().any(has_run),
            user: detail.info.user,
            spec,
        })
    }

    pub fn options(&self) -> &Options {
        &self.spec.options
    }

    pub fn hosts_by_name(&self) -> HashMap<&str, &RosterEntry> {
        self.hosts.iter().map(|host| (host.host.as_str(), host)).collect()
    }

    pub fn paths(&self) -> ElementPaths<'_> {
        ElementPaths {
            spec: &self.spec,
            user: &self.user,
            job: self.id.job,
            index: self.id.index.unwrap_or(0),
            host: "",
        }
    }

    pub fn variables(&self) -> Variables {
        Variables::of_job(self.paths(), &self.hosts)
    }

    pub fn is_counted_in_cores(&self) -> bool {
        self.options().has(JobOption::WholeCores) && !self.options().has(JobOption::Exclusive)
    }

    /// A host's CPUs as the job has counted them, which may be in whole cores.
    pub fn counted_cpus(&self, host: &RosterEntry) -> u32 {
        match self.is_counted_in_cores() {
            true => host.slots.saturating_mul(self.options().cpus().unwrap_or(1)),
            false => host.cpus,
        }
    }
}

/// Adds up the members on each host, since a job with a range of tasks has a member for each task.
fn merged_by_host(members: Vec<RosterEntry>, attempt: &AttemptInfo) -> Vec<RosterEntry> {
    let granted: HashMap<_, _> =
        attempt.members.iter().map(|member| (member.id, member.cpus)).collect();
    let (mut hosts, mut positions) = (Vec::<RosterEntry>::new(), HashMap::new());
    for mut member in members {
        // A roster leaves out the CPUs if one of the job's workers is too old to read them. An
        // ordinary job's attempt lists no members, and has the CPUs itself.
        if member.cpus == 0 {
            member.cpus = granted.get(&member.id).copied().unwrap_or(attempt.cpus);
        }
        let position = *positions.entry(member.host.clone()).or_insert(hosts.len());
        match hosts.get_mut(position) {
            Some(host) => {
                host.slots += member.slots;
                host.cpus += member.cpus;
            }
            None => hosts.push(member),
        }
    }
    hosts
}
