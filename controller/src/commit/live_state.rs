//! The state and the scheduler, which the commit thread writes and the other threads read.

use std::sync::Arc;
use std::time::Duration;

use xce_model::cluster::{CandidateInfo, Timing};
use xce_model::fault::{Fault, FaultKind};
use xce_model::job::Explanation;
use xce_model::shape::Shape;
use xce_model::{JobId, Timestamp};
use xce_protocol::message::{Redirect, Reply, Report};
use xce_scheduler::{PendingDiagnosis, PendingReason, Scheduler, unschedulable_reason};

use super::own_leases::Renewals;
use super::{Clock, SharedScheduler};
use crate::state::{
    Command, Dispatch, ElementPlacement, HostConnection, Job, Preview, Snapshot, State,
    SubmitCommand,
};
use crate::store::Position;
use crate::tokens::TokenMint;

/// Of a bulk submission, this many jobs are looked at for warnings.
const JOBS_WARNED_ABOUT: usize = 8;

/// Readers hold the lock on this for one page of results at most, and never while they read
/// history.
pub struct LiveState {
    pub state: State,
    pub scheduler: Arc<SharedScheduler>,
    /// The last log entry that the state includes.
    pub applied: Position,
    pub role: RaftRole,
    /// This controller has applied an entry of the present leader's, and every entry that it knows
    /// to be committed.
    pub(super) is_caught_up: bool,
    /// The rows of `xcectl cluster`, which only a leader keeps up to date.
    pub candidates: Vec<CandidateInfo>,
    /// The cluster's clock, as of the commit thread's last round.
    pub clock: Clock,
    pub(super) renewals: Renewals,
}

#[derive(Debug, Clone, PartialEq)]
pub enum RaftRole {
    /// No other controller can have taken over before the uptime `lease`.
    Leader {
        term: u64,
        lease: Duration,
    },
    Follower(Redirect),
}

impl RaftRole {
    /// The term in which this controller leads, if its lease still holds.
    pub fn sure_term(&self, uptime: Duration) -> Option<u64> {
        match *self {
            Self::Leader { term, lease } if uptime < lease => Some(term),
            _ => None,
        }
    }
}

impl LiveState {
    #[cfg(test)]
    pub fn new(state: State, applied: Position) -> Self {
        let scheduler = scheduler_for(&state.snapshot());
        Self::of(state, scheduler, applied)
    }

