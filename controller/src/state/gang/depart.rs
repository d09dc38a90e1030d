//! What the end of a member means for its job: nothing, a new generation, or the end.

use std::time::Duration;

use xce_model::job::{Ending, Exit, JobOption, MemberInfo, Outcome, StopCause};
use xce_model::limits::MEMBERS;
use xce_model::schedule::Change;
use xce_model::units::LONGEST_DURATION;
use xce_model::{AttemptId, JobId};

use super::{FIRST_MEMBER, Member, Shortfall};
use crate::state::conclude::reason;
use crate::state::{Phase, State, Status};

/// How long an elastic job below its least size waits for newcomers before it is requeued.
const SHORTFALL_PATIENCE: Duration = Duration::from_secs(3);

/// How much one member's outcome says about the job. When a host is lost, the command fails for
/// that reason and may well be reported first.
fn weight(outcome: &Outcome) -> u8 {
    match outcome.ending {
        _ if outcome.is_success() => 3,
        Ending::Stopped(StopCause::JobOver) => 0,
        Ending::Finished => 1,
        _ => 2,
    }
}

impl State {
    pub(in crate::state) fn conclude_member(&mut self, id: AttemptId, mut outcome: Outcome) {
        if self.attempt(id).is_none() {
            return;
        }
        let gang = self.gang_mut(id);
        let Some(member) = gang.members.remove(&id.member) else { return };
        outcome.run_time = outcome.run_time.min(LONGEST_DURATION);
        gang.cpu_time = gang.cpu_time.saturating_add(outcome.cpu_time);
        gang.peak_mem = gang.peak_mem.max(outcome.peak_mem);
        if gang.departed.len() == MEMBERS as usize {
            gang.departed.pop_front();
        }
        let (exit, reason) = (outcome.exit, Some(reason(&member.attempt, &outcome)));
        // Nothing is measured of a member that was lost.
        let held = || outcome.ended_at.since(member.attempt.since);
        let run_time = Some(if outcome.run_time.is_zero() { held() } else { outcome.run_time });
        gang.departed.push_back(MemberInfo { exit, reason, run_time, ..member.info(id.member) });
        let is_elastic = gang.layout.is_elastic();

        let host = member.attempt.host.clone();
        self.publish(Change::Released { host: host.clone(), attempt: id });
        self.unsettled_hosts.insert(host);
        if member.attempt.phase == Phase::Started && outcome.ending != Ending::HostLost {
            self.learn(id.job, &member.attempt, &outcome);
        }
        match is_elastic {
            true => self.elastic_member_ended(id.whole(), member, outcome),
            false => self.rigid_member_ended(id, member, outcome),
        }
        self.settle_gang(id.whole());
    }

    fn rigid_member_ended(&mut self, id: AttemptId, member: Member, mut outcome: Outcome) {
        let is_first = id.member == FIRST_MEMBER;
        let never_started = matches!(outcome.ending, Ending::NotStarted | Ending::HostFault(_));
        if never_started && !is_first && !member.attempt.shape.requeueable {
            // The command has run even so, and must not run again.
            outcome.ending = Ending::HostLost;
        }
        let (host, verdict) = self
            .gang_mut(id)
            .verdict
            .get_or_insert_with(|| (member.attempt.host.clone(), outcome.clone()));
        if weight(&outcome) > weight(verdict) {
            (*host, verdict.ending) = (member.attempt.host.clone(), outcome.ending.clone());
        }
        if is_first {
            *verdict = Outcome { ending: verdict.ending.clone(), ..outcome };
        }
        // If all are being stopped, the command may be writing a checkpoint.
        if is_first || member.attempt.stop_cause().is_none() {
            self.stop_members(id.whole(), StopCause::JobOver);
        }
    }

    fn elastic_member_ended(&mut self, whole: AttemptId, member: Member, outcome: Outcome) {
        let Some(attempt) = self.attempt(whole).filter(|it| !it.is_ending()) else { return };
        let Some(gang) = attempt.gang.as_ref().filter(|_| !member.is_leaving) else { return };
        let allowed = self.stored.jobs[&whole.job].spec.options.replace().unwrap_or(0);
        let host = member.attempt.host.clone();
        let loss = match &outcome.ending {
            _ if outcome.is_success() => {
                let gang = self.gang_mut(whole);
                (gang.is_finishing, gang.shortfall) = (true, None);
                return self.announce(whole, &[]);
            }
            Ending::HostLost | Ending::Stopped(_) => Some(outcome.ending.clone()),
            Ending::NotStarted | Ending::HostFault(_) => Some(Ending::HostLost),
            Ending::TimeLimit => None,
            _ if gang.replaced >= allowed => None,
            _ => {
                self.gang_mut(whole).replaced += 1;
                if self.replace_member(whole, &member) {
                    return;
                }
                Some(outcome.ending.clone())
            }
        };
        // A job that is finishing cannot make up for the member, and is not done without it.
        match loss {
            Some(ending) if !self.gang_mut(whole).is_finishing => {
                self.note_loss(whole, host, ending);
                self.announce(whole, &[]);
            }
            Some(ending) => {
                self.end_gang(whole, host, Outcome { ending, ..outcome }, StopCause::Resized)
            }
            None => self.end_gang(whole, host, outcome, StopCause::JobOver),
        }
    }

