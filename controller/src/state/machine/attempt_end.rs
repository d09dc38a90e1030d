//! What the end of an attempt means for its element: a result, or another attempt.

use std::time::Duration;

use xce_model::event::EventKind;

use xce_model::job::{Ending, Exit, JobOption, Options, Outcome, Reason, StopCause};

use xce_model::{AttemptId, IndexSet, JobId};

use super::State;
use crate::state::cluster::Rule;
use crate::state::effects::Archived;
use crate::state::jobs::view::cancelled;
use crate::state::jobs::{Attempt, Completion, ElementNotes, Intent, Job, Status};

/// The most failed pre-execs and lost hosts that one element may have. A job that brings down every
/// host that it touches must not be requeued for ever.
const MOST_INFRASTRUCTURE_FAILURES: u32 = 5;
const FIRST_RETRY_DELAY: Duration = Duration::from_secs(1);
const LONGEST_RETRY_DELAY: Duration = Duration::from_secs(600);
/// The most doublings of the delay of a step that waits for another run's outputs.
const POSTPONEMENT_DOUBLINGS: u32 = 5;
const TRIES_BEFORE_A_PAUSE: u32 = 3;
/// Twice the longest time for which a host closes itself.
const LONGEST_PAUSE: Duration = Duration::from_secs(120);

enum RetryDecision {
    End(Status),
    /// The element runs again at once, and at no cost to its retries.
    Again,
    /// The host was lost. The element runs again at no cost to its retries, but with one more
    /// infrastructure failure.
    AgainAfterLoss,
    /// A pre-exec failed. That is also an infrastructure failure, and the element runs again after
    /// a delay.
    AgainAfterPreExec,
    /// The element runs again after a delay, and at no cost.
    AgainLater,
    Retry,
    /// The element runs again with this option for more memory.
    Grow(JobOption),
}

impl State {
    /// Ends an attempt that has no members left.
    pub(super) fn conclude(&mut self, id: AttemptId, outcome: Outcome) {
        let job = self.jobs.edit(id.job);
        let Some(attempt) = job.take_attempt(id.index) else { return };
        job.count_attempt(id.index, id.number);
        let progress = job.progress_mut();
        progress.steps.retain(|(index, _), _| *index != id.index);
        let is_held = progress.held_when_back.remove(id.index);
        progress.spooled = outcome.spooled.into_iter().fold(progress.spooled, u64::saturating_add);

        self.forgive_failures_after_progress(id, &attempt);
        let job = &self.jobs[id.job];
        let decision = self.decide_retry(job, id.index, &attempt, &outcome);
        let reason = match decision {
            RetryDecision::End(Status::Cancelled) => cancelled(),
            _ => attempt.reason(&outcome),
        };
        let unstarted = job.notes(id.index).map_or(0, |notes| notes.unstarted_attempts);
        // A mistyped command ends every element of an array, which must not cost a note for each.
        let is_hopeless = matches!(
            (&outcome.ending, &decision),
            (Ending::LaunchFailed(_), RetryDecision::End(_))
        );
        let is_unstarted = !is_hopeless && (!attempt.has_started || outcome.is_unstarted());
        let (reference, exit, post_exec) =
            (job.reference(id.index), outcome.exit, outcome.post_exec);
        let ended_at = outcome.ended_at;
        if is_unstarted && id.number == unstarted + 1 {
            let notes = &mut self.jobs.edit(id.job).progress_mut().notes;
            notes.entry(id.index).or_default().unstarted_attempts = id.number;
        }
        if !matches!(decision, RetryDecision::End(_)) {
            self.keep_place(id, &attempt, &outcome);
        }
        let is_cached = outcome.ending == Ending::Cached;
        let is_handed_back = outcome.ending == Ending::NotStarted;
        let (mut info, user) =
            (attempt.billed_info(reference.index, &self.hosts), self.jobs[id.job].user.clone());
        if self.cluster.follows(Rule::GoodputIsCounted) {
            let runs_again = !matches!(decision, RetryDecision::End(_));
            let goodput =
                self.jobs.edit(id.job).close_goodput(id.index, (&attempt, &outcome), runs_again);
            info.goodput = goodput.map(Box::new);
        }
        info.first_failure = self.trace_first_failure(id, &attempt, &outcome).map(Box::new);
        let failed_on = info.first_failure.as_ref().map_or(&attempt.host, |it| &it.host).clone();
        (info.outcome, info.reason) = (Some(outcome), Some(reason.clone()));
        self.out.effects.archive.push(Archived::Attempt { id, user, attempt: Box::new(info) });

        let RetryDecision::End(status) = decision else {
            self.run_again(id, failed_on, decision);
            if is_handed_back && self.cluster.follows(Rule::HandedBackJobsPause) {
                self.pause_if_never_launched(id);
            }
            if is_held
                || (attempt.intent == Some(Intent::Hold)
                    && self.cluster.follows(Rule::HoldOutlastsTheHost))
            {
                self.jobs.edit(id.job).results.set_one(id.index, Status::Held);
            }
            return self.out.event(EventKind::Requeued { job: reference, reason });
        };
        let completion = Completion {
            reason: (status != Status::Done || is_cached).then(|| reason.clone()),
            exit,
            post_exec,
            at: None,
        };
        let job = self.jobs.edit(id.job);
        let last_end = &mut job.progress_mut().last_end;
        *last_end = (*last_end).max(Some(ended_at));
        let results = &mut job.results;
        results.set_one(id.index, status);
        results.ended_with(&completion).insert(id.index);
        if reference.index.is_some() {
            self.out.event(EventKind::Ended {
                job: reference,
                state: status.shown(),
                exit,
                reason,
            });
        }
    }

