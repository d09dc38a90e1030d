//! A job's output and input. They pass between client and worker a chunk at a time, when the client
//! asks, so the controller holds no more than that and none of it enters the log.

use xce_model::fault::{Fault, FaultKind};
use xce_model::job::paths::Destination;
use xce_model::job::{AttemptInfo, MemberInfo};
use xce_model::limits::CHUNK_BYTES;
use xce_model::{AttemptId, JobRef, invalid};
use xce_protocol::codec::level::FIRST_LEVEL;
use xce_protocol::message::{
    InputData, JobInput, Order, OutputChunk, OutputSource, ReadOutput, Reply, StepRequest, Stream,
};

use super::query::Found;
use super::{Action, Context, Handled};
use crate::shared::Trigger;
use crate::state::lookup::one_element;
use crate::state::{FIRST_MEMBER, Job, Member, MemberPhase, Presence};

impl Context<'_> {
    /// Finds a job whose output the peer may read, and to which it may send input.
    pub(super) fn find_own(&self, target: JobRef) -> Result<Found, Fault> {
        let found = self.find(target)?;
        match self.actor()?.may_manage(&found.job) {
            true => Ok(found),
            false => {
                Err(FaultKind::Denied
                    .because(format!("job {target} belongs to {}", found.job.user)))
            }
        }
    }

    pub(super) fn read_output(&self, read: &ReadOutput) -> Handled {
        let Found { job, seen } = self.find_own(read.job)?;
        let index = one_element(&job.results, read.job)?;
        let made = job.attempts_made(index);
        let number = read.attempt.map_or_else(|| self.latest_writer(&job, index), Ok)?.max(1);
        let whole = job.attempt(index).filter(|attempt| attempt.number == number);
        let member = if job.is_parallel() { read.member.unwrap_or(FIRST_MEMBER) } else { 0 };
        let current = whole.and_then(|whole| whole.member(member));
        // Until its start is reported, the worker may not know the attempt, and call it ended.
        if current.map_or(number > made, |attempt| attempt.phase != MemberPhase::Started) {
            return Ok(match read.wait && job.results.completion(index).is_none() {
                true => Action::Park { trigger: Trigger::JobChanges(job.id), seen },
                false => Action::Reply(Reply::Output(None)),
            });
        }

        let past = || self.shared.read_history(|history| history.attempt(job.id, index, number));
        let listed = match whole {
            _ if member == 0 => None,
            Some(whole) => Some(whole.info(None)),
            None => past()?.filter(may_have_output),
        };
        let listed =
            listed.and_then(|attempt| attempt.members.into_iter().find(|it| it.id == member));
        let writer = listed.as_ref().map(MemberInfo::output_owner);
        let streams_on = |host: &str| job.paths(index, host).streams_of(writer.unwrap_or_default());
        let streams = streams_on("");
        let mut cursor = read.cursor;
        for (offset, stream) in cursor.iter_mut().zip(&streams) {
            if matches!(stream, Destination::Discard | Destination::WithStdout) {
                *offset = None;
            }
        }
        let host = match current {
            Some(attempt) => Some(attempt.host.clone()),
            None if whole.is_none()
                && !streams.iter().any(is_file)
                && job.progress().is_some_and(|p| p.spooled == 0) =>
            {
                None
            }
            None if member > 0 => listed.filter(member_may_have_output).map(|member| member.host),
            None => past()?.filter(may_have_output).map(|attempt| attempt.host),
        };
        let Some(host) = host.filter(|_| cursor != [None; 2]) else {
            if current.is_some() && read.wait {
                return Ok(Action::Park { trigger: Trigger::JobChanges(job.id), seen });
            }
            let (stream, offset) = (Stream::Stdout, read.cursor[0].unwrap_or(0));
            let nothing = OutputChunk {
                attempt: number,
                stream,
                offset,
                bytes: Default::default(),
                end: current.is_none(),
            };
            return Ok(Action::Reply(Reply::Output(Some(nothing))));
        };
        let streams = streams_on(&host);
        let attempt = AttemptId { job: job.id, index, number, member };
        let other = read.through.as_ref().filter(|_| !self.shared.workers.is_connected(&host));
        let host = other.map_or(Ok(host), |other| self.stand_in(&job, other))?;
        // A worker that is too old for `tail` would refuse the order, and so sends the whole file.
        let tail = read.tail.filter(|_| self.worker_level(&host) > FIRST_LEVEL);
        let source = OutputSource { attempt, user: job.user.to_string(), streams, tail };
        let wait = read.wait;
        let order = Box::new(move |relay| Order::Read { relay, source, cursor, wait });
        self.relay_to(host, order, wait && current.is_some(), seen)
    }

    fn worker_level(&self, host: &str) -> u16 {
        self.shared.live.read().state.hosts().get(host).map_or(FIRST_LEVEL, |it| it.offer.level)
    }

    /// A worker reads as the job's owner, so it may stand in only where the job could have run.
    fn stand_in(&self, job: &Job, name: &str) -> Result<String, Fault> {
        let state = &self.shared.live.read().state;
        let only_user = state.hosts().named(name)?.offer.only_user.as_ref();
        match state.conf().queue_uses(job.queue(), name)
            && only_user.is_none_or(|it| *it == *job.user)
        {
            true => Ok(name.into()),
            false => {
                Err(FaultKind::Denied.because(format!("job {} may not use host {name}", job.id)))
            }
        }
    }

    /// The attempt through which to read an element's file: the running one, or else the last one
    /// that has written there.
    fn latest_writer(&self, job: &Job, index: u32) -> Result<u32, Fault> {
        const ATTEMPTS_SEARCHED: u32 = 100;
        let made = job.attempts_made(index);
        if made <= 1 || job.attempt(index).is_some_and(|attempt| attempt.has_started) {
            return Ok(made);
        }
        let past = self
            .shared
            .read_history(|history| history.attempts(job.id, index, ATTEMPTS_SEARCHED))?;
        Ok(past.iter().rfind(|it| may_have_output(it)).map_or(made, |attempt| attempt.number))
    }

    pub(super) fn write_input(&self, JobInput { job, data }: JobInput) -> Handled {
        let Found { job, seen } = self.find_own(job.into())?;
        if job.spec.options.attach().is_none() {
            return Err(FaultKind::Conflict
                .because(format!("job {} is not attached, and takes no input", job.id)));
        }
        if matches!(&data, InputData::Bytes { bytes, .. } if bytes.len() > CHUNK_BYTES) {
            return Err(invalid!("one message takes at most {CHUNK_BYTES} bytes of input").into());
        }
        let mut first_members = job.attempts().filter_map(|(whole, attempt)| {
            let first = attempt.members.first().filter(|member| member.is_first())?;
            Some((AttemptId { member: first.id, ..whole }, first))
        });
        match first_members.find(|(_, member)| member.phase == MemberPhase::Started) {
            Some((attempt, started)) => {
                let order = Box::new(move |relay| Order::Write { relay, attempt, data });
                self.relay_to(started.host.clone(), order, true, seen)
            }
            None if job.ended_at.is_some() => Ok(Action::Reply(Reply::Done)),
            None => Ok(Action::Park { trigger: Trigger::JobChanges(job.id), seen }),
        }
    }

    pub(super) fn measure(
        &self,
        target: JobRef,
        member: Option<u32>,
        step: Option<u32>,
    ) -> Handled {
        let Found { job, seen } = self.find_own(target)?;
        let index = one_element(&job.results, target)?;
        let is_wanted =
            |it: &&Member| it.phase == MemberPhase::Started && member.is_none_or(|id| id == it.id);
        let whole = job.attempt(index);
        let (whole, part) = whole
            .zip(whole.and_then(|it| it.members.iter().map(Box::as_ref).find(is_wanted)))
            .ok_or_else(|| {
                FaultKind::Conflict.because(format!("job {target} has nothing running to measure"))
            })?;
        let attempt = AttemptId { job: job.id, index, number: whole.number, member: part.id };
        let order = Box::new(move |relay| Order::StepRequest {
            relay,
            attempt,
            step: step.unwrap_or(0),
            request: if step.is_some() { StepRequest::MeasureStep } else { StepRequest::Measure },
        });
        self.relay_to(part.host.clone(), order, false, seen)
    }

    /// A `patient` request waits for a worker that is away. Every request waits for a worker that
    /// is expected back after a change of leader.
    pub(super) fn relay_to(
        &self,
        host: String,
        order: Box<dyn FnOnce(u64) -> Order>,
        patient: bool,
        seen: u64,
    ) -> Handled {
        if self.shared.workers.is_connected(&host) {
            return Ok(Action::Relay { host, order });
        }
        let presence =
            self.shared.live.read().state.hosts().by_name().get(&host).map(|host| host.presence);
        match patient || matches!(presence, Some(Presence::Expected | Presence::Connected)) {
            true => Ok(Action::Park { trigger: Trigger::Anything, seen }),
            false => {
                Err(FaultKind::HostAway.because(format!("the worker on {host} is not connected")))
            }
        }
    }
}

fn is_file(stream: &Destination) -> bool {
    matches!(stream, Destination::File { .. })
}

/// An attempt that never got as far as its user's commands has written nothing, and a file of its
/// name may hold another job's output.
fn may_have_output(attempt: &AttemptInfo) -> bool {
    attempt.outcome.as_ref().is_none_or(|it| !it.is_unstarted() || it.spooled != [0; 2])
}

fn member_may_have_output(member: &MemberInfo) -> bool {
    member.exit.is_some() || member.reason.as_ref().is_none_or(|it| it.code != "launch_failed")
}
