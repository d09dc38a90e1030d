//! The verbs of job control. One that fits no element of a job says why, and changes nothing.

use xce_model::event::EventKind;
use xce_model::fault::{Fault, FaultKind};
use xce_model::job::{Checkpoints, Controlled, Reason, StopCause};
use xce_model::signal::Signal;
use xce_model::users::is_root;
use xce_model::{AttemptId, IndexSet, JobId, JobRef};
use xce_protocol::message::{Action, JobVerb};

use super::job::Intent;
use super::view::{cancelled, check_element};
use super::{Attempt, Control, Recalled, Receipt, State, Status};

/// The elements of one job that a request names.
pub(super) struct Selection {
    pub target: JobRef,
    pub indexes: IndexSet,
}

impl State {
    pub(super) fn control(&mut self, control: Control) -> Result<Receipt, Fault> {
        let user = &control.actor.user;
        if let Some(key) = control.key
            && let Some(receipt) = self.stored.keys.receipt(user, key)?
        {
            return Ok(receipt);
        }
        if !control.actor.admin {
            self.stored.keys.check_room(user, self.stored.conf.users.max_pending_size)?;
        }
        let mut moved =
            control.jobs.iter().filter_map(|job| self.results(job.job, &control.recalled).err());
        if let Some(fault) = moved.find(|fault| fault.kind == FaultKind::Again) {
            return Err(fault);
        }
        // Oldest first, so that a requeued job finds the one that it depends on live again.
        let mut targets = control.jobs.clone();
        targets.sort();
        targets.dedup();
        let mut controlled = Controlled::default();
        // The jobs for which it took an administrator.
        let mut overruled = Vec::new();
        for target in targets {
            match self.control_one(target, &control) {
                Ok(affected) => {
                    controlled.affected += affected;
                    let is_foreign = self.job(target.job).is_some_and(|job| *job.user != *user);
                    overruled.extend(is_foreign.then(|| target.to_string()));
                }
                Err(fault) => controlled.refused.push((target, fault)),
            }
        }
        if control.key.is_some() && !overruled.is_empty() {
            let (count, jobs) = (overruled.len(), overruled.join(", "));
            let action = format!("{} {count} job(s) of other users: {jobs}", past(&control.verb));
            self.record(user.clone(), &action);
        }
        let receipt = Receipt::Controlled(controlled);
        if let Some(key) = control.key {
            self.stored.keys.remember(user, key, &receipt, self.stored.now);
        }
        Ok(receipt)
    }

