//! What the end of an attempt means for its element: a result, or another attempt.

use std::time::Duration;

use xce_model::event::EventKind;
use xce_model::job::{Ending, Exit, JobOption, Outcome, Reason, StopCause};
use xce_model::schedule::Change;
use xce_model::units::{Size, Span};
use xce_model::{AttemptId, IndexSet, JobId};

use super::elements::Verdict;
use super::job::Notes;
use super::view::{attempt_info, cancelled, clip};
use super::{Archived, Attempt, Job, Phase, State, Status};

/// Failed pre-execs and lost hosts that one element may have. A job that brings down every host
/// that it touches must not go round for ever.
const MOST_SETBACKS: u32 = 5;
const FIRST_RETRY_DELAY: Duration = Duration::from_secs(1);
const LONGEST_RETRY_DELAY: Duration = Duration::from_secs(600);

enum Sequel {
    End(Status),
    /// At once, and at no cost to its retries.
    Again,
    /// Likewise, but it counts as a setback.
    AgainAfterLoss,
    AgainAfterPreExec,
    Retry,
    Grow(Size),
}

impl State {
    pub(super) fn conclude(&mut self, id: AttemptId, mut outcome: Outcome) {
        if id.is_member() {
            return self.conclude_member(id, outcome);
        }
        self.leave_backlog(id);
        let now = self.stored.now;
        let job = self.edit(id.job);
        let Some(attempt) = job.progress_mut().attempts.remove(&id.index) else { return };
        job.count_attempt(id.index, id.number);
        job.progress_mut().sets.retain(|(index, _), _| *index != id.index);
        let spooled = &mut job.progress_mut().spooled;
        *spooled = outcome.spooled.into_iter().fold(*spooled, u64::saturating_add);
        outcome.ended_at = outcome.ended_at.clamp(attempt.since, now);
        outcome.run_time = outcome.run_time.min(xce_model::units::LONGEST_DURATION);
        if attempt.gang.is_none() {
            self.publish(Change::Released { host: attempt.host.clone(), attempt: id });
            self.unsettled_hosts.insert(attempt.host.clone());
            if attempt.phase == Phase::Started && outcome.exit.is_some() {
                self.learn(id.job, &attempt, &outcome);
            }
        }

        let job = &self.stored.jobs[&id.job];
        let sequel = self.sequel(job, id.index, &attempt, &outcome);
        let reason = match sequel {
            Sequel::End(Status::Cancelled) => cancelled(),
            _ => reason(&attempt, &outcome),
        };
        let (reference, exit, post_exec) =
            (job.reference(id.index), outcome.exit, outcome.post_exec);
        let is_cached = outcome.ending == Ending::Cached;
        let mut info = attempt_info(reference.index, &attempt);
        (info.outcome, info.reason) = (Some(outcome), Some(reason.clone()));
        self.effects.archive.push(Archived::Attempt(id, info));

        let Sequel::End(status) = sequel else {
            self.run_again(id, attempt.host, sequel);
            return self.event(EventKind::Requeued { job: reference, reason });
        };
        let verdict = Verdict {
            reason: (status != Status::Done || is_cached).then(|| reason.clone()),
            exit,
            post_exec,
            at: None,
        };
        let results = &mut self.edit(id.job).results;
        results.set_one(id.index, status);
        results.ended_with(&verdict).insert(id.index);
        if reference.index.is_some() {
            self.event(EventKind::Ended { job: reference, state: status.shown(), exit, reason });
        }
    }

