//! The scheduler role: following the cluster's state, and deciding what runs where.

use std::time::Duration;

use xce_model::JobId;
use xce_model::fault::{Fault, FaultKind};
use xce_model::job::Explanation;
use xce_model::limits::ELEMENTS_PER_DISPATCH;
use xce_model::scheduler_interface::{Change, Decision};
use xce_protocol::message::{Join, Query, Reply, Request};

use crate::pending_answer::expecting;
use crate::{Client, Error, Pending, Result};

/// How often a standby scheduler asks whether the one in charge has left.
const STANDBY_PAUSE: Duration = Duration::from_millis(250);

/// What [`SchedulerRole::next`] brings.
#[derive(Debug, Clone, PartialEq)]
pub enum SchedulerUpdate {
    /// This scheduler has just taken charge, and these changes build the whole state from nothing.
    Whole(Vec<Change>),
    /// All that has changed, up to and including the effects of the last dispatch. It is empty if
    /// the time ran out.
    Changes(Vec<Change>),
    /// Another scheduler is in charge, and the fault names it.
    Standby(Fault),
}

/// An external scheduler's session. The scheduler is in charge for as long as the connection lasts.
///
/// A client sends heartbeats only while a request is open, and no request outlives a call here. So
/// a scheduler that waits for changes stays in charge, and one that hangs is replaced.
pub struct SchedulerRole {
    client: Client,
    name: String,
    /// Whether the caller has had every change since this scheduler last took charge.
    is_in_sync: bool,
}

impl Client {
    /// Prepares a scheduler's session, which the first [`SchedulerRole::next`] joins. A name in the
    /// access file wins over this one.
    pub fn scheduler(&self, name: impl Into<String>) -> SchedulerRole {
        SchedulerRole { client: self.clone(), name: name.into(), is_in_sync: false }
    }
}

impl SchedulerRole {
    /// Waits for changes, and joins first if this scheduler is not in charge. `timeout` bounds the
    /// wait for a change, and not that for an absent controller. It may be called again after an
    /// error.
    pub fn next(&mut self, timeout: Option<Duration>) -> Result<SchedulerUpdate> {
        let was_in_sync = std::mem::take(&mut self.is_in_sync);
        let update = match was_in_sync.then(|| self.changes(timeout)) {
            Some(Err(error)) if error.is(FaultKind::Conflict) => self.join(),
            Some(changes) => changes.map(SchedulerUpdate::Changes),
            None => self.join(),
        };
        match update {
            Err(Error::Refused(fault)) if fault.kind == FaultKind::Conflict => {
                std::thread::sleep(timeout.map_or(STANDBY_PAUSE, |most| most.min(STANDBY_PAUSE)));
                Ok(SchedulerUpdate::Standby(fault))
            }
            update => {
                self.is_in_sync = update.is_ok();
                update
            }
        }
    }

    fn join(&self) -> Result<SchedulerUpdate> {
        self.client.command(Request::Join(Join::Scheduler { name: self.name.clone() })).wait()?;
        self.changes(Some(Duration::ZERO)).map(SchedulerUpdate::Whole)
    }

    fn changes(&self, timeout: Option<Duration>) -> Result<Vec<Change>> {
        let first = match timeout {
            Some(Duration::ZERO) => self.page(false).wait(),
            None => self.page(true).wait(),
            Some(timeout) => {
                let mut page = self.page(true);
                page.wait_timeout(timeout).unwrap_or_else(|| page.interrupt())
            }
        };
        let (mut changes, mut more) = match first {
            Err(error) if error.is(FaultKind::Withdrawn) => return Ok(Vec::new()),
            page => page?,
        };
        while more {
            let page;
            (page, more) = self.page(false).wait()?;
            changes.extend(page);
        }
        Ok(changes)
    }

    fn page(&self, wait: bool) -> Pending<(Vec<Change>, bool)> {
        let extract = expecting!(Reply::Changes { changes, more } => (changes, more));
        self.client.query(Query::Changes { wait }, extract)
    }

    /// Sends decisions, and returns those that were refused, by position. The call blocks, since
    /// updates show the decisions' effects only once they are answered. A `Conflict` error means
    /// that this scheduler is no longer in charge.
    pub fn dispatch(&mut self, decisions: &[Decision]) -> Result<Vec<(usize, Fault)>> {
        let (mut refused, mut sent) = (Vec::new(), 0);
        while sent < decisions.len() {
            let batch = first_batch(&decisions[sent..]);
            let extract = expecting!(Reply::Decided(refused) => refused);
            let answer = self.client.request(Request::JobDispatch(batch.into()), extract).wait()?;
            refused.extend(answer.into_iter().map(|(at, fault)| (sent + at as usize, fault)));
            sent += batch.len();
        }
        Ok(refused)
    }

    /// Sets reasons that are shown in place of the built-in ones, for as long as this scheduler is
    /// in charge.
    pub fn set_reasons(&self, reasons: Vec<(JobId, Explanation)>) -> Pending<()> {
        self.client.command(Request::SetPReason(reasons))
    }

    pub fn clear_reasons(&self, jobs: Vec<JobId>) -> Pending<()> {
        self.client.command(Request::ClrPReason(jobs))
    }
}

/// As many of the decisions as one request may carry, and at least one. `decisions` must not be
/// empty.
fn first_batch(decisions: &[Decision]) -> &[Decision] {
    let mut elements = 0;
    let fitting = decisions.iter().take_while(|decision| {
        elements += match decision {
            Decision::Start { count, .. } | Decision::Prefetch { count, .. } => {
                (*count).max(1).into()
            }
            _ => 1,
        };
        elements <= ELEMENTS_PER_DISPATCH
    });
    &decisions[..fitting.count().max(1)]
}

#[cfg(test)]
mod tests {
    use xce_model::scheduler_interface::DemandId;

    use super::*;

    #[test]
    fn a_batch_keeps_to_the_limit_and_is_never_empty() {
        let demand = DemandId { job: JobId(1), variant: 0 };
        let start = |count| Decision::Start { demand, host: "n1".into(), count };
        assert_eq!(first_batch(&[60_000, 40_000, 1].map(start)).len(), 2);
        assert_eq!(first_batch(&[200_000, 1].map(start)).len(), 1);
    }
}
