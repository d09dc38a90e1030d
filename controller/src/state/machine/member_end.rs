//! What the end of a member means for its attempt: nothing, a new generation, or the end.

use std::time::Duration;

use xce_model::job::{Ending, Exit, JobOption, MemberInfo, Outcome, StopCause};
use xce_model::limits::LISTED_MEMBERS;
use xce_model::scheduler_interface::Change;
use xce_model::units::{LONGEST_DURATION, Size};
use xce_model::{AttemptId, JobId};

use super::State;
use crate::state::jobs::{Attempt, Conclusion, Member, MemberPhase, Status};
use crate::state::user_records::next_estimate;

/// How long an elastic job below its least size waits for new members before it is requeued.
const SHORTFALL_TIMEOUT: Duration = Duration::from_secs(3);

/// How much one member's outcome says about the job. A lost host ranks above the command's failure,
/// because the loss causes that failure and may be reported after it.
fn significance(outcome: &Outcome) -> u8 {
    match outcome.ending {
        _ if outcome.is_success() => 3,
        Ending::Stopped(StopCause::JobOver | StopCause::JobFailed) => 0,
        Ending::Finished => 1,
        _ => 2,
    }
}

impl State {
    pub(super) fn end_member(&mut self, id: AttemptId, mut outcome: Outcome) {
        if self.jobs.member(id).is_none() {
            return;
        }
        self.leave_prefetch_queue(id);
        let attempt = self.jobs.edit_attempt(id);
        let Some(member) = attempt.remove_member(id.member) else { return };
        let was_ending = attempt.is_ending().then(|| attempt.has_failed());
        // The worker's clock may be wrong, so its time is clamped to what the controller knows.
        outcome.ended_at = outcome.ended_at.max(member.since).min(self.out.now);
        outcome.run_time = outcome.run_time.min(LONGEST_DURATION);
        attempt.cpu_time = attempt.cpu_time.saturating_add(outcome.cpu_time);
        attempt.system_time = attempt.system_time.saturating_add(outcome.system_time);
        attempt.peak_mem = attempt.peak_mem.max(outcome.peak_mem);
        if let Some(used) = &outcome.gpu_use {
            **attempt.gpu_use.get_or_insert_default() += **used;
        }
        if let (Some(gang), Some(failure)) = (&mut attempt.gang, outcome.failed_task.take())
            && !gang.layout.is_elastic()
        {
            gang.failed_tasks.push((member.host.clone(), *failure));
        }
        let (is_elastic, shape) = (attempt.elastic().is_some(), attempt.shape.clone());
        if attempt.gang.is_some() {
            self.remember_departure(id, &member, &outcome);
        }

        self.out.change(Change::Released { host: member.host.clone(), attempt: id });
        self.hosts.unsettle(&member.host);
        let was_measured = outcome.exit.is_some() || !outcome.run_time.is_zero();
        if member.phase == MemberPhase::Started {
            let ran =
                if was_measured { outcome.run_time } else { outcome.ended_at.since(member.since) };
            self.charge(&shape, &member, ran, was_measured);
            if was_measured {
                self.learn_run_time(id.job, ran);
            }
        }
        if outcome.ending == Ending::Finished && outcome.is_success() {
            self.learn_peak(id.job, Size(outcome.peak_mem.0 / u64::from(member.tasks.max(1))));
        }
        if outcome.is_fault() && member.stop_cause.is_none() {
            self.note_interruption(id, outcome.ended_at);
        }
        match is_elastic {
            true => self.elastic_member_ended(id.whole(), member, outcome),
            false => self.rigid_member_ended(id.whole(), member, outcome),
        }
        // The claim of a job that is ending lists all its hosts, and most members' ends leave it as it is.
        let is_as_it_was = |it: &Attempt| {
            !is_elastic && !it.members.is_empty() && was_ending == Some(it.has_failed())
        };
        if !self.jobs.attempt(id).is_some_and(is_as_it_was) {
            self.settle_attempt(id.whole());
        }
        self.follow_stall(id.whole());
    }

    fn remember_departure(&mut self, id: AttemptId, member: &Member, outcome: &Outcome) {
        let attempt = self.jobs.edit_attempt(id);
        let reason = Some(attempt.member_reason(member, outcome));
        // Nothing is measured of a member that was lost.
        let held = || outcome.ended_at.since(member.since);
        let run_time = Some(if outcome.run_time.is_zero() { held() } else { outcome.run_time });
        let Some(gang) = &mut attempt.gang else { return };
        if gang.layout.is_elastic() && gang.departed.len() == LISTED_MEMBERS as usize {
            gang.departed.pop_front();
        }
        gang.departed.push_back(MemberInfo {
            exit: outcome.exit,
            reason,
            run_time,
            ..member.info(&attempt.shape)
        });
    }

    /// Feeds a member's run time to prefetching.
    fn learn_run_time(&mut self, id: JobId, ran: Duration) {
        let job = self.jobs.edit(id);
        let progress = job.progress_mut();
        progress.run_time_estimate = Some(next_estimate(progress.run_time_estimate, ran));
        if !job.results.is_array() {
            self.accounts.note_run_time(&job.user, job.spec.name(), ran);
        }
    }