    fn sequel(&self, job: &Job, index: u32, attempt: &Attempt, outcome: &Outcome) -> Sequel {
        let notes = job.notes(index).cloned().unwrap_or_default();
        let may_set_back = notes.setbacks + 1 < MOST_SETBACKS;
        let failure = match notes.failures < job.spec.options.retries().unwrap_or(0) {
            true => Sequel::Retry,
            false => Sequel::End(Status::Failed),
        };
        // One that outlasts any allocation would start afresh in each, for ever.
        let is_evicted = outcome.ending == Ending::Stopped(StopCause::WorkerStopped)
            && self.stored.hosts.get(&attempt.host).is_some_and(|it| it.offer.leaves_at.is_some())
            && job.spec.options.checkpoint_signal().is_none();
        let ending = if is_evicted { &Ending::HostLost } else { &outcome.ending };
        match (attempt.stop_cause(), ending) {
            // A job may ask to be requeued and then exit before the order reaches it.
            (Some(StopCause::Requeued), _) => Sequel::Again,
            _ if outcome.is_success() => Sequel::End(Status::Done),
            (Some(StopCause::Cancelled), Ending::Finished) => Sequel::End(Status::Failed),
            (Some(StopCause::Cancelled), _) => Sequel::End(Status::Cancelled),
            (_, Ending::NotStarted | Ending::HostFault(_)) => Sequel::Again,
            (_, Ending::Stopped(_)) if attempt.shape.requeueable => Sequel::Again,
            (_, Ending::HostLost) if attempt.shape.requeueable && may_set_back => {
                Sequel::AgainAfterLoss
            }
            (_, Ending::PreExecFailed(_)) if may_set_back => Sequel::AgainAfterPreExec,
            (_, Ending::Stopped(_) | Ending::HostLost | Ending::PreExecFailed(_)) => {
                Sequel::End(Status::Failed)
            }
            (_, Ending::OutOfMemory) => self.grown_mem(job, attempt).map_or(failure, Sequel::Grow),
            (
                _,
                Ending::Finished
                | Ending::Cached
                | Ending::BadOutput(_)
                | Ending::TimeLimit
                | Ending::LaunchFailed(_)
                | Ending::ShepherdDied,
            ) => failure,
        }
    }

    /// More memory for the next attempt, as far as a host that it may use and its queue allow.
    fn grown_mem(&self, job: &Job, attempt: &Attempt) -> Option<Size> {
        let had = attempt.shape.need.mem;
        let wanted = Size(had.0.saturating_mul(job.spec.options.mem_growth()?.into()) / 100);
        let present = self
            .allocations
            .hosts
            .iter()
            .filter(|host| host.state != xce_model::host::HostState::Gone);
        let usable = present.filter(|host| self.allocations.need_on(&attempt.shape, host).is_ok());
        let largest = usable.map(|host| host.offer.mem).max()?;
        let allowed = self.stored.conf.queue(job.queue()).and_then(|queue| queue.max_mem);
        Some(wanted.min(largest).min(allowed.unwrap_or(largest))).filter(|&grown| grown > had)
    }

    fn run_again(&mut self, id: AttemptId, host: String, sequel: Sequel) {
        let now = self.stored.now;
        let job = self.edit(id.job);
        job.results.set_one(id.index, Status::Blocked);
        let first_delay = job.spec.options.retry_delay().unwrap_or(FIRST_RETRY_DELAY);
        let mut count = |counter: fn(&mut Notes) -> &mut u32| {
            let count = counter(job.progress_mut().notes.entry(id.index).or_default());
            *count += 1;
            *count
        };
        let times = match sequel {
            Sequel::Retry => count(|notes| &mut notes.failures),
            Sequel::AgainAfterPreExec => count(|notes| &mut notes.setbacks),
            Sequel::AgainAfterLoss => {
                count(|notes| &mut notes.setbacks);
                return;
            }
            Sequel::Grow(mem) => return job.vary(id.index, [JobOption::Mem(mem)], None),
            Sequel::Again | Sequel::End(_) => return,
        };
        let delay = first_delay.saturating_mul(2u32.saturating_pow(times - 1));
        let until = now + delay.min(LONGEST_RETRY_DELAY.max(first_delay));
        job.progress_mut().delayed.insert((until, id.index));
        job.vary(id.index, [], Some(host));
    }

    /// Ends elements that no worker has.
    pub(super) fn end_waiting(&mut self, id: JobId, indexes: &IndexSet, reason: Reason) {
        let Some(first) = indexes.min() else { return };
        let at = Some(self.stored.now);
        let verdict = Verdict { reason: Some(reason.clone()), exit: None, post_exec: None, at };
        let job = self.edit(id);
        job.results.set(indexes, Status::Cancelled);
        *job.results.ended_with(&verdict) |= indexes;
        if indexes.len() == 1 && job.results.is_array() {
            let (job, state) = (job.reference(first), Status::Cancelled.shown());
            self.event(EventKind::Ended { job, state, exit: None, reason });
        }
    }

