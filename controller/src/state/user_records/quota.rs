//! How much of the controller's memory each user's live jobs take.

use std::collections::BTreeMap;
use std::sync::Arc;

use xce_model::fault::{Fault, FaultKind};
use xce_model::units::Size;
use xce_model::user_policy::UsersConf;

use crate::state::jobs::Job;

#[derive(Debug, Clone, Default, PartialEq)]
pub struct Quotas(BTreeMap<Arc<String>, UserLoad>);

#[derive(Debug, Clone, Copy, Default, PartialEq)]
struct UserLoad {
    jobs: u64,
    bytes: u64,
}

impl Quotas {
    pub fn of<'a>(jobs: impl Iterator<Item = &'a Job>) -> Self {
        let mut quotas = Self::default();
        for job in jobs.filter(|job| job.ended_at.is_none()) {
            quotas.add(job);
        }
        quotas
    }

    pub fn add(&mut self, job: &Job) {
        let load = self.0.entry(job.user.clone()).or_default();
        *load = UserLoad { jobs: load.jobs + 1, bytes: load.bytes + u64::from(job.bytes) };
    }

    pub fn remove(&mut self, job: &Job) {
        match self.0.get_mut(&job.user) {
            Some(UserLoad { jobs: jobs @ 2.., bytes }) => {
                (*jobs, *bytes) = (*jobs - 1, *bytes - u64::from(job.bytes));
            }
            _ => {
                self.0.remove(&job.user);
            }
        }
    }

    /// Adjusts the user's total after a job's size has changed.
    pub fn recount(&mut self, job: &Job, old_bytes: u32) {
        if let Some(load) = self.0.get_mut(&job.user).filter(|_| job.ended_at.is_none()) {
            load.bytes = load.bytes + u64::from(job.bytes) - u64::from(old_bytes);
        }
    }

    /// Fails if these new jobs, which all have one user, would take that user over a limit.
    pub fn check(&self, more: &[Job], limits: &UsersConf) -> Result<(), Fault> {
        let Some(Job { user, .. }) = more.first() else { return Ok(()) };
        let (jobs, most) = (self.load_of(user).jobs, limits.max_pending_jobs);
        if jobs + more.len() as u64 > most {
            return Err(excess(format!(
                "{user} has {jobs} jobs waiting or running, and max_pending_jobs is {most}"
            )));
        }
        self.check_size(user, more.iter().map(|job| u64::from(job.bytes)).sum(), limits)
    }

    pub fn check_size(
        &self,
        user: &Arc<String>,
        more: u64,
        limits: &UsersConf,
    ) -> Result<(), Fault> {
        let (size, most) = (Size(self.load_of(user).bytes + more), limits.max_pending_size);
        match size > most {
            true => Err(excess(format!(
                "the jobs of {user} would take {size}, and max_pending_size is {most}"
            ))),
            false => Ok(()),
        }
    }

    fn load_of(&self, user: &Arc<String>) -> UserLoad {
        self.0.get(user).copied().unwrap_or_default()
    }
}

fn excess(text: String) -> Fault {
    let remedy = "wait for some to end, or use an --array, which counts as one";
    FaultKind::Conflict.because(format!("{text}; {remedy}"))
}
