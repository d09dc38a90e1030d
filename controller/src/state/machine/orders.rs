//! Telling workers what to do with attempts, and schedulers what their members now hold.
//!
//! A verb acts on a whole attempt, and spreads from there to each of its members.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use xce_model::job::{JobOption, JobSpec, SomeInputs, StopCause};
use xce_model::scheduler_interface::Change;
use xce_model::{AttemptId, JobId};
use xce_protocol::message::{Action, JobLaunch, Order};

use super::State;
use crate::state::jobs::{Intent, MemberPhase, Offload, Pause};

/// The most assignments and roster entries in one order, which must fit a frame.
const ENTRIES_PER_ORDER: usize = 8192;

impl State {
    pub(super) fn launch_of(&self, id: JobId) -> Arc<JobLaunch> {
        let job = &self.jobs[id];
        let queue = self.conf().queue(job.queue());
        let environment = self.jobs.environment(job.environment);
        Arc::new(JobLaunch {
            job: id,
            user: job.user.to_string(),
            queue: job.queue().into(),
            spec: spec_for_workers(&job.spec),
            environment: environment.expect("a job in memory keeps its environment").clone(),
            token: self.tokens.token(id),
            queue_pre_exec: queue.and_then(|queue| queue.pre_exec.clone()),
            queue_post_exec: queue.and_then(|queue| queue.post_exec.clone()),
            gpu_idle_timeout: queue.and_then(|queue| queue.gpu_idle_timeout).map(|span| span.0),
            dependency_results: Vec::new(),
        })
    }

    pub(super) fn inputs_of(
        &self,
        id: JobId,
        indexes: impl IntoIterator<Item = u32>,
    ) -> SomeInputs {
        self.jobs[id].spec.options.inputs().map(|inputs| inputs.of(indexes)).unwrap_or_default()
    }

    /// Orders the hosts to start these members, which are all of one job.
    pub(super) fn order_starts(&mut self, members: &[AttemptId]) {
        let Some(first) = members.first() else { return };
        let launch = self.launch_of(first.job);
        let mut by_host = BTreeMap::<&str, Vec<_>>::new();
        for &id in members {
            if let Some((attempt, member)) = self.jobs.member(id) {
                let notes = self.jobs[id.job].notes(id.index);
                let assignment =
                    attempt.assignment(member, notes.map_or(0, |notes| notes.unstarted_attempts));
                by_host.entry(&member.host).or_default().push((id, assignment));
            }
        }
        for (host, attempts) in by_host {
            // Each member's assignment holds the whole roster.
            let roster = attempts[0].1.membership.as_ref().map_or(0, |it| it.roster.members.len());
            for part in attempts.chunks((ENTRIES_PER_ORDER / (1 + roster)).max(1)) {
                let inputs = self.inputs_of(first.job, part.iter().map(|(id, _)| id.index));
                let attempts = part.to_vec();
                self.out.order(host, Order::Start { job_launch: launch.clone(), attempts, inputs });
            }
        }
    }

    /// Tells a member which of its steps go on, if its element has ever had any.
    pub(super) fn order_steps(&mut self, id: AttemptId) {
        let Some((_, member)) = self.jobs.member(id) else { return };
        let job = &self.jobs[id.job];
        let made = job.notes(id.index).map_or(0, |notes| notes.steps);
        if made > 0 {
            let live = job.steps_of(id.index).map(|(step, _)| step.number).collect();
            self.out.order(&member.host, Order::LiveSteps { attempt: id, made, live });
        }
    }

    /// Tells schedulers what a member holds. A prefetched member holds nothing.
    pub(super) fn publish_member(&mut self, id: AttemptId) {
        if let Some((attempt, member)) = self.jobs.member(id)
            && !attempt.is_prefetched()
        {
            self.out.change(Change::Allocated(attempt.allocation(id, member)));
        }
    }

    /// Sends the action to the worker of each of the attempt's members.
    pub(super) fn tell(&mut self, whole: AttemptId, action: Action) {
        for member in self.jobs.attempt(whole).into_iter().flat_map(|attempt| &attempt.members) {
            self.out.act(&member.host, AttemptId { member: member.id, ..whole }, action);
        }
    }

    /// Passes on a change to the attempt that concerns all of its members.
    pub(super) fn publish_attempt(&mut self, whole: AttemptId) {
        for id in self.jobs.edit_attempt(whole).member_ids(whole) {
            self.publish_member(id);
        }
        self.settle_attempt(whole);
    }

