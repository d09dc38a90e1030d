//! The site's side of parallel and elastic jobs.

use xce_model::AttemptId;
use xce_model::scheduler_interface::{Activity, Allocation, Change, ElasticBounds};

use crate::site::{Running, STOP_TIME, Site};

impl Site {
    fn members(&self, whole: AttemptId) -> impl Iterator<Item = &Running> {
        self.running.iter().filter(move |running| running.allocation.attempt.whole() == whole)
    }

    pub fn start_parallel(&mut self, job: xce_model::JobId, placements: &[(String, u32)]) {
        let (demand, run) = self.jobs[job.0 as usize].clone();
        assert!(demand.shape.layout.unwrap().allows_start(placements), "{placements:?}");

        let whole = self.begin(job);
        self.gangs.insert(whole, self.now + run);
        self.add_members(whole, placements);
    }

    pub fn grow(&mut self, whole: AttemptId, placements: &[(String, u32)]) {
        // A victim's job may have been told to grow earlier in the same pass, but never later.
        let bounds = self.bounds(whole).expect("only an elastic job that goes on may grow");
        let layout = bounds.shape.layout.unwrap();
        let tasks: u32 = placements.iter().map(|(_, tasks)| tasks).sum();
        assert!(
            layout.allows_shares(placements)
                && tasks <= bounds.room * layout.member_tasks().unwrap()
        );
        self.add_members(whole, placements);
    }

    fn add_members(&mut self, whole: AttemptId, placements: &[(String, u32)]) {
        let mut shape = self.jobs[whole.job.0 as usize].0.shape.clone();
        let (layout, end) = (shape.layout.unwrap(), self.gangs[&whole]);
        let late = self.now.since(end - self.jobs[whole.job.0 as usize].1);
        std::sync::Arc::make_mut(&mut shape).time_limit =
            shape.time_limit.map(|limit| limit - late);
        for (host, tasks) in placements {
            let slots = layout.member_tasks().unwrap_or(*tasks);
            for _ in 0..tasks / slots {
                let allocations = self.scheduler.allocations();
                let grant = allocations.admit(
                    &shape,
                    whole,
                    (allocations.id(host).unwrap(), slots),
                    None,
                    self.now,
                );
                let grant = grant.expect("the controller would refuse this");
                self.attempts += 1;
                let attempt = AttemptId { member: self.attempts, ..whole };
                let allocation =
                    Allocation::started(attempt, host.clone(), shape.clone(), grant, self.now);
                self.add_running(allocation, slots, end);
            }
        }
        self.publish_bounds(whole);
    }

    /// The attempt's bounds, or `None` unless it is elastic and at least its least members stay.
    fn bounds(&self, whole: AttemptId) -> Option<ElasticBounds> {
        let shape = self.jobs[whole.job.0 as usize].0.shape.clone();
        let (min, max) = shape.layout?.range()?;
        let staying = self.members(whole).filter(|it| it.allocation.activity != Activity::Stopping);
        let surplus = (staying.count() as u32).checked_sub(min)?;
        Some(ElasticBounds {
            shape,
            missing: 0,
            is_owed: false,
            room: max - self.members(whole).count() as u32,
            surplus,
        })
    }

    fn publish_bounds(&mut self, attempt: AttemptId) {
        self.scheduler.handle(&Change::ElasticBounds { attempt, bounds: self.bounds(attempt) });
    }

    /// Stops a member. If the job cannot spare it, the whole job is requeued, which `may_requeue`
    /// must allow.
    pub fn remove_member(&mut self, member: AttemptId, may_requeue: bool) {
        let whole = member.whole();
        let is_spare = self.bounds(whole).is_some_and(|bounds| bounds.surplus > 0);
        assert!(is_spare || may_requeue, "{member} cannot be spared");
        let all = self.members(whole).map(|running| running.allocation.attempt);
        let end = Some(self.now + STOP_TIME);
        for leaver in all.filter(|&other| other == member || !is_spare).collect::<Vec<_>>() {
            self.edit(leaver, |running| {
                (running.allocation.activity, running.end) = (Activity::Stopping, end)
            });
        }
        if !is_spare {
            self.requeued.insert(whole);
        }
        self.publish_bounds(whole);
    }

    pub fn member_ended(&mut self, whole: AttemptId) {
        let is_over = self.gangs[&whole] <= self.now;
        if self.members(whole).next().is_none() && self.requeued.remove(&whole) {
            self.add_waiting(whole.job, 1);
        }
        let bounds = self.bounds(whole).filter(|_| !is_over);
        self.scheduler.handle(&Change::ElasticBounds { attempt: whole, bounds });
    }

    /// The elastic jobs that could take another member on some host, were nothing set aside.
    pub fn able_to_grow(&self) -> impl Iterator<Item = AttemptId> {
        let allocations = self.scheduler.allocations();
        self.gangs.keys().copied().filter(move |&whole| {
            self.bounds(whole).filter(|bounds| bounds.room > 0).is_some_and(
                |ElasticBounds { shape, .. }| {
                    let slots = shape.layout.and_then(|layout| layout.member_tasks()).unwrap();
                    (0..allocations.hosts.len()).any(|id| {
                        allocations.admit(&shape, whole, (id, slots), None, self.now).is_ok()
                    })
                },
            )
        })
    }
}
