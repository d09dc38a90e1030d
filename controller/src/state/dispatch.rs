//! Carrying out a scheduler's decisions. Each is checked again here, since the state may have
//! moved on and an external scheduler may be wrong.

use std::sync::Arc;
use std::time::Duration;

use xce_model::allocations::HostId;
use xce_model::cluster::Preempt;
use xce_model::fault::{Fault, FaultKind};
use xce_model::job::StopCause;
use xce_model::schedule::{Change, Decision, DemandId, Grant, Shape};
use xce_model::{AttemptId, IndexSet, JobId};
use xce_protocol::message::{Action, JobLaunch, Order};

use super::job::{Intent, Pause};
use super::{Attempt, Job, Phase, Receipt, State, Status};

pub(super) fn stale(why: impl ToString) -> Fault {
    FaultKind::Conflict.because(why)
}

impl State {
    pub(super) fn decide(&mut self, decisions: Vec<Decision>) -> Receipt {
        let mut refused = Vec::new();
        for (position, decision) in (0..).zip(decisions) {
            let result = match decision {
                Decision::Start { demand, host, count } => self.start(demand, &host, count),
                Decision::Prefetch { demand, host, count } => self.send_ahead(demand, &host, count),
                Decision::RevokePrefetch { host } => {
                    self.host_id(&host).map(|_| self.recall(&host))
                }
                Decision::Preempt { attempt, how } => self.preempt(attempt, how),
                Decision::Resume { attempt } => self.end_preemption(attempt),
                Decision::StartParallel { demand, placements } => {
                    self.start_parallel(demand, &placements)
                }
                Decision::Grow { attempt, placements } => self.grow(attempt, &placements),
                Decision::Shrink { member } => self.shrink(member),
            };
            refused.extend(result.err().map(|fault| (position, fault)));
        }
        Receipt::Decided(refused)
    }

    pub(super) fn host_id(&self, name: &str) -> Result<HostId, Fault> {
        let id = self.allocations.id(name).filter(|_| self.stored.hosts.contains_key(name));
        id.ok_or_else(|| stale(format!("there is no host {name:?}")))
    }

    /// A demand's job, its shape, and its elements that are ready.
    pub(super) fn wanted(&self, demand: DemandId) -> Result<(&Job, Arc<Shape>, IndexSet), Fault> {
        let job = self.job(demand.job).map(|job| (job, job.ready(demand.variant)));
        match job.filter(|(job, ready)| !ready.is_empty() && job.allowance() > 0) {
            Some((job, ready)) => Ok((job, Arc::new(job.shape(demand.variant)), ready)),
            None => Err(stale(format!("job {} has nothing that waits for resources", demand.job))),
        }
    }

    /// Starts as many of the elements as the rules allow, and fails if that is not all of them.
    pub(super) fn start(&mut self, demand: DemandId, host: &str, count: u32) -> Result<(), Fault> {
        let host_id = self.host_id(host)?;
        let (job, shape, ready) = self.wanted(demand)?;
        let indexes = ready.into_iter().take(job.allowance().min(count.into()) as usize);
        let mut started = Vec::new();
        let mut shortfall = stale(format!("job {} has fewer elements ready", demand.job));
        for index in indexes {
            match self.allocations.admit(&shape, host_id, self.stored.now) {
                Ok(grant) => {
                    let id = self.place(demand.job, index, host, &shape, grant, Phase::Assigned);
                    self.occupy(id);
                    started.push(id);
                }
                Err(refusal) => {
                    shortfall = stale(refusal);
                    break;
                }
            }
        }
        self.order_start(host, &started);
        if started.len() == count as usize { Ok(()) } else { Err(shortfall) }
    }