    pub(super) fn stop(&mut self, whole: AttemptId, cause: StopCause) {
        self.jobs.edit_attempt(whole).intent = Some(Intent::Stop(cause));
        self.stop_members(whole, cause);
        self.settle_attempt(whole);
    }

    pub(super) fn stop_members(&mut self, whole: AttemptId, cause: StopCause) {
        for id in self.jobs.edit_attempt(whole).member_ids(whole) {
            self.stop_member(id, cause);
        }
    }

    pub(super) fn stop_member(&mut self, id: AttemptId, cause: StopCause) {
        let Some(member) = self.jobs.edit_attempt(id).member_mut(id.member) else { return };
        if member.stop_cause.replace(cause) != Some(cause) {
            self.out.act(&member.host, id, Action::Stop(cause));
            self.publish_member(id);
        }
    }

    pub(super) fn pause(&mut self, whole: AttemptId, pause: Pause) {
        self.jobs.edit_attempt(whole).pause = Some(pause);
        self.tell(whole, Action::Suspend);
        self.publish_attempt(whole);
    }

    pub(super) fn unpause(&mut self, whole: AttemptId) {
        let attempt = self.jobs.edit_attempt(whole);
        let pause = attempt.pause.take();
        attempt.offload.take_if(|offload| matches!(offload, Offload::Done(_)));
        let length = pause.map_or(Duration::ZERO, |it| self.out.now.since(it.since));
        if pause.is_some_and(|it| it.longest.is_some()) {
            attempt.suspended_by_owner += length;
        }
        attempt.paused_for += length;
        for member in &mut attempt.members {
            member.paused_for += length;
        }
        for id in self.jobs.edit_attempt(whole).member_ids(whole) {
            self.order_supervision(id);
        }
        self.tell(whole, Action::Resume);
        self.publish_attempt(whole);
    }

    pub(super) fn set_time_limit(&mut self, whole: AttemptId, limit: Duration) {
        let attempt = self.jobs.edit_attempt(whole);
        Arc::make_mut(&mut attempt.shape).time_limit = Some(limit);
        for member in &attempt.members {
            let action = Action::SetTimeLimit(limit.saturating_sub(member.late));
            self.out.act(&member.host, AttemptId { member: member.id, ..whole }, action);
        }
        self.publish_attempt(whole);
    }

    /// Repeats every order that a member's worker may have missed while it was not connected.
    pub(super) fn repeat_orders(&mut self, id: AttemptId) {
        self.order_supervision(id);
        // The worker may have the member only in its prefetch queue, where it would wait for ever.
        if self.jobs.member(id).is_some_and(|(_, member)| member.phase == MemberPhase::Assigned) {
            self.order_starts(&[id]);
        }
        self.order_deadline(id);
        let Some((attempt, member)) = self.jobs.member(id) else { return };
        if let Some(gang) = attempt.elastic() {
            let roster = gang.roster.clone();
            self.out.order(&member.host, Order::Roster { attempts: vec![id], roster });
        }
        if let Some(cause) = member.stop_cause {
            self.out.act(&member.host, id, Action::Stop(cause));
        } else if !attempt.is_prefetched() {
            if let Some(limit) = attempt.time_limit_of(member) {
                self.out.act(&member.host, id, Action::SetTimeLimit(limit));
            }
            if attempt.has_raised_mem {
                self.out.act(&member.host, id, Action::SetMemory(member.grant.resources.mem));
            }
            let pause = match (attempt.offload, attempt.pause) {
                (Some(Offload::Ordered(room)), _) => Action::Offload(room),
                (_, Some(_)) => Action::Suspend,
                (_, None) => Action::Resume,
            };
            self.out.act(&member.host, id, pause);
        }
        self.order_steps(id);
    }
}

/// The job without the options that would make it cost the square of its size. Each order carries the
/// inputs of its own elements instead, and no worker needs the lists of required or excluded hosts.
fn spec_for_workers(spec: &Arc<JobSpec>) -> Arc<JobSpec> {
    let is_sent = |option: &JobOption| match option {
        JobOption::Inputs(_) => false,
        JobOption::Require(wanted) => !wanted.is_on_hosts(),
        _ => true,
    };
    let mut spec = spec.clone();
    if !spec.options.iter().all(is_sent) {
        Arc::make_mut(&mut spec).options.retain(is_sent);
    }
    spec
}