    /// Feeds an attempt's run time to fair share, to predictions, and to sending ahead.
    pub(super) fn learn(&mut self, id: JobId, attempt: &Attempt, outcome: &Outcome) {
        let ran = outcome.run_time;
        // Quick to rise and slow to fall, since a long element that was sent ahead costs more.
        let averaged = |pace: Option<Duration>| {
            pace.map_or(
                ran,
                |pace| if ran > pace { (pace + ran) / 2 } else { (pace * 3 + ran) / 4 },
            )
        };
        let job = self.edit(id);
        let name = (!job.results.is_array()).then(|| job.spec.name().to_owned());
        job.progress_mut().pace = Some(averaged(job.progress_mut().pace));

        let record = self.charge(attempt, ran);
        if let Some(name) = name {
            let earlier = record.pace.take().filter(|(same, _)| *same == name);
            record.pace = Some((name, averaged(earlier.map(|(_, pace)| pace))));
        }
    }

    /// Counts time in which the attempt's CPUs were held against its user's share.
    pub(super) fn charge(&mut self, attempt: &Attempt, ran: Duration) -> &mut super::UserRecord {
        let (user, cpus) = (&attempt.shape.user, attempt.grant.need.cpus);
        let (now, half_life) = (self.stored.now, self.stored.conf.fair_share.half_life.0);
        self.unsettled_users.insert(user.clone());
        let record = self.stored.users.entry(user.clone()).or_default();
        xce_scheduler::usage::record(&mut record.usage, cpus, ran, now, half_life);
        record
    }
}

pub(super) fn reason(attempt: &Attempt, outcome: &Outcome) -> Reason {
    let host = &attempt.host;
    let (code, text) = match (&outcome.ending, outcome.exit) {
        (Ending::Finished, Some(exit @ Exit::Code(_))) => ("exit", exit.to_string()),
        (Ending::Finished, Some(exit)) => ("signal", exit.to_string()),
        (Ending::Finished | Ending::ShepherdDied, _) => {
            ("host_lost", format!("its shepherd process on {host} died"))
        }
        (Ending::TimeLimit, _) => match attempt.shape.time_limit {
            // A new limit may have come when it was already being stopped for the old one.
            Some(limit) if limit <= outcome.run_time + Duration::from_secs(1) => {
                ("time_limit", format!("reached its time limit of {}", Span(limit)))
            }
            _ => ("time_limit", "reached its time limit".into()),
        },
        (Ending::OutOfMemory, _) => match attempt.grant.need.mem {
            Size(0) => ("out_of_memory", format!("{host} ran out of memory")),
            limit => ("out_of_memory", format!("used more than its {limit} of memory")),
        },
        (Ending::LaunchFailed(cause) | Ending::PreExecFailed(cause), _) => {
            ("launch_failed", clip(cause))
        }
        (Ending::HostFault(cause), _) => {
            ("launch_failed", format!("{host} failed: {}", clip(cause)))
        }
        (Ending::Cached, _) => ("cached", "did not have to run, as its result was cached".into()),
        (Ending::BadOutput(cause), _) => ("bad_output", clip(cause)),
        (Ending::NotStarted, _) => ("launch_failed", format!("did not get to start on {host}")),
        (Ending::HostLost | Ending::Stopped(StopCause::Superseded), _) => {
            ("host_lost", format!("its host {host} was lost"))
        }
        (Ending::Stopped(StopCause::WorkerStopped), _) => {
            ("host_lost", format!("the worker on {host} stopped"))
        }
        (Ending::Stopped(StopCause::Drained), _) => {
            ("drained", format!("left {host}, which drains"))
        }
        (Ending::Stopped(StopCause::Preempted), _) => {
            ("preempted", "made way for a higher queue".into())
        }
        (Ending::Stopped(StopCause::Resized), _) if attempt.gang.is_some() => {
            ("resized", "fell below its least size".into())
        }
        (Ending::Stopped(StopCause::Resized), _) => ("resized", "was told to leave".into()),
        (Ending::Stopped(StopCause::JobOver), _) => ("job_over", "ended with its job".into()),
        (Ending::Stopped(StopCause::Requeued), _) => ("requeued", "was requeued".into()),
        (Ending::Stopped(StopCause::Cancelled), _) => return cancelled(),
    };
    Reason::new(code, text)
}