    /// Whether all of a new job's elements can start as placed. Changes nothing.
    pub(super) fn can_place(&mut self, job: &Job, placements: &[(String, u32)]) -> bool {
        let shape = Arc::new(job.shape(0));
        if shape.layout.is_some() {
            return self.berths_for_start(job.id, &shape, placements).is_ok();
        }
        let mut trial = Vec::new();
        let hosts =
            placements.iter().flat_map(|(host, count)| std::iter::repeat_n(host, *count as usize));
        for (index, host) in (0..).zip(hosts) {
            let Ok(host_id) = self.host_id(host) else { break };
            let Ok(grant) = self.allocations.admit(&shape, host_id, self.stored.now) else { break };
            let id = AttemptId { job: job.id, index, number: 0, member: 0 };
            let attempt = self.new_attempt(0, host, &shape, grant, Phase::Assigned);
            self.allocations.allocate(host_id, attempt.allocation(id));
            trial.push((host_id, id));
        }
        let all = trial.len() as u64 == job.results.counts().total().min(job.allowance());
        trial.into_iter().for_each(|(host_id, id)| drop(self.allocations.release(host_id, id)));
        all
    }

    pub(super) fn new_attempt(
        &self,
        number: u32,
        host: &str,
        shape: &Arc<Shape>,
        grant: Grant,
        phase: Phase,
    ) -> Attempt {
        Attempt {
            number,
            host: host.into(),
            shape: shape.clone(),
            grant,
            phase,
            since: self.stored.now,
            intent: None,
            pause: None,
            paused_for: Duration::ZERO,
            gang: None,
        }
    }

    pub(super) fn place(
        &mut self,
        job: JobId,
        index: u32,
        host: &str,
        shape: &Arc<Shape>,
        grant: Grant,
        phase: Phase,
    ) -> AttemptId {
        let number = self.stored.jobs[&job].attempts_made(index) + 1;
        let attempt = self.new_attempt(number, host, shape, grant, phase);
        self.edit(job).progress_mut().attempts.insert(index, attempt);
        AttemptId { job, index, number, member: 0 }
    }

    /// Gives an attempt its resources, taking it from its host's backlog if it was there.
    pub(super) fn occupy(&mut self, id: AttemptId) {
        self.leave_backlog(id);
        let job = self.edit(id.job);
        job.count_attempt(id.index, id.number);
        job.results.set_one(id.index, Status::Running);
        self.edit_attempt(id, |attempt| {
            attempt.phase = Phase::Assigned;
            // It was held too late.
            attempt.intent.take_if(|intent| *intent == Intent::Hold);
        });
    }

    /// Changes a current attempt, and its entry in the books.
    pub(super) fn edit_attempt(&mut self, id: AttemptId, edit: impl FnOnce(&mut Attempt)) {
        let attempt = match self.edit(id.job).progress_mut().attempts.get_mut(&id.index) {
            Some(Attempt { gang: Some(gang), .. }) if id.is_member() => {
                gang.member_mut(id.member).map(|member| &mut member.attempt)
            }
            whole => whole,
        };
        let Some(attempt) = attempt else { return };
        edit(attempt);
        if !attempt.is_ahead() && attempt.gang.is_none() {
            let allocation = attempt.allocation(id);
            self.publish(Change::Allocated(allocation));
        }
    }

    pub(super) fn plan(&self, id: JobId) -> Arc<JobLaunch> {
        let job = &self.stored.jobs[&id];
        let queue = self.stored.conf.queue(job.queue());
        Arc::new(JobLaunch {
            job: id,
            user: job.user.to_string(),
            queue: job.queue().into(),
            spec: job.spec.clone(),
            environment: self.stored.environments[&job.environment].0.clone(),
            token: self.tokens.token(id),
            queue_pre_exec: queue.and_then(|queue| queue.pre_exec.clone()),
            queue_post_exec: queue.and_then(|queue| queue.post_exec.clone()),
        })
    }

    /// The attempts are all of one job.
    pub(super) fn order_start(&mut self, host: &str, ids: &[AttemptId]) {
        let Some(first) = ids.first() else { return };
        let attempts = ids.iter().filter_map(|&id| Some((id, self.grant(id)?))).collect();
        self.order(host, Order::Start { plan: self.plan(first.job), attempts });
    }

    /// Joins the order before it where it can, so that cancelling an array takes few messages.
    pub(super) fn act(&mut self, host: &str, ids: Vec<AttemptId>, action: Action) {
        match self.effects.orders.last_mut() {
            _ if ids.is_empty() => {}
            Some((to, Order::Act { attempts, action: same })) if to == host && *same == action => {
                attempts.extend(ids);
            }
            _ => self.order(host, Order::Act { attempts: ids, action }),
        }
    }

