//! What follows from changes to jobs and hosts, worked out once at the end of each command.

use xce_model::event::EventKind;
use xce_model::job::{JobState, Reason};
use xce_model::scheduler_interface::Change;
use xce_model::text::printable;
use xce_model::{JobId, Timestamp};

use super::State;
use crate::state::cluster::Rule;
use crate::state::effects::{Archived, Effects};
use crate::state::jobs::{Job, Status, Unsatisfiable, view};

impl State {
    /// Works out what follows from the commands since the last call, and takes their effects. This
    /// is the second half of [`Self::apply`].
    pub fn settle(&mut self) -> Effects {
        // Hosts come first, as starting what waits in a prefetch queue changes jobs.
        for name in self.hosts.take_unsettled() {
            self.settle_prefetch_queue(&name);
            self.out.effects.hosts.push(name);
        }
        // Settling marked those hosts again, but they have just been published as they now are.
        self.hosts.take_unsettled();
        for change in self.accounts.take_usage_changes() {
            self.out.change(change);
        }
        if let Some(change) =
            self.accounts.take_spent_change(&self.cluster.conf().accounts, self.out.now)
        {
            self.out.change(change);
        }
        while let Some(id) = self.jobs.first_unsettled() {
            self.settle_job(id);
        }
        self.queue_notices();
        std::mem::take(&mut self.out.effects)
    }

    fn settle_job(&mut self, id: JobId) {
        self.update_auto_mem(id);
        let (job, now) = (self.jobs.edit(id), self.out.now);
        let wakeup = job.unblock(now);
        let changed = job.results.take_changed();
        let demands = job.take_changed_demands(&changed);
        let (ended, had_ended) = (job.results.has_ended(), job.ended_at.is_some());
        if let Some(at) = wakeup {
            self.jobs.wake_at(at, id);
        }
        if ended != had_ended {
            let last_end = self.jobs[id].progress().and_then(|progress| progress.last_end);
            let last_end = last_end.filter(|_| self.cluster.follows(Rule::EndIsTheLastAttempts));
            self.mark_end(id, ended.then(|| last_end.unwrap_or(now)));
        }
        let job = self.jobs.settle(id);
        for demand_id in demands {
            self.out.change(match self.accounts.demand(&job, demand_id.variant) {
                Some(demand) => Change::Demand(demand),
                None => Change::DemandRemoved(demand_id),
            });
        }
        self.out.effects.jobs.push((id, ended));
        let unsatisfiable = self.jobs.inform_dependants(&job, &changed);
        self.end_unsatisfiable(unsatisfiable);
    }

    pub(super) fn end_unsatisfiable(&mut self, all: Vec<Unsatisfiable>) {
        for Unsatisfiable { job, elements, reason } in all {
            let waiting = elements & self.jobs[job].results.with_any(Status::WAITING);
            self.end_waiting(job, &waiting, reason);
        }
    }

    /// Records that a job has ended, or that it is live again.
    fn mark_end(&mut self, id: JobId, ended_at: Option<Timestamp>) {
        self.jobs.set_end(id, ended_at);
        let job = self.jobs[id].clone();
        self.accounts.keys.mark_end(&job);
        if ended_at.is_none() {
            return self.accounts.quotas.add(&job);
        }
        self.accounts.quotas.remove(&job);
        let (exit, reason) = view::overall_completion(&job.results);
        let state = job.results.counts().overall();
        self.out.event(EventKind::Ended { job: id.into(), state, exit, reason });
        if state == JobState::Failed {
            self.stop_flow_of(&job);
        }
        self.archive(id);
    }

    pub(super) fn archive(&mut self, id: JobId) {
        let job = &self.jobs[id];
        if let Some(environment) = self.jobs.environment(job.environment) {
            self.out.effects.archive.push(Archived::Job(job.clone(), environment.clone()));
        }
    }

    /// After a workflow's step has failed, nothing more of that run starts. Steps that are running
    /// may finish, as their results will be of use to the next run.
    fn stop_flow_of(&mut self, failed: &Job) {
        let Some(step) = failed.spec.options.step().filter(|step| !step.keep_going) else { return };
        let text = format!("step {} (job {}) failed", printable(failed.spec.name()), failed.id);
        for id in self.jobs.take_waiting_steps(step.known_stages()) {
            let waiting = self.jobs[id].results.with_any(Status::WAITING);
            self.end_waiting(id, &waiting, Reason::new("dependency_failed", &text));
        }
    }
}