    fn decide_retry(
        &self,
        job: &Job,
        index: u32,
        attempt: &Attempt,
        outcome: &Outcome,
    ) -> RetryDecision {
        let notes = job.notes(index).cloned().unwrap_or_default();
        let may_fail_again = notes.infrastructure_failures + 1 < MOST_INFRASTRUCTURE_FAILURES;
        let code =
            outcome.exit.map(Exit::shell_status).filter(|_| outcome.ending == Ending::Finished);
        let is_retried = job
            .spec
            .options
            .retry_on()
            .is_none_or(|codes| code.is_some_and(|code| codes.contains(&code)));
        let failure = match is_retried && notes.failures < job.spec.options.retries().unwrap_or(0) {
            true => RetryDecision::Retry,
            false => RetryDecision::End(Status::Failed),
        };
        // A job that outlasts every provisioned worker would start afresh on each for ever, so such
        // a stop counts as a lost host.
        let is_evicted = outcome.ending == Ending::Stopped(StopCause::WorkerStopped)
            && self.hosts.get(&attempt.host).is_some_and(|it| it.offer.leaves_at.is_some())
            && job.spec.options.checkpoint_signal().is_none();
        // So does a failed GPU, or a job that breaks them would go through them all.
        let has_lost_a_gpu = outcome.ending == Ending::Stopped(StopCause::GpuFailed);
        // So does a stall, or a job that always hangs would never end.
        let has_stalled = outcome.ending == Ending::Stopped(StopCause::Stalled);
        let ending = if is_evicted || has_lost_a_gpu || has_stalled {
            &Ending::HostLost
        } else {
            &outcome.ending
        };
        match (attempt.stop_cause(), ending) {
            // Nothing has frozen this attempt, so it may be running still.
            (Some(StopCause::Requeued), Ending::HostLost)
                if !attempt.shape.requeueable
                    && self.cluster.follows(Rule::LostHostOverrulesRequeue) =>
            {
                RetryDecision::End(Status::Failed)
            }
            // A job may ask to be requeued and then exit before the order reaches it.
            (Some(StopCause::Requeued), _) => RetryDecision::Again,
            _ if outcome.is_success() => RetryDecision::End(Status::Done),
            (Some(StopCause::Cancelled), Ending::Finished) => RetryDecision::End(Status::Failed),
            (Some(StopCause::Cancelled), _) => RetryDecision::End(Status::Cancelled),
            (_, Ending::NotStarted | Ending::HostFault(_)) => RetryDecision::Again,
            (_, Ending::Postponed(_)) => RetryDecision::AgainLater,
            (_, Ending::Stopped(_)) if attempt.shape.requeueable => RetryDecision::Again,
            (_, Ending::HostLost) if attempt.shape.requeueable && may_fail_again => {
                RetryDecision::AgainAfterLoss
            }
            (_, Ending::PreExecFailed(_)) if may_fail_again => RetryDecision::AgainAfterPreExec,
            (_, Ending::Stopped(_) | Ending::HostLost | Ending::PreExecFailed(_)) => {
                RetryDecision::End(Status::Failed)
            }
            (_, Ending::OutOfMemory) => {
                self.grown_mem(job, index, attempt).map_or(failure, RetryDecision::Grow)
            }
            (
                _,
                Ending::Finished
                | Ending::Cached
                | Ending::BadOutput(_)
                | Ending::GpuOffence(_)
                | Ending::TimeLimit
                | Ending::LaunchFailed(_)
                | Ending::ShepherdDied,
            ) => failure,
        }
    }