    /// Remembers why the job is below its least size, if it now is.
    pub(super) fn note_loss(&mut self, whole: AttemptId, host: String, ending: Ending) {
        let gang = self.gang_mut(whole);
        if gang.size() < gang.least() {
            gang.shortfall.get_or_insert(Shortfall { host, ending, until: None });
        }
    }

    /// Ends the job with this outcome, once its members have been stopped for `cause`.
    pub(super) fn end_gang(
        &mut self,
        whole: AttemptId,
        host: String,
        outcome: Outcome,
        cause: StopCause,
    ) {
        self.gang_mut(whole).verdict.get_or_insert((host, outcome));
        self.stop_members(whole, cause);
    }

    pub(in crate::state) fn stop_members(&mut self, whole: AttemptId, cause: StopCause) {
        for id in self.member_ids(whole) {
            if self.attempt(id).is_some_and(|member| member.stop_cause() != Some(cause)) {
                self.stop(id, cause);
            }
        }
    }

    /// Works out what follows from a change to a parallel job. It may be the attempt's end.
    pub(in crate::state) fn settle_gang(&mut self, whole: AttemptId) {
        let Some(attempt) = self.attempt(whole).filter(|it| it.gang.is_some()) else { return };
        let (now, is_paused) = (self.stored.now, attempt.pause.is_some());
        let gang = self.gang_mut(whole);
        let (is_empty, is_elastic) = (gang.members.is_empty(), gang.layout.is_elastic());
        let may_grow = !is_paused && gang.members.len() as u32 == gang.size();
        if gang.size() >= gang.least() {
            gang.shortfall = None;
        } else if let Some(short) = &mut gang.shortfall {
            short.until = may_grow.then(|| short.until.unwrap_or(now + SHORTFALL_PATIENCE));
        }
        match self.attempt(whole).and_then(|attempt| attempt.gang_deadline()) {
            Some(deadline) if deadline <= now => self.expire(whole),
            deadline => self.wakeups.extend(deadline.map(|at| (at, whole.job))),
        }
        if is_empty {
            // No worker is there to report it.
            let states = [Status::Running, Status::Suspended];
            self.show_as(whole, states[usize::from(!is_paused)], states[usize::from(is_paused)]);
            self.conclude_if_over(whole);
        }
        if is_elastic {
            self.publish_bounds(whole);
        }
    }

    fn expire(&mut self, whole: AttemptId) {
        let now = self.stored.now;
        let short = self.gang_mut(whole).shortfall.take();
        let (host, ending) =
            short.map_or((String::new(), Ending::TimeLimit), |it| (it.host, it.ending));
        self.end_gang(whole, host, Outcome::bare(ending, now), StopCause::Resized);
    }

    /// Time has passed for the job.
    pub(in crate::state) fn review_gangs(&mut self, job: JobId) {
        let is_due = |deadline| deadline <= self.stored.now;
        let attempts = self.stored.jobs[&job].attempts();
        let due = attempts.filter(|(_, attempt)| attempt.gang_deadline().is_some_and(is_due));
        due.map(|(id, _)| id).collect::<Vec<_>>().into_iter().for_each(|id| self.settle_gang(id));
    }

    /// For a gang that has no members left.
    fn conclude_if_over(&mut self, whole: AttemptId) {
        let Some(attempt) = self.attempt(whole) else { return };
        let Some(gang) = &attempt.gang else { return };
        let now = self.stored.now;
        let stays_open = self.stored.jobs[&whole.job].spec.options.has(JobOption::KeepOpen);
        let (host, outcome) = match (gang.verdict.clone(), attempt.stop_cause()) {
            (Some(verdict), _) => verdict,
            (None, Some(cause)) => (String::new(), Outcome::bare(Ending::Stopped(cause), now)),
            (None, None) if gang.is_finishing && (!stays_open || gang.target == 0) => {
                let exit = Some(Exit::Code(0));
                (String::new(), Outcome { exit, ..Outcome::bare(Ending::Finished, now) })
            }
            (None, None) => return,
        };
        let run_time =
            if gang.layout.is_elastic() { attempt.elapsed(now) } else { outcome.run_time };
        let (cpu_time, peak_mem) = (gang.cpu_time, gang.peak_mem);
        if !host.is_empty() && outcome.ending != Ending::Finished {
            // The reason will name it.
            self.edit_attempt(whole, |attempt| attempt.host = host);
        }
        self.conclude(whole, Outcome { ended_at: now, run_time, cpu_time, peak_mem, ..outcome });
    }
}
