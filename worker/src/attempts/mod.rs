//! The worker's bookkeeping: the attempts that it holds, what it has yet to tell the controller,
//! and whether it is leaving.
//!
//! The table does no I/O and reads no clock. Feed it with `handle_*`, and then drain it, in this
//! order: [`AttemptTable::poll_action`], [`AttemptTable::launch_waiting`],
//! [`AttemptTable::poll_ended`], [`AttemptTable::poll_reports`]. The controller accounts for
//! capacity, so whatever is waiting here may start.

mod batches;
mod drain;
mod outbox;
mod prefetch;
mod reports;
#[cfg(test)]
pub(crate) mod tests;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;

use xce_model::job::{Ending, Outcome, SomeInputs, StopCause};
use xce_model::{AttemptId, IndexSet, Timestamp};
use xce_protocol::message::{Action, Assignment, JobLaunch, Order, Report};

use batches::{CallBatch, Deferred};
use drain::Drain;
use outbox::Outbox;
use prefetch::PrefetchQueue;
pub use reports::Urgency;

use crate::channel::is_first_start;

#[derive(Debug, Clone)]
pub struct Work {
    pub job_launch: Arc<JobLaunch>,
    pub assignment: Assignment,
    /// The inputs of the elements that came in the same order.
    pub inputs: Arc<SomeInputs>,
}

impl Work {
    pub fn inputs_of(&self, indexes: impl IntoIterator<Item = u32>) -> SomeInputs {
        let with_input = |index| Some((index, self.inputs.get(&index)?.clone()));
        indexes.into_iter().filter_map(with_input).collect()
    }
}

/// What came of trying to launch an attempt.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum LaunchResult {
    Launched,
    /// This attempt cannot start yet, though others may.
    Later,
    /// No attempt can start for now.
    Full,
    Failed(Ending),
}

/// An attempt that has resources and has not ended.
#[derive(Debug, Default)]
struct LiveAttempt {
    /// What the attempt needs to run. An adopted attempt has none.
    work: Option<Work>,
    is_launched: bool,
    is_announced: bool,
    has_emptied_output: bool,
    is_suspended: bool,
    stop: Option<StopCause>,
}

#[derive(Debug, Default)]
pub struct AttemptTable {
    live: BTreeMap<AttemptId, LiveAttempt>,
    /// The live attempts that no shepherd has, in the order in which to launch them.
    waiting: VecDeque<AttemptId>,
    /// Superseded attempts whose processes still hold what the controller counts as free.
    dying: BTreeSet<AttemptId>,
    /// Attempts whose end is not yet acknowledged.
    ended: BTreeSet<AttemptId>,
    /// Those of the ended attempts that have left their output files as they found them.
    unstarted: BTreeSet<AttemptId>,
    prefetched: PrefetchQueue,
    /// The call batches, by the attempt that makes the first call of each.
    batches: BTreeMap<AttemptId, CallBatch>,
    actions: VecDeque<(AttemptId, Action)>,
    just_ended: VecDeque<AttemptId>,
    outbox: Outbox,
    drain: Drain,
    is_stopping: bool,
    health_failure: Option<String>,
    /// The relay numbers of the [`Order::Confirm`]s that have not been answered.
    confirmations: Vec<u64>,
}

impl AttemptTable {
    /// Takes on an attempt that an earlier worker launched. Feed such attempts and their ends in
    /// the order in which they happened.
    pub fn handle_adopted(&mut self, attempt: AttemptId, at: Timestamp) {
        let live = LiveAttempt { is_launched: true, is_announced: true, ..LiveAttempt::default() };
        self.live.insert(attempt, live);
        self.outbox.push(Report::Started { attempt, at });
    }

    /// Carries out an order about which attempts run, and gives any other order back.
    pub fn handle_order(&mut self, order: Order, now: Timestamp) -> Option<Order> {
        match order {
            Order::Confirm { relay } => self.confirmations.push(relay),
            Order::Start { job_launch, attempts, inputs } => {
                let inputs = Arc::new(inputs);
                for (attempt, assignment) in attempts {
                    let work =
                        Work { job_launch: job_launch.clone(), assignment, inputs: inputs.clone() };
                    self.handle_start(attempt, work, now);
                }
            }
            Order::Prefetch { job_launch, assignment, indexes, inputs } => self
                .handle_prefetch(Work { job_launch, assignment, inputs: inputs.into() }, indexes),
            Order::RevokePrefetch => self.handle_revoke(),
            Order::Act { attempts, action } => {
                attempts.into_iter().for_each(|attempt| self.handle_act(attempt, action, now));
            }
            other => return Some(other),
        }
        None
    }

