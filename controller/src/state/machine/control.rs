//! The verbs of job control. A verb that fits no element of a job says why, and changes nothing.

use std::collections::BTreeSet;

use xce_model::event::EventKind;
use xce_model::fault::{Fault, FaultKind};
use xce_model::job::{Checkpoints, Controlled, StopCause};
use xce_model::signal::Signal;
use xce_model::user_policy::is_root;
use xce_model::{AttemptId, IndexSet, JobId, JobRef};
use xce_protocol::message::{Action, JobVerb};

use super::State;
use crate::state::cluster::Rule;
use crate::state::command::ControlCommand;

use crate::state::jobs::lookup::check_element;
use crate::state::jobs::view::cancelled;
use crate::state::jobs::{Attempt, Intent, Job, Status};
use crate::state::user_records::Receipt;

/// The elements of one job that a request names.
pub(super) struct ElementSelection {
    pub target: JobRef,
    pub indexes: IndexSet,
}

impl ElementSelection {
    fn with(&self, job: &Job, statuses: &[Status]) -> IndexSet {
        job.results.with_any(statuses.iter().copied()) & &self.indexes
    }

    pub fn attempts(&self, job: &Job, fits: impl Fn(&Attempt) -> bool) -> Vec<AttemptId> {
        let id = |index| {
            let number = job.attempt(index).filter(|attempt| fits(attempt))?.number;
            Some(AttemptId { job: job.id, index, number, member: 0 })
        };
        self.with(job, &Status::PLACED).into_iter().filter_map(id).collect()
    }
}

impl State {
    pub(super) fn control(&mut self, control: ControlCommand) -> Result<Receipt, Fault> {
        let user = &control.actor.user;
        if let Some(key) = control.key
            && let Some(receipt) = self.accounts.keys.receipt(user, key)?
        {
            return Ok(receipt);
        }
        if !control.actor.admin {
            self.accounts.keys.check_room(user, self.cluster.conf().users.max_pending_size)?;
        }
        let mut moved = control
            .jobs
            .iter()
            .filter_map(|job| self.jobs.results(job.job, &control.from_history).err());
        if let Some(fault) = moved.find(|fault| fault.kind == FaultKind::Again) {
            return Err(fault);
        }
        for (target, review) in &control.reviews {
            if self.job(target.job).is_some_and(|job| job.options_digest() != review.seen) {
                let text = format!("job {target} has changed since the submit hook saw it");
                return Err(FaultKind::Again.because(text));
            }
        }
        // The oldest comes first, so that a requeued job finds the one that it depends on live again.
        let mut targets = control.jobs.clone();
        targets.sort();
        targets.dedup();
        let mut controlled = Controlled::default();
        // Other users' jobs, which only an administrator could act on, go into the audit record.
        let mut overruled = Vec::new();
        let (mut deliveries, mut requeued) = (Vec::new(), BTreeSet::new());
        for target in targets {
            let to_confirm = self.deliveries_for(target, &control.verb);
            match self.control_one(target, &control) {
                Ok(affected) => {
                    deliveries.extend(to_confirm);
                    controlled.affected += affected;
                    if control.verb.is_requeue() {
                        requeued.insert(target.job);
                    }
                    let is_foreign = self.job(target.job).is_some_and(|job| *job.user != *user);
                    if is_foreign {
                        overruled.push(target.to_string());
                    }
                }
                Err(fault) => controlled.refused.push((target, fault)),
            }
        }
        if self.cluster.follows(Rule::DependantsWaitAgain) {
            let unsatisfiable = self.jobs.renew_waits_on(&requeued, &control.from_history);
            self.end_unsatisfiable(unsatisfiable);
        }
        if control.key.is_some() && !overruled.is_empty() {
            let (count, jobs) = (overruled.len(), overruled.join(", "));
            let action = format!("{} {count} job(s) of other users: {jobs}", past(&control.verb));
            self.out.audit(user.clone(), &action);
        }
        let receipt = match deliveries.is_empty() {
            true => Receipt::Controlled(controlled),
            false => Receipt::Delivering(controlled, deliveries),
        };
        if let Some(key) = control.key {
            self.accounts.keys.remember(user, key, &receipt, self.out.now);
        }
        Ok(receipt)
    }

    /// An update must not name another's account. What has ended must not run again in an account that its user has
    /// left, nor without one, where no account's limits would hold it.
    fn check_account_of(&self, target: JobRef, control: &ControlCommand) -> Result<(), Fault> {
        let account = match &control.verb {
            JobVerb::Update(options) => control
                .reviews
                .get(&target)
                .and_then(|review| review.amendments.account())
                .or(options.account()),
            JobVerb::Requeue | JobVerb::RequeueHeld if !control.actor.admin => {
                let has_ended = |ended: IndexSet| {
                    target.index.map_or(!ended.is_empty(), |index| ended.contains(index))
                };
                let job = self.job(target.job).or(control.from_history.revived.get(&target.job));
                let Some(job) = job.filter(|job| has_ended(job.results.with_any(Status::ENDED)))
                else {
                    return Ok(());
                };
                let account = job.spec.options.account();
                if account.is_none() && !self.allocations().accounts.is_empty() {
                    return Err(FaultKind::Denied.because(format!(
                        "job {target} has no account to charge; submit it again"
                    )));
                }
                account
            }
            _ => None,
        };
        account.map_or(Ok(()), |name| {
            self.check_account(name.as_ref(), &control.actor.user, &control.affiliation)
        })
    }