    pub(super) fn tell(&mut self, id: AttemptId, action: Action) {
        match self.attempt(id) {
            Some(Attempt { gang: None, host, .. }) => self.act(&host.clone(), vec![id], action),
            _ => self.member_ids(id).into_iter().for_each(|member| self.tell(member, action)),
        }
    }

    /// Tells the attempt's worker, or has `spread` deal with its members.
    fn tell_or(&mut self, id: AttemptId, action: Action, spread: impl FnOnce(&mut Self)) {
        if self.attempt(id).is_some_and(|attempt| attempt.gang.is_some()) {
            spread(self);
            self.settle_gang(id);
        } else {
            self.tell(id, action);
        }
    }

    pub(super) fn stop(&mut self, id: AttemptId, cause: StopCause) {
        self.edit_attempt(id, |attempt| attempt.intent = Some(Intent::Stop(cause)));
        self.tell_or(id, Action::Stop(cause), |state| state.stop_members(id, cause));
    }

    pub(super) fn pause(&mut self, id: AttemptId, preempted: bool) {
        let since = self.stored.now;
        self.edit_attempt(id, |attempt| attempt.pause = Some(Pause { since, preempted }));
        self.tell_or(id, Action::Suspend, |state| {
            state.member_ids(id).into_iter().for_each(|member| state.pause(member, preempted));
        });
    }

    pub(super) fn unpause(&mut self, id: AttemptId) {
        let now = self.stored.now;
        self.edit_attempt(id, |attempt| {
            attempt.paused_for +=
                attempt.pause.take().map_or(Duration::ZERO, |pause| now.since(pause.since));
        });
        self.tell_or(id, Action::Resume, |state| {
            state.member_ids(id).into_iter().for_each(|member| state.unpause(member));
        });
    }

    pub(super) fn set_time_limit(&mut self, id: AttemptId, limit: Duration) {
        self.edit_attempt(id, |attempt| Arc::make_mut(&mut attempt.shape).time_limit = Some(limit));
        self.tell_or(id, Action::SetTimeLimit(limit), |state| state.limit_members(id, limit));
    }

    fn preempt(&mut self, id: AttemptId, how: Preempt) -> Result<(), Fault> {
        // Preempting one member stops the others, which the same decisions may name too.
        if id.is_member() && self.attempt(id.whole()).is_some_and(Attempt::is_ending) {
            return Ok(());
        }
        let attempt =
            self.attempt(id).filter(|attempt| !attempt.is_ahead() && attempt.intent.is_none());
        match (attempt.ok_or_else(|| stale(format!("attempt {id} is not running")))?, how) {
            (attempt, _) if attempt.gang.is_some() => {
                return Err(stale(format!("attempt {id} is parallel; preempt one of its members")));
            }
            (attempt, _) if !self.stored.hosts[&attempt.host].backlog.is_empty() => {
                return Err(stale(format!(
                    "the backlog of {} must be recalled first",
                    attempt.host
                )));
            }
            (attempt, Preempt::Requeue) if attempt.shape.requeueable => match id.is_member() {
                true => self.preempt_member(id),
                false => self.stop(id, StopCause::Preempted),
            },
            (attempt, Preempt::Suspend) if attempt.pause.is_none() && !id.is_member() => {
                self.pause(id, true)
            }
            _ => return Err(stale(format!("attempt {id} cannot be preempted that way"))),
        }
        Ok(())
    }

    fn end_preemption(&mut self, id: AttemptId) -> Result<(), Fault> {
        let attempt = self.attempt(id).filter(|a| a.pause.is_some_and(|pause| pause.preempted));
        let attempt = attempt.ok_or_else(|| stale(format!("attempt {id} is not preempted")))?;
        if self.allocations.hosts[self.host_id(&attempt.host)?].free_cpus()
            < attempt.grant.need.cpus
        {
            return Err(stale(format!("the CPUs of attempt {id} are still in use")));
        }
        self.unpause(id);
        Ok(())
    }
}
