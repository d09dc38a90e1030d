//! Starting attempts and their members. An attempt starts on all of its hosts, or on none.

use std::sync::Arc;

use xce_model::allocations::Trial;
use xce_model::fault::Fault;
use xce_model::resources::Grant;
use xce_model::scheduler_interface::{Allocation, DemandId};
use xce_model::shape::Shape;
use xce_model::{AttemptId, JobId};

use super::{State, stale};
use crate::state::command::{ElementPlacement, MemberPlacement};
use crate::state::jobs::lookup::no_such_job;
use crate::state::jobs::{Attempt, Intent, Job, MemberPhase, Status};

impl State {
    /// Starts each element that the rules allow, and fails if that is not all of them.
    pub(super) fn start(
        &mut self,
        demand: DemandId,
        placements: Vec<ElementPlacement>,
    ) -> Result<(), Fault> {
        let job = self.job(demand.job).ok_or_else(|| stale(no_such_job(demand.job.into())))?;
        let shape = Shape { former_hosts: None, ..job.shape(demand.variant) };
        let shape = self.jobs.share_shape(shape);
        let (mut started, mut result) = (Vec::new(), Ok(()));
        for placement in placements {
            match self.start_element(demand, &shape, placement) {
                Ok(members) => started.extend(members),
                Err(refusal) => result = result.and(Err(refusal)),
            }
        }
        if !started.is_empty() {
            self.settle_in_queue(demand);
        }
        self.order_starts(&started);
        result
    }

    /// Starts one element, and returns the ids of the new attempt's members.
    fn start_element(
        &mut self,
        demand: DemandId,
        shape: &Arc<Shape>,
        ElementPlacement { index, members }: ElementPlacement,
    ) -> Result<Vec<AttemptId>, Fault> {
        let job = &self.jobs[demand.job];
        let may_start = job.is_ready(demand.variant, index) && job.allowance() > 0;
        let Some(first) = members.first().filter(|_| may_start) else {
            self.demanded(demand)?;
            return Err(stale(format!("job {} has fewer elements ready", demand.job)));
        };
        let grants = self.admit_elements(demand.job, shape, &[&members])?;
        let whole = self.add_attempt(demand.job, index, shape, first.host.clone());
        self.jobs.edit(demand.job).set_former_hosts(index, None);
        self.count_as_running(whole);
        Ok(self.add_members(whole, members, grants))
    }

    /// Makes the element's next attempt, which has no members yet.
    pub(super) fn add_attempt(
        &mut self,
        job: JobId,
        index: u32,
        shape: &Arc<Shape>,
        host: String,
    ) -> AttemptId {
        let record = self.jobs.edit(job);
        let number = record.attempts_made(index) + 1;
        let attempt = Attempt::new(number, shape.clone(), host, self.out.now);
        record.progress_mut().attempts.insert(index, Arc::new(attempt));
        AttemptId { job, index, number, member: 0 }
    }

    fn count_as_running(&mut self, whole: AttemptId) {
        let job = self.jobs.edit(whole.job);
        job.count_attempt(whole.index, whole.number);
        job.results.set_one(whole.index, Status::Running);
    }

    /// Gives a prefetched attempt its resources, and takes it out of its host's prefetch queue.
    pub(super) fn promote_prefetched(&mut self, id: AttemptId) {
        self.leave_prefetch_queue(id);
        self.count_as_running(id);
        let attempt = self.jobs.edit_attempt(id);
        attempt.members[0].phase = MemberPhase::Assigned;
        if attempt.intent == Some(Intent::Hold) {
            // The hold came too late.
            attempt.intent = None;
        }
        self.publish_member(id);
    }

    /// Allocates admitted members, and returns their ids. Their workers have yet to be told.
    pub(super) fn add_members(
        &mut self,
        whole: AttemptId,
        members: Vec<MemberPlacement>,
        grants: Vec<Grant>,
    ) -> Vec<AttemptId> {
        let (attempt, now) = (self.jobs.edit_attempt(whole), self.out.now);
        let mut newcomers = Vec::with_capacity(members.len());
        for (MemberPlacement { host, tasks, .. }, grant) in members.into_iter().zip(grants) {
            let member = attempt.add_member((host, tasks), grant, MemberPhase::Assigned, now);
            newcomers.push(AttemptId { member, ..whole });
        }
        let is_parallel = attempt.gang.is_some();
        if is_parallel {
            let held = attempt.held();
            attempt.granted.resources.raise_to(&held);
        }
        if attempt.shape.host_lost_after.is_some() {
            // The leader starts to time the renewals of these hosts.
            for member in &attempt.members[attempt.members.len() - newcomers.len()..] {
                self.hosts.unsettle(&member.host);
            }
        }
        for &id in &newcomers {
            self.publish_member(id);
        }
        if is_parallel {
            self.announce_roster(whole, newcomers.len());
            self.settle_attempt(whole);
        }
        newcomers
    }