    /// Returns how many elements the verb acted on.
    fn control_one(&mut self, target: JobRef, control: &Control) -> Result<u64, Fault> {
        let Control { actor, verb, recalled, .. } = control;
        let results = self.results(target.job, recalled)?;
        check_element(results, target)?;
        let remains = recalled.jobs.get(&target.job).and_then(Option::as_ref);
        let owner =
            self.job(target.job).map(|job| &*job.user).or(remains.map(|remains| &remains.user));
        if let Some(owner) = owner.filter(|owner| !actor.admin && **owner != actor.user) {
            return Err(FaultKind::Denied.because(format!("job {target} belongs to {owner}")));
        }
        if *verb == JobVerb::Requeue && owner.is_some_and(|it| is_root(it)) && !is_root(&actor.user)
        {
            return Err(FaultKind::Denied.because(format!("only root may run job {target} again")));
        }
        let mut indexes = results.shown_as(&control.only_states);
        let mut state = results.counts().overall();
        if let Some(index) = target.index {
            indexes &= IndexSet::from([index]);
            state = results.status(index).map_or(state, Status::shown);
        }
        let selection = Selection { target, indexes };
        let affected = match verb {
            JobVerb::Requeue => self.requeue(&selection, recalled)?,
            _ if state.has_ended() => 0,
            JobVerb::Cancel => self.cancel(&selection),
            JobVerb::Hold => self.hold(&selection),
            JobVerb::Release => self.release(&selection),
            JobVerb::Suspend => self.suspend(&selection),
            JobVerb::Resume => self.resume(&selection)?,
            &JobVerb::Signal { signal, main_only } => {
                self.signal(&selection, signal, Action::Signal { signal, main_only })?
            }
            JobVerb::Checkpoint => self.checkpoint(&selection)?,
            JobVerb::CheckpointDone => self.record_checkpoint(&selection),
            JobVerb::Update(options) => self.update(&selection, options, actor)?,
            JobVerb::Resize(resize) => self.resize(&selection, resize)?,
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

    pub(super) fn selected(&self, selection: &Selection, statuses: &[Status]) -> IndexSet {
        let job = self.job(selection.target.job);
        job.map(|job| job.results.with_any(statuses.iter().copied()) & &selection.indexes)
            .unwrap_or_default()
    }

    pub(super) fn selected_attempts(
        &self,
        selection: &Selection,
        fits: impl Fn(&Attempt) -> bool,
    ) -> Vec<AttemptId> {
        let Some(job) = self.job(selection.target.job) else { return Vec::new() };
        let placed = self.selected(selection, &Status::PLACED);
        let attempts = placed.iter().filter_map(|index| Some((index, job.attempt(index)?)));
        let fitting = attempts.filter(|(_, attempt)| fits(attempt));
        fitting
            .map(|(index, attempt)| AttemptId {
                job: job.id,
                index,
                number: attempt.number,
                member: 0,
            })
            .collect()
    }

    fn cancel(&mut self, selection: &Selection) -> u64 {
        let waiting = self.selected(selection, &Status::WAITING);

        self.end_waiting(selection.target.job, &waiting, cancelled());
        // Backlogs first, or a slot that a stop frees would be handed to the next in line.
        let mut placed = self.selected_attempts(selection, Attempt::is_ahead);
        placed.extend(self.selected_attempts(selection, |attempt| !attempt.is_ahead()));
        placed.iter().for_each(|&id| self.stop(id, StopCause::Cancelled));
        waiting.len() + placed.len() as u64
    }

    fn hold(&mut self, selection: &Selection) -> u64 {
        let ahead = self.selected_attempts(selection, |a| a.is_ahead() && a.intent.is_none());
        for &id in &ahead {
            self.edit_attempt(id, |attempt| attempt.intent = Some(Intent::Hold));
            self.recall_with(id);
        }
        let waiting = self.selected(selection, &[Status::Blocked, Status::Ready]);
        let event = EventKind::Held { job: selection.target };
        self.shift(selection.target.job, &waiting, Status::Held, ahead.len(), event)
    }

    fn release(&mut self, selection: &Selection) -> u64 {
        let ahead =
            self.selected_attempts(selection, |attempt| attempt.intent == Some(Intent::Hold));
        ahead.iter().for_each(|&id| self.edit_attempt(id, |attempt| attempt.intent = None));
        let held = self.selected(selection, &[Status::Held]);
        let event = EventKind::Released { job: selection.target };
        self.shift(selection.target.job, &held, Status::Blocked, ahead.len(), event)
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
            self.edit(id).results.set(indexes, to);
            self.event(event);
        }
        affected
    }

    fn suspend(&mut self, selection: &Selection) -> u64 {
        let running = |a: &Attempt| !a.is_ahead() && a.pause.is_none() && a.intent.is_none();
        let ids = self.selected_attempts(selection, running);
        // Short elements are over before the order arrives, and others would take their slots.
        let job = selection.target.job;
        if !ids.is_empty()
            && selection.target.index.is_none()
            && self.stored.jobs[&job].results.is_array()
        {
            self.edit(job).progress_mut().frozen = true;
            let attempts = self.stored.jobs[&job].attempts();
            let ahead: Vec<_> =
                attempts.filter(|(_, attempt)| attempt.is_ahead()).map(|(id, _)| id).collect();
            ahead.into_iter().for_each(|id| self.recall_with(id));
        }
        ids.iter().for_each(|&id| self.pause(id, false));
        ids.len() as u64
    }

    fn resume(&mut self, selection: &Selection) -> Result<u64, Fault> {
        let paused = |preempted| {
            self.selected_attempts(selection, |a| {
                a.pause.is_some_and(|pause| pause.preempted == preempted)
            })
        };
        let ids = paused(false);
        let thaws =
            selection.target.index.is_none() && self.stored.jobs[&selection.target.job].is_frozen();
        if ids.is_empty() && !thaws && !paused(true).is_empty() {
            let target = selection.target;
            let text =
                format!("job {target} was preempted, and resumes by itself when its CPUs are free");
            return Err(FaultKind::Conflict.because(text));
        }
        if thaws {
            self.edit(selection.target.job).progress_mut().frozen = false;
        }
        ids.iter().for_each(|&id| self.unpause(id));
        Ok(ids.len().max(thaws.into()) as u64)
    }

    fn tell_running(&mut self, selection: &Selection, action: Action) -> u64 {
        let ids = self.selected_attempts(selection, |attempt| !attempt.is_ahead());
        ids.iter().for_each(|&id| self.tell(id, action));
        ids.len() as u64
    }

    fn signal(
        &mut self,
        selection: &Selection,
        signal: Signal,
        action: Action,
    ) -> Result<u64, Fault> {
        // It would run on with its clock stopped, perhaps on CPUs that it has lent.
        if signal == Signal::CONT
            && !self.selected_attempts(selection, |a| a.pause.is_some()).is_empty()
        {
            let target = selection.target;
            return Err(FaultKind::Conflict
                .because(format!("job {target} is suspended; use `resume` to continue it")));
        }
        Ok(self.tell_running(selection, action))
    }

    fn checkpoint(&mut self, selection: &Selection) -> Result<u64, Fault> {
        let target = selection.target;
        if self.stored.jobs[&target.job].spec.options.checkpoint_signal().is_none() {
            return Err(
                FaultKind::Conflict.because(format!("job {target} has no --checkpoint-signal"))
            );
        }
        Ok(self.tell_running(selection, Action::Checkpoint))
    }

    fn record_checkpoint(&mut self, selection: &Selection) -> u64 {
        // An element that was sent ahead can get this far before the report of its start does.
        let ids = self.selected_attempts(selection, |_| true);
        let last_at = self.stored.now;
        for &id in &ids {
            let job = self.edit(id.job);
            let checkpoints =
                &mut job.progress_mut().notes.entry(id.index).or_default().checkpoints;
            let count = checkpoints.map_or(1, |earlier| earlier.count.saturating_add(1));
            *checkpoints = Some(Checkpoints { count, last_at });
            let job = job.reference(id.index);
            self.event(EventKind::Checkpointed { job });
            self.tell(id, Action::CheckpointDone);
        }
        ids.len() as u64
    }

    fn requeue(&mut self, selection: &Selection, recalled: &Recalled) -> Result<u64, Fault> {
        let target = selection.target;
        let refuse = |why: &str| FaultKind::Conflict.because(format!("job {target} {why}"));
        let revived = recalled.revived.get(&target.job).filter(|_| self.job(target.job).is_none());
        let job = self.job(target.job).or(revived).cloned();
        let job =
            job.ok_or_else(|| refuse("ended too long ago to be requeued; submit it again"))?;
        let ended = job.results.with_any(Status::ENDED) & &selection.indexes;
        if job.spec.options.attach().is_some() {
            return Err(refuse("belongs to an `xcectl run`, and cannot run without it"));
        }
        if !ended.is_empty() {
            self.accepting_queue(Some(job.queue()), &job.user)?;
            if job.ended_at.is_some() {
                self.loads.check(std::slice::from_ref(&job), &self.stored.conf.users)?;
            }
            // Those that never started have their dependencies still before them.
            let unstarted =
                job.progress().map_or(ended.clone(), |progress| &ended - &progress.tried);
            let waits = match unstarted.is_empty() {
                true => Vec::new(),
                false => self.waits_for(&job, &unstarted, recalled)?,
            };
            if revived.is_some() {
                let environment = recalled.environments.get(&job.environment);
                self.insert(job, environment.ok_or_else(|| refuse("has lost its environment"))?);
            }
            self.revive(target, &ended);
            self.add_waits(target.job, waits, recalled);
        }
        let is_cancelled = |attempt: &Attempt| attempt.stop_cause() == Some(StopCause::Cancelled);
        let running = self.selected_attempts(selection, |a| !a.is_ahead() && !is_cancelled(a));
        running.iter().for_each(|&id| self.stop(id, StopCause::Requeued));
        Ok(ended.len() + running.len() as u64)
    }

    /// Makes ended elements wait again, with their retries restored.
    fn revive(&mut self, target: JobRef, indexes: &IndexSet) {
        let job = self.edit(target.job);
        job.results.set(indexes, Status::Blocked);
        job.results.forget_verdicts(indexes);
        let had_ended = job.ended_at.is_some();
        let progress = job.progress_mut();
        progress.frozen &= !had_ended;
        progress.delayed.retain(|(_, index)| !indexes.contains(*index));
        for (_, notes) in progress.notes.iter_mut().filter(|(index, _)| indexes.contains(**index)) {
            (notes.failures, notes.setbacks) = (0, 0);
        }
        self.event(EventKind::Requeued {
            job: target,
            reason: Reason::new("requeued", "was requeued"),
        });
    }
}

fn rule(verb: &JobVerb) -> &'static str {
    match verb {
        JobVerb::Cancel => "only a live job can be cancelled",
        JobVerb::Hold => "only a pending job can be held",
        JobVerb::Release => "only a held job can be released",
        JobVerb::Suspend => "only a running job can be suspended",
        JobVerb::Resume => "only a suspended job can be resumed",
        JobVerb::Requeue => "only a job that is running or has ended can be requeued",
        JobVerb::Resize(_) => "only a running job can be resized",
        JobVerb::Signal { .. } | JobVerb::SignalTasks(_) => "only a running job can get a signal",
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
        JobVerb::Requeue => "requeued",
        JobVerb::Resize(_) => "resized",
        JobVerb::Signal { .. } | JobVerb::SignalTasks(_) => "signalled",
        JobVerb::Checkpoint | JobVerb::CheckpointDone => "checkpointed",
        JobVerb::Update(_) => "updated",
    }
}