    /// Applies the verb to one job, and returns how many elements it acted on.
    fn control_one(&mut self, target: JobRef, control: &ControlCommand) -> Result<u64, Fault> {
        let ControlCommand { actor, verb, from_history, .. } = control;
        let results = self.jobs.results(target.job, from_history)?;
        check_element(results, target)?;
        let evicted = from_history.jobs.get(&target.job).and_then(Option::as_ref);
        let owner =
            self.job(target.job).map(|job| &*job.user).or(evicted.map(|evicted| &evicted.user));
        if let Some(owner) = owner.filter(|owner| !actor.admin && **owner != actor.user) {
            return Err(FaultKind::Denied.because(format!("job {target} belongs to {owner}")));
        }
        if verb.is_requeue() && owner.is_some_and(|it| is_root(it)) && !is_root(&actor.user) {
            return Err(FaultKind::Denied.because(format!("only root may run job {target} again")));
        }
        self.check_account_of(target, control)?;
        let mut indexes = results.shown_as(&control.only_states);
        let mut state = results.counts().overall();
        if let Some(index) = target.index {
            indexes &= IndexSet::from([index]);
            state = results.status(index).map_or(state, Status::shown);
        }
        let selection = ElementSelection { target, indexes };
        self.check_unadopted(&selection, verb)?;
        let affected = match verb {
            JobVerb::Requeue => self.requeue(&selection, from_history)?,
            JobVerb::RequeueHeld => self.requeue_held(&selection, from_history)?,
            _ if state.has_ended() => 0,
            JobVerb::Cancel => self.cancel(&selection),
            JobVerb::Hold => self.hold(&selection),
            JobVerb::Release => self.release(&selection),
            JobVerb::Suspend => self.suspend(&selection, actor)?,
            JobVerb::Resume => self.resume(&selection)?,
            &JobVerb::Signal { signal, main_only } => {
                self.signal(&selection, signal, Action::Signal { signal, main_only })?
            }
            JobVerb::Checkpoint => self.checkpoint(&selection)?,
            JobVerb::CheckpointDone => self.record_checkpoint(&selection),
            JobVerb::Update(options) => {
                let mut options = options.clone();
                if let Some(review) = control.reviews.get(&target) {
                    options.amend(&review.amendments);
                }
                self.update(&selection, &options, actor)?
            }
            JobVerb::Resize(resize) => self.resize(&selection, resize)?,
            &JobVerb::SignalStep { step, signal } => self.signal_step(&selection, step, signal)?,
            &JobVerb::SignalTasks(signal) => {
                self.signal(&selection, signal, Action::SignalTasks(signal))?
            }
        };
        if affected > 0 {
            return Ok(affected);
        }
        let is_stopping = !self.selected_attempts(&selection, Attempt::is_ending).is_empty();
        let state = if is_stopping { "being stopped" } else { state.name() };
        Err(FaultKind::Conflict.because(format!("job {target} is {state}, and {}", rule(verb))))
    }

    pub(super) fn selected(&self, selection: &ElementSelection, statuses: &[Status]) -> IndexSet {
        self.job(selection.target.job).map(|job| selection.with(job, statuses)).unwrap_or_default()
    }

    pub(super) fn selected_attempts(
        &self,
        selection: &ElementSelection,
        fits: impl Fn(&Attempt) -> bool,
    ) -> Vec<AttemptId> {
        self.job(selection.target.job).map(|job| selection.attempts(job, fits)).unwrap_or_default()
    }

    fn cancel(&mut self, selection: &ElementSelection) -> u64 {
        let waiting = self.selected(selection, &Status::WAITING);

        self.end_waiting(selection.target.job, &waiting, cancelled());
        if waiting.len() == selection.indexes.len() {
            return waiting.len();
        }
        // Prefetched elements come first, or a slot that a stop frees would be handed to the next in line.
        let mut placed = self.selected_attempts(selection, Attempt::is_prefetched);
        placed.extend(self.selected_attempts(selection, |attempt| !attempt.is_prefetched()));
        for &id in &placed {
            self.stop(id, StopCause::Cancelled);
        }
        waiting.len() + placed.len() as u64
    }

    pub(super) fn hold(&mut self, selection: &ElementSelection) -> u64 {
        let prefetched =
            self.selected_attempts(selection, |a| a.is_prefetched() && a.intent.is_none());
        for &id in &prefetched {
            self.jobs.edit_attempt(id).intent = Some(Intent::Hold);
            self.revoke_queue_of(id);
        }
        let waiting = self.selected(selection, &[Status::Blocked, Status::Ready]);
        let event = EventKind::Held { job: selection.target };
        self.shift(selection.target.job, &waiting, Status::Held, prefetched.len(), event)
    }