    /// Whether all of a new job's elements can start as placed.
    pub(super) fn can_start(&mut self, job: &Job, placements: &[ElementPlacement]) -> bool {
        let shape = Arc::new(job.shape(0));
        let elements = job.results.counts().total().min(job.allowance());
        let is_complete = shape.layout.is_some() || placements.len() as u64 == elements;
        let members = Vec::from_iter(placements.iter().map(|it| &it.members[..]));
        is_complete && self.admit_elements(job.id, &shape, &members).is_ok()
    }

    /// The grants of new elements' members, if all of the elements can start together. The
    /// allocations are left as they were.
    fn admit_elements(
        &mut self,
        job: JobId,
        shape: &Arc<Shape>,
        elements: &[&[MemberPlacement]],
    ) -> Result<Vec<Grant>, Fault> {
        let (mut trial, mut grants) = (Trial::default(), Vec::new());
        let admitted = elements.iter().enumerate().try_for_each(|(position, members)| {
            let (whole, more_follow) = (trial.new_attempt(job), position + 1 < elements.len());
            grants.extend(self.admit_on_trial(&mut trial, (whole, shape), members, more_follow)?);
            Ok(())
        });
        trial.roll_back(&mut self.out.allocations);
        admitted.map(|()| grants)
    }

    /// The grants of further members of a running attempt. The allocations are left as they were.
    pub(super) fn admit_members(
        &mut self,
        attempt: (AttemptId, &Arc<Shape>),
        members: &[MemberPlacement],
    ) -> Result<Vec<Grant>, Fault> {
        let mut trial = Trial::default();
        let grants = self.admit_on_trial(&mut trial, attempt, members, false);
        trial.roll_back(&mut self.out.allocations);
        grants
    }

    /// Checks that new members lie in one domain with each other and with the attempt's present ones.
    fn check_within(
        &self,
        whole: AttemptId,
        shape: &Shape,
        new: &[MemberPlacement],
    ) -> Result<(), Fault> {
        let Some(level) = &shape.within else { return Ok(()) };
        let levels = self.conf().levels_down_to(level);
        let present = self.jobs.attempt(whole).and_then(|attempt| attempt.members.first());
        let hosts = present.map(|it| &it.host).into_iter().chain(new.iter().map(|it| &it.host));
        let mut domains =
            hosts.map(|name| self.allocations().host(name).map(|host| host.domain(levels)));
        let first = domains.next().flatten();
        match domains.all(|domain| domain == first) {
            true => Ok(()),
            false => Err(stale(format!("job {} must stay within one {level}", whole.job))),
        }
    }

    /// Each member is allocated on trial if another follows, since the two may draw on the same
    /// host or the same shared resource.
    fn admit_on_trial(
        &mut self,
        trial: &mut Trial,
        (whole, shape): (AttemptId, &Arc<Shape>),
        members: &[MemberPlacement],
        more_follow: bool,
    ) -> Result<Vec<Grant>, Fault> {
        self.check_within(whole, shape, members)?;
        let (mut grants, now) = (Vec::with_capacity(members.len()), self.out.now);
        for MemberPlacement { host, tasks, gpus } in members {
            let id = self.host_id(host)?;
            let grant = self.allocations().admit(shape, whole, (id, *tasks), Some(gpus), now);
            let grant = grant.map_err(|refusal| stale(format!("on {host}, {refusal}")))?;
            if more_follow || grants.len() + 1 < members.len() {
                let attempt = if shape.layout.is_some() { trial.new_member(whole) } else { whole };
                let allocation =
                    Allocation::started(attempt, host.clone(), shape.clone(), grant.clone(), now);
                trial.allocate(&mut self.out.allocations, id, allocation);
            }
            grants.push(grant);
        }
        Ok(grants)
    }
}