    pub fn handle_start(&mut self, attempt: AttemptId, work: Work, now: Timestamp) {
        if self.live.contains_key(&attempt) || self.ended.contains(&attempt) {
            return;
        }
        if let Some(orders) = self.deferred_for(attempt) {
            return orders.push((attempt, Deferred::Start(work)));
        }
        self.prefetched.remove(attempt);
        let has_left = matches!(self.drain, Drain::Leaving | Drain::Left);
        if self.is_stopping || has_left || self.health_failure.is_some() {
            return self.end(attempt, Outcome::bare(Ending::NotStarted, now));
        }
        self.live.insert(attempt, LiveAttempt { work: Some(work), ..LiveAttempt::default() });
        self.waiting.push_back(attempt);
    }

    pub fn handle_prefetch(&mut self, work: Work, mut indexes: IndexSet) {
        let job = work.job_launch.job;
        let first = |index| prefetch::first_attempt(job, index);
        let all = first(0)..=first(u32::MAX);
        let held = self.live.range(all.clone()).map(|(held, _)| held).chain(self.ended.range(all));
        for held in held.filter(|held| held.number == 1) {
            indexes.remove(held.index);
        }
        indexes -=
            self.batched().filter(|it| it.job == job).map(|it| it.index).collect::<IndexSet>();
        self.prefetched.push(work, indexes);
        if self.drain != Drain::No || self.health_failure.is_some() {
            self.handle_revoke();
        }
    }

    pub fn handle_revoke(&mut self) {
        self.batches.values_mut().for_each(|batch| batch.is_revoked = true);
        for (job, indexes) in self.prefetched.drain() {
            self.outbox.push(Report::Returned { job, indexes });
        }
    }

    pub fn handle_act(&mut self, attempt: AttemptId, action: Action, now: Timestamp) {
        let Some(live) = self.live.get_mut(&attempt) else {
            if let Some(orders) = self.deferred_for(attempt) {
                orders.push((attempt, Deferred::Act(action)));
            } else if matches!(action, Action::Stop(_)) && self.prefetched.remove(attempt) {
                let indexes = IndexSet::from([attempt.index]);
                self.outbox.push(Report::Returned { job: attempt.job, indexes });
            }
            return;
        };
        match (action, &mut live.work) {
            (Action::Stop(cause), _) => live.stop = live.stop.or(Some(cause)),
            (Action::Suspend | Action::Resume, _) => live.is_suspended = action == Action::Suspend,
            (Action::SetTimeLimit(limit), Some(work)) => work.assignment.time_limit = Some(limit),
            (Action::SetMemory(limit), Some(work)) => work.assignment.mem = Some(limit),
            _ => {}
        }
        if live.is_launched {
            if action == Action::Stop(StopCause::Superseded) {
                self.dying.insert(attempt);
            }
            return self.actions.push_back((attempt, action));
        }
        match action {
            Action::Stop(cause) => self.end(attempt, Outcome::bare(Ending::Stopped(cause), now)),
            Action::Suspend => self.handle_suspended(attempt, true),
            Action::Resume => self.handle_suspended(attempt, false),
            Action::Offload(_) => self.handle_offloaded(attempt, Err("it has not started".into())),
            _ => {}
        }
    }

    /// Kills every attempt, because the controller that answers leads another cluster than theirs.
    pub fn handle_foreign_cluster(&mut self, now: Timestamp) {
        self.handle_revoke();
        self.stop_all(StopCause::Superseded, now);
    }

    pub fn handle_output_emptied(&mut self, attempt: AttemptId) {
        if let Some(live) = self.live.get_mut(&attempt) {
            live.has_emptied_output = true;
        }
    }

    /// A launched attempt is over. `fault` is what went wrong with the host afterwards.
    pub fn handle_ended(
        &mut self,
        attempt: AttemptId,
        outcome: Outcome,
        fault: Option<String>,
        now: Timestamp,
    ) {
        let Some(live) = self.live.get_mut(&attempt) else { return };
        let frees_its_slot = live.stop.is_none() && !live.is_suspended;
        let work = live.work.clone().filter(|_| frees_its_slot);
        if let Some(cause) = fault {
            // The fault is reported before the end, so that the slot is not given out again.
            self.outbox.push(Report::Fault { cause: cause.into() });
            self.handle_revoke();
        }
        let successor = self.settle_batch(attempt, &outcome, now);
        let ended_at = outcome.ended_at;
        self.end(attempt, outcome);
        if let Some(attempt) = successor {
            self.outbox.push(Report::Started { attempt, at: ended_at });
        } else if let Some((attempt, work)) =
            work.and_then(|work| self.prefetched.pop_successor(&work))
        {
            let live =
                LiveAttempt { work: Some(work), is_announced: true, ..LiveAttempt::default() };
            self.live.insert(attempt, live);
            self.waiting.push_front(attempt);
            self.outbox.push(Report::Started { attempt, at: now });
        }
    }

