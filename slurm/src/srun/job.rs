//! The job in which a step is to run, as `srun` needs to know it.

use std::collections::HashMap;

use anyhow::{Context, Result, ensure};
use xce_model::JobRef;
use xce_model::job::paths::ElementPaths;
use xce_model::job::slurm::Variables;
use xce_model::job::{JobOption, JobSpec, Options, RosterEntry};
use xceclient::Client;

pub struct RunningJob {
    pub id: JobRef,
    user: String,
    spec: JobSpec,
    /// One entry for each host, in the job's order.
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
        let mut hosts = Vec::<RosterEntry>::new();
        let attempt =
            detail.attempts.last().with_context(|| format!("job {id} has not started"))?;
        let cpus: HashMap<_, _> =
            attempt.members.iter().map(|member| (member.id, member.cpus)).collect();
        for mut member in roster.members {
            member.cpus = cpus.get(&member.id).copied().unwrap_or(attempt.cpus);
            match hosts.iter_mut().rev().find(|it| it.host == member.host) {
                Some(host) => {
                    (host.slots, host.cpus) = (host.slots + member.slots, host.cpus + member.cpus)
                }
                None => hosts.push(member),
            }
        }
        ensure!(!hosts.is_empty(), "job {id} has no nodes now");
        let started = detail
            .attempts
            .iter()
            .filter(|it| it.outcome.as_ref().is_some_and(|it| !it.is_unstarted()));
        Ok(Self {
            id,
            hosts,
            gpus: detail.info.gpus.devices(),
            has_run_before: started.count() > 0,
            user: detail.info.user,
            spec,
        })
    }

    pub fn options(&self) -> &Options {
        &self.spec.options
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