    /// The end of any member ends a job that is not elastic. The job's outcome is its command's,
    /// with the ending that says most.
    fn rigid_member_ended(&mut self, whole: AttemptId, member: Member, mut outcome: Outcome) {
        let attempt = self.jobs.edit_attempt(whole);
        let is_first = member.is_first();
        let never_started = matches!(
            outcome.ending,
            Ending::NotStarted | Ending::HostFault(_) | Ending::PreExecFailed(_)
        );
        if never_started && !is_first && !attempt.shape.requeueable {
            // The command has run even so, and must not run again.
            outcome.ending = Ending::HostLost;
        }
        match attempt.conclusion.as_deref_mut() {
            None => attempt.decide(member.host, outcome),
            Some(known) => {
                if significance(&outcome) > significance(&known.outcome) {
                    (known.host, known.outcome.ending) = (member.host, outcome.ending.clone());
                }
                if is_first {
                    known.outcome = Outcome { ending: known.outcome.ending.clone(), ..outcome };
                }
            }
        }
        // If all members are already being stopped, leave the command alone: it may be writing a
        // checkpoint.
        if is_first || member.stop_cause.is_none() {
            self.stop_remaining_members(whole);
        }
    }

    /// Works out what follows from a change to an attempt, which may be the attempt's end.
    pub(super) fn settle_attempt(&mut self, whole: AttemptId) {
        let Some(attempt) = self.jobs.attempt(whole) else { return };
        let is_elastic = attempt.elastic().is_some();
        let may_claim_hosts = !is_elastic && attempt.gang.is_some() && attempt.is_ending();
        if let Some(at) = attempt.resumes_at() {
            self.jobs.wake_at(at, whole.job);
        }
        if is_elastic {
            self.time_shortfall(whole);
        }
        if self.jobs.attempt(whole).is_some_and(|attempt| attempt.members.is_empty()) {
            self.settle_memberless(whole);
        }
        if may_claim_hosts {
            self.publish_restart_claim(whole);
        }
        if is_elastic {
            let bounds = self.jobs.attempt(whole).and_then(|attempt| attempt.elastic_bounds());
            self.out.change(Change::ElasticBounds { attempt: whole, bounds });
        }
    }

    /// Starts or stops an elastic job's wait for new members, and ends the job once it is overdue.
    fn time_shortfall(&mut self, whole: AttemptId) {
        let (attempt, now) = (self.jobs.edit_attempt(whole), self.out.now);
        let may_grow = attempt.pause.is_none() && attempt.members.iter().all(|it| !it.is_leaving);
        let is_short = attempt.members_missing() > 0;
        let Some(gang) = &mut attempt.gang else { return };
        if !is_short {
            gang.shortfall = None;
        } else if let Some(short) = &mut gang.shortfall {
            short.until = may_grow.then(|| short.until.unwrap_or(now + SHORTFALL_TIMEOUT));
        }
        match attempt.deadline() {
            Some(deadline) if deadline <= now => {
                let short = attempt.gang.as_mut().and_then(|gang| gang.shortfall.take());
                let (host, ending) =
                    short.map_or((String::new(), Ending::TimeLimit), |it| (it.host, it.ending));
                attempt.decide(host, Outcome::bare(ending, now));
                self.stop_members(whole, StopCause::Resized);
            }
            Some(deadline) => self.jobs.wake_at(deadline, whole.job),
            None => {}
        }
    }

    /// Ends the job's attempts whose deadlines have passed.
    pub(super) fn expire_attempts(&mut self, job: JobId) {
        let is_due = |deadline| deadline <= self.out.now;
        let due = self.jobs[job].attempts().filter(|(_, it)| it.deadline().is_some_and(is_due));
        for whole in Vec::from_iter(due.map(|(whole, _)| whole)) {
            self.settle_attempt(whole);
        }
    }

    fn settle_memberless(&mut self, whole: AttemptId) {
        let stays_open = self.jobs[whole.job].spec.options.has(JobOption::KeepOpen);
        let (attempt, now) = (self.jobs.edit_attempt(whole), self.out.now);
        let is_finished =
            attempt.elastic().is_some_and(|it| it.is_finishing && (!stays_open || it.target == 0));
        let undecided = |outcome| Conclusion { host: String::new(), outcome };
        let Conclusion { host, mut outcome } =
            match (attempt.conclusion.take(), attempt.stop_cause()) {
                (Some(conclusion), _) => *conclusion,
                (None, Some(cause)) => undecided(Outcome::bare(Ending::Stopped(cause), now)),
                (None, None) if is_finished => undecided(Outcome {
                    exit: Some(Exit::Code(0)),
                    ..Outcome::bare(Ending::Finished, now)
                }),
                // No worker is there to report that the job is suspended, or has been resumed.
                (None, None) if attempt.pause.is_some() => {
                    return self.show_as(whole, Status::Running, Status::Suspended);
                }
                (None, None) => return self.show_as(whole, Status::Suspended, Status::Running),
            };
        (outcome.cpu_time, outcome.peak_mem) = (attempt.cpu_time, attempt.peak_mem);
        (outcome.system_time, outcome.gpu_use) = (attempt.system_time, attempt.gpu_use.take());
        if attempt.gang.is_some() {
            outcome.ended_at = now;
        }
        if attempt.elastic().is_some() {
            outcome.run_time = attempt.elapsed(now);
        }
        if !host.is_empty() && outcome.ending != Ending::Finished {
            // The attempt's reason will name this host.
            attempt.host = host;
        }
        self.conclude(whole, outcome);
    }
}