    /// A launched attempt turns out not to have started, and can be launched again.
    pub fn handle_handed_back(&mut self, attempt: AttemptId, now: Timestamp) {
        self.handle_batch_returned(attempt, now);
        let Some(live) = self.live.get_mut(&attempt) else { return };
        match (live.stop, &live.work) {
            (None, Some(_)) => {
                live.is_launched = false;
                self.waiting.push_front(attempt);
                if live.is_suspended {
                    self.handle_suspended(attempt, true);
                }
            }
            (Some(cause), _) => self.end(attempt, Outcome::bare(Ending::Stopped(cause), now)),
            (None, None) => self.end(attempt, Outcome::bare(Ending::NotStarted, now)),
        }
    }

    /// Records why the host must be closed, or that it is healthy. Says whether that is a change.
    pub fn handle_health(&mut self, failure: Option<String>) -> bool {
        let is_change = failure != self.health_failure;
        if is_change {
            self.outbox.push(Report::Health { failure: failure.clone().map(Into::into) });
            self.health_failure = failure;
            if self.health_failure.is_some() {
                self.handle_revoke();
            }
        }
        is_change
    }

    /// The next action for the shepherd of a launched attempt.
    pub fn poll_action(&mut self) -> Option<(AttemptId, Action)> {
        self.actions.pop_front()
    }

    /// Offers each attempt that may start to `launch`.
    pub fn launch_waiting(
        &mut self,
        now: Timestamp,
        mut launch: impl FnMut(AttemptId, &Work) -> LaunchResult,
    ) {
        let mut position = 0;
        while let Some(&attempt) = self.waiting.get(position).filter(|_| self.dying.is_empty()) {
            let live = self.live.get_mut(&attempt).expect("a waiting attempt is live");
            let work = live.work.as_ref().filter(|_| !live.is_suspended);
            match work.map_or(LaunchResult::Later, |work| launch(attempt, work)) {
                LaunchResult::Launched => {
                    self.waiting.remove(position);
                    live.is_launched = true;
                    if !std::mem::replace(&mut live.is_announced, true) {
                        self.outbox.push(Report::Started { attempt, at: now });
                    }
                }
                LaunchResult::Later => position += 1,
                LaunchResult::Full => return,
                LaunchResult::Failed(ending) => self.end(attempt, Outcome::bare(ending, now)),
            }
        }
    }

    /// The next attempt that has ended, whether it ran or not, so that the relays which wait on it
    /// can be answered.
    pub fn poll_ended(&mut self) -> Option<AttemptId> {
        self.just_ended.pop_front()
    }

    /// Whether the attempt is here and has yet to end.
    pub fn is_unfinished(&self, attempt: AttemptId) -> bool {
        self.live.contains_key(&attempt)
            || self.prefetched.contains(attempt)
            || self.is_batched(attempt)
    }

    /// Whether the files that the attempt was to empty still hold what was there before its job.
    pub fn has_old_output(&self, attempt: AttemptId) -> bool {
        let Some(live) = self.live.get(&attempt) else { return self.unstarted.contains(&attempt) };
        !live.has_emptied_output
            && live.work.as_ref().is_some_and(|work| is_first_start(attempt, &work.assignment))
    }

    pub fn live(&self) -> impl Iterator<Item = AttemptId> {
        self.live.keys().copied()
    }

    pub fn has_prefetched_work(&self) -> bool {
        !self.prefetched.is_empty()
    }

    /// Whether no attempt runs or waits to run.
    pub fn is_idle(&self) -> bool {
        self.live.is_empty() && self.prefetched.is_empty()
    }

    /// Whether the table is idle, and every end is acknowledged.
    pub fn holds_nothing(&self) -> bool {
        self.is_idle() && self.ended.is_empty()
    }

    pub fn health_failure(&self) -> Option<&String> {
        self.health_failure.as_ref()
    }

    fn stop_all(&mut self, cause: StopCause, now: Timestamp) {
        for attempt in self.live().collect::<Vec<_>>() {
            self.handle_act(attempt, Action::Stop(cause), now);
        }
    }

    fn end(&mut self, attempt: AttemptId, outcome: Outcome) {
        if outcome.is_unstarted() && self.has_old_output(attempt) {
            self.unstarted.insert(attempt);
        }
        if self.live.remove(&attempt).is_some_and(|live| !live.is_launched) {
            self.waiting.retain(|&waiting| waiting != attempt);
        }
        self.dying.remove(&attempt);
        self.ended.insert(attempt);
        self.just_ended.push_back(attempt);
        let is_host_fault = matches!(outcome.ending, Ending::HostFault(_));
        self.outbox.push(Report::Ended { attempt, outcome });
        if is_host_fault {
            self.handle_revoke();
        }
    }
}