    fn release(&mut self, selection: &ElementSelection) -> u64 {
        let prefetched =
            self.selected_attempts(selection, |attempt| attempt.intent == Some(Intent::Hold));
        for &id in &prefetched {
            self.jobs.edit_attempt(id).intent = None;
        }
        let held = self.selected(selection, &[Status::Held]);
        let event = EventKind::Released { job: selection.target };
        self.shift(selection.target.job, &held, Status::Blocked, prefetched.len(), event)
    }

    fn shift(
        &mut self,
        id: JobId,
        indexes: &IndexSet,
        to: Status,
        others: usize,
        event: EventKind,
    ) -> u64 {
        let affected = indexes.len() + others as u64;
        if affected > 0 {
            self.jobs.edit(id).results.set(indexes, to);
            self.out.event(event);
        }
        affected
    }

    fn tell_running(&mut self, selection: &ElementSelection, action: Action) -> u64 {
        let ids = self.selected_attempts(selection, |attempt| !attempt.is_prefetched());
        for &id in &ids {
            self.tell(id, action);
        }
        ids.len() as u64
    }

    pub(super) fn signal(
        &mut self,
        selection: &ElementSelection,
        signal: Signal,
        action: Action,
    ) -> Result<u64, Fault> {
        // After SIGCONT a suspended job would run with its clock stopped, perhaps on CPUs that it
        // has lent.
        if signal == Signal::CONT
            && !self.selected_attempts(selection, |a| a.pause.is_some()).is_empty()
        {
            let target = selection.target;
            return Err(FaultKind::Conflict
                .because(format!("job {target} is suspended; use `resume` to continue it")));
        }
        let has_tasks = |id: &AttemptId| self.jobs[id.job].steps_of(id.index).next().is_some();
        if matches!(action, Action::SignalTasks(_)) {
            let running = self.selected_attempts(selection, |attempt| !attempt.is_prefetched());
            if !running.is_empty() && !running.iter().any(has_tasks) {
                let target = selection.target;
                return Err(
                    FaultKind::Conflict.because(format!("job {target} has no tasks to signal"))
                );
            }
        }
        Ok(self.tell_running(selection, action))
    }

    fn checkpoint(&mut self, selection: &ElementSelection) -> Result<u64, Fault> {
        let target = selection.target;
        if self.jobs[target.job].spec.options.checkpoint_signal().is_none() {
            return Err(
                FaultKind::Conflict.because(format!("job {target} has no --checkpoint-signal"))
            );
        }
        Ok(self.tell_running(selection, Action::Checkpoint))
    }

    fn record_checkpoint(&mut self, selection: &ElementSelection) -> u64 {
        // An element that was prefetched can get this far before the report of its start does.
        let ids = self.selected_attempts(selection, |_| true);
        let last_at = self.out.now;
        for &id in &ids {
            let job = self.jobs.edit(id.job);
            let checkpoints =
                &mut job.progress_mut().notes.entry(id.index).or_default().checkpoints;
            let count = checkpoints.map_or(1, |earlier| earlier.count.saturating_add(1));
            *checkpoints = Some(Checkpoints { count, last_at });
            let job = job.reference(id.index);
            self.out.event(EventKind::Checkpointed { job });
            self.tell(id, Action::CheckpointDone);
        }
        ids.len() as u64
    }
}

fn rule(verb: &JobVerb) -> &'static str {
    match verb {
        JobVerb::Cancel => "only a live job can be cancelled",
        JobVerb::Hold => "only a pending job can be held",
        JobVerb::Release => "only a held job can be released",
        JobVerb::Suspend => "only a running job can be suspended",
        JobVerb::Resume => "only a suspended job can be resumed",
        JobVerb::Requeue | JobVerb::RequeueHeld => {
            "only a job that is running or has ended can be requeued"
        }
        JobVerb::Resize(_) => "only a running job can be resized",
        JobVerb::Signal { .. } | JobVerb::SignalTasks(_) | JobVerb::SignalStep { .. } => {
            "only a running job can get a signal"
        }
        JobVerb::Checkpoint | JobVerb::CheckpointDone => "only a running job can checkpoint",
        JobVerb::Update(_) => "only a live job can be updated",
    }
}

fn past(verb: &JobVerb) -> &'static str {
    match verb {
        JobVerb::Cancel => "cancelled",
        JobVerb::Hold => "held",
        JobVerb::Release => "released",
        JobVerb::Suspend => "suspended",
        JobVerb::Resume => "resumed",
        JobVerb::Requeue | JobVerb::RequeueHeld => "requeued",
        JobVerb::Resize(_) => "resized",
        JobVerb::Signal { .. } | JobVerb::SignalTasks(_) | JobVerb::SignalStep { .. } => {
            "signalled"
        }
        JobVerb::Checkpoint | JobVerb::CheckpointDone => "checkpointed",
        JobVerb::Update(_) => "updated",
    }
}
