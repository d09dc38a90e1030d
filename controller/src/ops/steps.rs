//! The `runtasks` opcode, and the query for a job's members.

use xce_model::fault::{Fault, FaultKind};
use xce_model::job::Roster;
use xce_model::limits::{MEMBERS, NAME_BYTES};
use xce_model::{AttemptId, JobRef, invalid};
use xce_protocol::message::{NewStep, Order, Reply, RunTasks, StepId, StepRequest};

use super::query::Found;
use super::{Action, Context, Handled};
use crate::commit::Proposal;
use crate::shared::Trigger;
use crate::state::lookup::{no_such_job, one_element};
use crate::state::{Command, MemberPhase, StepProspect};

impl Context<'_> {
    pub(super) fn run_tasks(&self, request: RunTasks) -> Handled {
        match request {
            RunTasks::Reserve(request) => self.reserve(request),
            RunTasks::Attend(step) => {
                let Found { seen, .. } = self.find_for_tasks(step.job.into())?;
                Ok(Action::Park { trigger: Trigger::Attending(step), seen })
            }
            RunTasks::Forward { step, member, request } => {
                self.forward_to_shepherd(step, member, request)
            }
            RunTasks::End { step, mut outcome } => {
                self.find_for_tasks(step.job.into())?;
                let host = &mut outcome.largest_task.2;
                host.truncate(host.floor_char_boundary(NAME_BYTES));
                Ok(Command::EndStep { step, outcome }.into())
            }
            RunTasks::Finish(step) => {
                self.find_for_tasks(step.job.into())?;
                Ok(Command::FinishSteps(vec![step]).into())
            }
        }
    }

    /// Tasks run as the job's owner, so not even an administrator may start them.
    fn find_for_tasks(&self, target: JobRef) -> Result<Found, Fault> {
        let found = self.find(target)?;
        match self.actor()?.user == *found.job.user {
            true => Ok(found),
            false => Err(FaultKind::Denied.because(format!(
                "job {target} belongs to {}, who alone may start tasks in it",
                found.job.user
            ))),
        }
    }

    fn reserve(&self, mut request: NewStep) -> Handled {
        let (target, shape) = (request.job, &request.shape);
        if [shape.tasks, shape.nodes, shape.tasks_per_node].contains(&Some(0)) {
            return Err(invalid!("a task set has at least one task, and one host").into());
        }
        if shape.hosts.len() > MEMBERS as usize {
            return Err(invalid!("a task set may name at most {MEMBERS} hosts").into());
        }
        shape.check_resources()?;
        if self.find_for_tasks(target)?.job.ended_at.is_some() {
            return Err(FaultKind::Conflict.because(format!("job {target} has ended")));
        }
        let live = self.shared.live.read();
        let job = live.state.job(target.job).ok_or_else(|| no_such_job(target))?;
        if shape.hosts.iter().any(|entry| xce_model::hostlist::is_pattern(entry)) {
            let attempt = job.attempt(target.index.unwrap_or(0));
            let members = attempt.into_iter().flat_map(|attempt| attempt.staying());
            let own = Vec::from_iter(members.map(|member| member.host.as_str()));
            request.shape.hosts = live.state.conf().select_hosts(&shape.hosts, &own)?;
        }
        match job.step_prospect(&request)? {
            StepProspect::Repeat(placement) => Ok(Action::Reply(Reply::Step(placement))),
            StepProspect::Fits { .. } => Ok(Action::Propose(Proposal::Step(request))),
            StepProspect::Waits if request.shape.now => Err(FaultKind::CannotStart
                .because(format!("other task sets of job {target} have the slots"))),
            StepProspect::Waits => Ok(Action::Park {
                trigger: Trigger::JobChanges(target.job),
                seen: live.applied.index,
            }),
        }
    }

    fn forward_to_shepherd(&self, id: StepId, member: u32, request: StepRequest) -> Handled {
        let Found { job, seen } = self.find_for_tasks(id.job.into())?;
        let gone = |why: &str| FaultKind::Conflict.because(why);
        let whole = job.attempt(id.index).ok_or_else(|| gone("the job's attempt has ended"))?;
        let step = job.step(id).ok_or_else(|| gone("the task set has been given up"))?;
        let part = whole.member(member).filter(|_| step.has_member(member));
        let part = part.ok_or_else(|| gone("its host has left the job"))?;
        // Until its start is reported, the worker may not know the attempt.
        if part.phase != MemberPhase::Started {
            return Ok(Action::Park { trigger: Trigger::JobChanges(job.id), seen });
        }
        let attempt = AttemptId { job: job.id, index: id.index, number: whole.number, member };
        let order =
            Box::new(move |relay| Order::StepRequest { relay, attempt, step: id.number, request });
        self.relay_to(part.host.clone(), order, true, seen)
    }

    pub(super) fn members(&self, target: JobRef, since: Option<u32>) -> Handled {
        let Found { job, seen } = self.find(target)?;
        let index = one_element(&job.results, target)?;
        let roster =
            job.attempt(index).map(|attempt| self.shared.live.read().state.roster(attempt));
        match (roster, since) {
            _ if job.results.completion(index).is_some() => Ok(Action::Reply(Reply::Members(None))),
            (Some(roster), since) if Some(roster.generation) >= since => {
                Ok(Action::Reply(Reply::Members(Some(Roster::clone(&roster)))))
            }
            (_, Some(_)) => Ok(Action::Park { trigger: Trigger::JobChanges(job.id), seen }),
            (_, None) => Err(FaultKind::Conflict.because(format!("job {target} has not started"))),
        }
    }
}
