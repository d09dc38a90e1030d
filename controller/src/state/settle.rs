//! What follows from edits to jobs and hosts, worked out once at the end of each command.

use std::sync::Arc;

use xce_model::event::EventKind;
use xce_model::job::{Environment, JobState};
use xce_model::schedule::{Change, DemandId};
use xce_model::{JobId, Timestamp};

use super::depend::Edge;
use super::{Archived, Job, State, view};

impl State {
    /// A job to change. It must be in memory.
    pub(super) fn edit(&mut self, id: JobId) -> &mut Job {
        if self.unsettled_jobs.insert(id) {
            self.index(&self.stored.jobs[&id].clone(), false);
        }
        Arc::make_mut(self.stored.jobs.get_mut(&id).expect("the caller has looked the job up"))
    }

    /// Takes in a new job, or one that comes back from history.
    pub(super) fn insert(&mut self, job: Arc<Job>, environment: &Arc<Environment>) {
        let entry = self.stored.environments.entry(job.environment);
        entry.or_insert_with(|| (environment.clone(), 0)).1 += 1;
        self.dependants.extend(Edge::all_of(&job));
        self.unsettled_jobs.insert(job.id);
        job.ended_at.is_none().then(|| self.loads.add(&job));
        self.stored.jobs.insert(job.id, job);
    }

    /// Enters a job in the indexes that follow its state, or takes it out while it is edited.
    fn index(&mut self, job: &Job, present: bool) {
        let id = job.id;
        if let Some(at) = job.ended_at {
            if present {
                self.ended.insert((at, id))
            } else {
                self.ended.remove(&(at, id))
            };
            return;
        }
        if job.spec.options.attach().is_some() {
            if present {
                self.attached.insert(id)
            } else {
                self.attached.remove(&id)
            };
        }
        if job.has_sets() {
            if present {
                self.with_sets.insert(id)
            } else {
                self.with_sets.remove(&id)
            };
        }
        let (queue, counts) = (job.queue(), job.results.counts());
        let totals = match self.counts.get_mut(queue) {
            Some(totals) => totals,
            None => self.counts.entry(queue.into()).or_default(),
        };
        for state in JobState::ALL {
            if present { totals[state] += counts[state] } else { totals[state] -= counts[state] }
        }
    }

    pub(super) fn settle(&mut self) {
        // Hosts first, as starting what waits in a backlog edits jobs.
        for name in std::mem::take(&mut self.unsettled_hosts) {
            self.settle_backlog(&name);
            self.effects.hosts.push(name);
        }
        self.unsettled_hosts.clear();
        for user in std::mem::take(&mut self.unsettled_users) {
            let usage = self.stored.users[&user].usage.clone();
            self.publish(Change::Usage { user, usage });
        }
        while let Some(id) = self.unsettled_jobs.first().copied() {
            self.settle_job(id);
        }
    }

    fn settle_job(&mut self, id: JobId) {
        let now = self.stored.now;
        let job = self.edit(id);
        let wakeup = job.unblock(now);
        let (ended, had_ended) = (job.results.has_ended(), job.ended_at.is_some());
        self.wakeups.extend(wakeup.map(|at| (at, id)));
        if ended != had_ended {
            self.mark_end(id, ended.then_some(now));
        }
        self.unsettled_jobs.remove(&id);
        let job = self.stored.jobs[&id].clone();
        self.index(&job, true);
        for variant in job.variant_numbers() {
            let removed = Change::DemandRemoved(DemandId { job: id, variant });
            self.publish(self.stored.demand(&job, variant).map_or(removed, Change::Demand));
        }
        self.effects.jobs.push((id, ended));
        self.inform_dependants(&job);
    }

    /// Records that a job has ended, or that it is live again.
    fn mark_end(&mut self, id: JobId, ended_at: Option<Timestamp>) {
        for edge in Edge::all_of(&self.stored.jobs[&id]).filter(|_| ended_at.is_some()) {
            self.dependants.remove(&edge);
        }
        let job = self.edit(id);
        job.ended_at = ended_at;
        if ended_at.is_some() {
            job.waits.clear();
        }
        let job = self.stored.jobs[&id].clone();
        self.stored.keys.mark_end(&job);
        if ended_at.is_some() {
            self.loads.remove(&job)
        } else {
            self.loads.add(&job)
        }
        if ended_at.is_some() {
            let (exit, reason) = view::overall_verdict(&job.results);
            let state = job.results.counts().overall();
            self.event(EventKind::Ended { job: id.into(), state, exit, reason });
            if state == JobState::Failed {
                self.stop_flow_of(&job);
            }
            let environment = self.stored.environments[&job.environment].0.clone();
            self.effects.archive.push(Archived::Job(job, environment));
        }
    }

    pub(super) fn rebuild_indexes(&mut self) {
        for change in self.stored.cluster_changes() {
            self.allocations.handle(&change);
        }
        for (&id, job) in &self.stored.jobs.clone() {
            self.index(job, true);
            job.ended_at.is_none().then(|| self.loads.add(job));
            self.dependants.extend(Edge::all_of(job));
            let delayed = job.progress().and_then(|progress| progress.delayed.first());
            let times = job.begin().into_iter().chain(delayed.map(|(until, _)| *until));
            let now = self.stored.now;
            // A start time that has passed may not have been acted on yet.
            let blocked = job.results.count(super::Status::Blocked) > 0;
            self.wakeups.extend(times.filter(|_| blocked).map(|at| (at.max(now), id)));
            let deadlines = job.attempts().filter_map(|(_, attempt)| attempt.gang_deadline());
            self.wakeups.extend(deadlines.map(|at| (at, id)));
        }
    }
}