    fn run_again(&mut self, id: AttemptId, host: String, decision: RetryDecision) {
        let now = self.out.now;
        let job = self.jobs.edit(id.job);
        job.results.set_one(id.index, Status::Blocked);
        let first_delay = job.spec.options.retry_delay().unwrap_or(FIRST_RETRY_DELAY);
        let mut count = |counter: fn(&mut ElementNotes) -> &mut u32| {
            let count = counter(job.progress_mut().notes.entry(id.index).or_default());
            *count += 1;
            *count
        };
        let times = match decision {
            RetryDecision::Retry => count(|notes| &mut notes.failures),
            RetryDecision::AgainAfterPreExec => count(|notes| &mut notes.infrastructure_failures),
            RetryDecision::AgainLater => {
                let doublings = id.number.saturating_sub(1).min(POSTPONEMENT_DOUBLINGS);
                let until = now + FIRST_RETRY_DELAY * (1 << doublings);
                job.progress_mut().delayed.insert(id.index, until);
                return;
            }
            RetryDecision::AgainAfterLoss => {
                count(|notes| &mut notes.infrastructure_failures);
                return;
            }
            RetryDecision::Grow(mem) => {
                return job.vary(id.index, &[mem].into_iter().collect(), None);
            }
            RetryDecision::Again | RetryDecision::End(_) => return,
        };
        let delay = first_delay.saturating_mul(2u32.saturating_pow(times - 1));
        let until = now + delay.min(LONGEST_RETRY_DELAY.max(first_delay));
        job.progress_mut().delayed.insert(id.index, until);
        job.vary(id.index, &Options::default(), Some(host));
    }

    /// A host that hands a job back has closed itself for a while. If that keeps happening, the job
    /// stays away for longer than the host does, so that other jobs can show which of the two is at
    /// fault.
    fn pause_if_never_launched(&mut self, id: AttemptId) {
        let job = self.jobs.edit(id.job);
        let tries = job.notes(id.index).map_or(0, |notes| notes.unstarted_attempts);
        let progress = job.progress_mut();
        let has_launched = progress.run_time_estimate.is_some() || !progress.attempts.is_empty();
        if tries < TRIES_BEFORE_A_PAUSE || has_launched {
            return;
        }
        let pause = Duration::from_secs(2u64.saturating_pow(tries)).min(LONGEST_PAUSE);
        progress.paused_until = Some(self.out.now + pause);
        let ready = job.results.with(Status::Ready).into_owned();
        job.results.set(&ready, Status::Blocked);
    }

    /// Ends elements that no worker has.
    pub(super) fn end_waiting(&mut self, id: JobId, indexes: &IndexSet, reason: Reason) {
        let Some(first) = indexes.min() else { return };
        let at = Some(self.out.now);
        let completion =
            Completion { reason: Some(reason.clone()), exit: None, post_exec: None, at };
        let job = self.jobs.edit(id);
        if job.progress().is_some() {
            job.progress_mut().last_end = at;
        }
        job.results.set(indexes, Status::Cancelled);
        *job.results.ended_with(&completion) |= indexes;
        if indexes.len() == 1 && job.results.is_array() {
            let (job, state) = (job.reference(first), Status::Cancelled.shown());
            self.out.event(EventKind::Ended { job, state, exit: None, reason });
        }
    }
}