    /// Builds the state and the scheduler on two threads, since each takes a while with a long
    /// queue.
    pub fn load(stored: Snapshot, tokens: TokenMint, applied: Position) -> Self {
        let copy = stored.clone();
        let (state, scheduler) = std::thread::scope(|scope| {
            let state = scope.spawn(|| State::new(copy, tokens));
            let scheduler = scheduler_for(&stored);
            (state.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)), scheduler)
        });
        Self::of(state, scheduler, applied)
    }

    fn of(state: State, scheduler: Scheduler, applied: Position) -> Self {
        let why = "the controller is starting".into();
        let role = RaftRole::Follower(Redirect { leader: None, why });
        let (candidates, clock, renewals) = Default::default();
        let scheduler = Arc::new(SharedScheduler::new(scheduler));
        Self { state, scheduler, applied, role, is_caught_up: false, candidates, clock, renewals }
    }

    /// The cluster's time.
    pub fn now(&self, machine: Clock) -> Timestamp {
        let mut clock = self.clock;
        clock.advance(machine, self.state.now());
        clock.wall
    }

    /// Whether this controller leads or follows a leader, so that its state is about as new as any.
    pub fn is_settled(&self) -> bool {
        self.is_caught_up && !matches!(self.role, RaftRole::Follower(Redirect { leader: None, .. }))
    }

    /// Succeeds if the state holds all that any controller has acknowledged until now.
    pub fn check_current(&self, uptime: Duration) -> Result<(), Fault> {
        match self.role.sure_term(uptime) {
            Some(_) => Ok(()),
            None => Err(FaultKind::Again.because("the controller is not sure that it still leads")),
        }
    }

    /// Grants a worker its lease, and gives a command to log if the worker has given up a longer one.
    /// Only a controller that is sure to lead may call this, since any later leader counts a host's
    /// absence from its own election.
    pub fn renew_lease(
        &self,
        from: HostConnection,
        left: Option<Duration>,
        uptime: Duration,
    ) -> Result<(Reply, Option<Command>), Fault> {
        let (host, lease) = (self.state.hosts().current(&from)?, self.state.conf().timing.lease());
        let has_shortened = !host.lost_after.is_zero() && left.is_some_and(|left| left <= lease);
        self.renewals.record(&from, uptime)?;
        let reply = match self.state.own_waits_on(&from.host).flatten().min() {
            Some(wait) => Reply::OwnLeases { length: lease, shortest: Timing::lease_within(wait) },
            None => Reply::Lease(lease),
        };
        Ok((reply, has_shortened.then_some(Command::LeaseShortened(from))))
    }

    /// The hosts on which a new job would start at once, or why it would not. `None` for a repeat.
    pub(super) fn probe(
        &self,
        submit: &SubmitCommand,
        now: Timestamp,
    ) -> Result<Option<Placed>, Fault> {
        Ok(match self.state.preview(submit, now)? {
            Preview::Repeat => None,
            Preview::Demands(demand, indexes) => {
                let hosts = self.scheduler.write().probe(&demand, now);
                let hosts = hosts.map_err(|why| self.with_nearest_name(&demand.shape, *why));
                Some(hosts.map(|hosts| self.state.resolve_new(&demand.shape, indexes, &hosts)))
            }
            Preview::Waits(job) => {
                job.nearest_to_starting().and_then(|i| job.obstacle(i, now)).map(Err)
            }
        })
    }

    /// On a quiet cluster, one job is placed in the entry that submits it, which saves it a sync.
    pub(super) fn place_early(
        &self,
        submit: &SubmitCommand,
        now: Timestamp,
    ) -> Option<Vec<ElementPlacement>> {
        let is_single = matches!(&submit.jobs[..], [job] if job.options.array().is_none_or(|array| array.indexes.len() == 1));
        match is_single.then(|| self.state.preview(submit, now))? {
            Ok(Preview::Demands(demand, indexes)) => {
                let hosts = self.scheduler.try_write()?.place_if_quiet(&demand, now)?;
                Some(self.state.resolve_new(&demand.shape, indexes, &hosts))
            }
            _ => None,
        }
    }

    /// Places the next job of a chain in the write that records its predecessor's end. The decision
    /// is checked when it is applied, so a wrong guess does no harm.
    pub(super) fn place_successor(
        &self,
        host: &str,
        reports: &[Report],
        now: Timestamp,
    ) -> Option<Dispatch> {
        let mut others = reports.iter().filter(|report| !matches!(report, Report::Started { .. }));
        let (Some(Report::Ended { attempt, outcome }), None) = (others.next(), others.next())
        else {
            return None;
        };
        let (demand, index) =
            outcome.is_success().then(|| self.state.jobs().sole_dependant(attempt.job))??;
        let host = self.scheduler.try_write()?.place_dependant(&demand, host, now)?;
        Some(self.state.resolve_successor((&demand, index), &host, *attempt))
    }

    /// The scheduler's reason, with a guess at what was meant if no host has what the job names.
    pub(super) fn with_nearest_name(&self, shape: &Shape, why: PendingDiagnosis) -> Explanation {
        let may_be_misspelt = matches!(
            why.reason,
            PendingReason::Mismatch(_)
                | PendingReason::TooLarge { .. }
                | PendingReason::TooFewShared { .. }
        );
        let mut explanation = Explanation::from(why);
        if may_be_misspelt {
            explanation.reason.text += &self.state.allocations().nearest_name(shape);
        }
        explanation
    }

    pub(super) fn warnings(&self, ids: &[JobId]) -> Vec<String> {
        let jobs = ids.iter().take(JOBS_WARNED_ABOUT).filter_map(|&id| self.state.job(id));
        let is_untried = |job: &Job| job.progress().is_none_or(|it| it.highest_attempt == 0);
        let jobs = Vec::from_iter(jobs);
        let mut warnings = Vec::from_iter(
            jobs.iter().filter(|job| is_untried(job)).filter_map(|job| self.warning(job)),
        );
        if !self.state.conf().notify.has_channel()
            && jobs.iter().any(|job| !job.spec.options.notified_events().is_empty())
        {
            warnings.push("no message will be sent, as the site has not set up [notify]".into());
        }
        warnings
    }

    fn warning(&self, job: &Job) -> Option<String> {
        let (id, shape) = (job.id, job.shape(0));
        if job.ended_at.is_some() {
            return Some(format!("job {id} is cancelled: {}", job.info().reason?.text));
        }
        let why = unschedulable_reason(self.state.allocations(), &shape);
        let why = why.filter(|_| self.provisioners_for(&shape).next().is_none())?;
        let near = self.state.allocations().nearest_name(&shape);
        let cause = self.why_no_provisioner_helps(&shape);
        Some(format!("job {id} will wait: it {why}{near}{cause}"))
    }
}

fn scheduler_for(stored: &Snapshot) -> Scheduler {
    let mut scheduler = Scheduler::default();
    for change in stored.all_changes() {
        scheduler.handle(&change);
    }
    scheduler
}

type Placed = Result<Vec<ElementPlacement>, Explanation>;
