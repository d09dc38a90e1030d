//! A running job's members, and changing how many there are.

use xce_model::JobRef;
use xce_model::job::{Roster, variables};
use xce_protocol::message::{JobVerb, Query, Reply, Resize};

use crate::pending_answer::expecting;
use crate::{Client, Pending, Result, runs_in};

impl Client {
    /// The present generation, or `None` if the job has ended. With `since`, the answer waits for
    /// that generation or a later one, so `Some(0)` waits for the job to start.
    pub fn members(&self, job: JobRef, since: Option<u32>) -> Pending<Option<Roster>> {
        self.query(Query::Members { job, since }, expecting!(Reply::Members(roster) => roster))
    }

    /// Resizes an elastic job, and returns once the members that must leave have been told. New
    /// members start as there is room.
    pub fn resize(&self, job: JobRef, resize: Resize) -> Result<()> {
        self.control_job(job, JobVerb::Resize(resize))
    }
}

/// The id of the member of `job` that this process is part of, if it is part of one.
pub fn calling_member(job: JobRef) -> Option<u32> {
    if !runs_in(job) {
        return None;
    }
    std::env::var(variables::MEMBER).map_or(Some(0), |member| member.parse().ok())
}
