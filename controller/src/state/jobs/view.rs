//! Jobs as queries show them.

use std::collections::BTreeSet;

use xce_model::job::paths::ElementPaths;
use xce_model::job::{AttemptInfo, Exit, JobInfo, JobState, Reason};
use xce_model::resources::ResourceRequest;
use xce_model::units::Gpus;

use super::attempt::Attempt;
use super::elements::{ElementResults, Status};
use super::job::{ARRAY_HOSTS_LISTED, GANG_HOSTS_LISTED, Job};
use crate::state::hosts::Hosts;

pub fn cancelled() -> Reason {
    Reason::new("cancelled", "was cancelled")
}

/// How a whole job ended: its highest exit, and the reason of an element that set its state.
pub fn overall_completion(results: &ElementResults) -> (Option<Exit>, Reason) {
    let status = |exit: &Option<Exit>| exit.map(Exit::shell_status);
    let exits = || results.completions().filter_map(|(completion, _)| completion.exit);
    let highest_code = exits().filter_map(Exit::code).max().filter(|&code| code > 0);
    let exit = highest_code.map(Exit::Code).or(exits().max_by_key(|exit| exit.shell_status()));

    let counts = results.counts();
    let state = counts.overall();
    let deciding = results.completions().filter(|(_, elements)| {
        elements.min().and_then(|index| results.status(index)).map(Status::shown) == Some(state)
    });
    let Some((completion, elements)) =
        deciding.max_by_key(|(completion, _)| status(&completion.exit))
    else {
        return (exit, cancelled());
    };
    let mut reason = completion.explained();
    if results.is_array() && counts.total() > 1 {
        let (first, total) = (elements.min().unwrap_or(0), counts.total());
        reason.text = match state {
            JobState::Done => format!("all {total} elements exited with code 0"),
            _ => format!("element {first}: {}", reason.text),
        };
    }
    (exit, reason)
}

impl Attempt {
    /// The attempt as `xcectl show` lists it, without its end. `index` is only for an array.
    pub fn info(&self, index: Option<u32>) -> AttemptInfo {
        AttemptInfo {
            index,
            number: self.number,
            host: self.host.clone(),
            cpus: self.granted.resources.cpus,
            mem: self.granted.resources.mem_limit(),
            gpus: self.granted.gpu_ids(),
            started_at: self.since,
            outcome: None,
            reason: None,
            members: self.member_infos(),
            gpu_share: self
                .granted
                .gpus
                .first()
                .map(|gpu| gpu.share)
                .filter(|share| share.0 < Gpus::DEVICE)
                .or(self.shape.request.fraction_of_gpu()),
            queue: self.shape.queue.clone(),
            account: self.shape.account.clone(),
            blocked_gpus: Vec::new(),
            steps: self.steps.values().cloned().collect(),
            first_failure: None,
            goodput: None,
        }
    }

    /// Like [`Self::info`], with what an exclusive attempt has kept others from.
    pub fn billed_info(&self, index: Option<u32>, hosts: &Hosts) -> AttemptInfo {
        let mut info = self.info(index);
        if self.shape.request.exclusive {
            let names = info.members.iter().map(|member| &member.host).chain([&info.host]);
            let gpus = names.filter_map(|name| {
                Some((name.clone(), hosts.get(name)?.offer.gpus_in_service().count() as u32))
            });
            info.blocked_gpus = gpus.filter(|(_, count)| *count > 0).collect();
        }
        info
    }
}

impl Job {
    pub fn paths<'a>(&'a self, index: u32, host: &'a str) -> ElementPaths<'a> {
        ElementPaths { spec: &self.spec, user: &self.user, job: self.id, index, host }
    }

    /// The row of the whole job, without the reason why it is pending.
    pub fn info(&self) -> JobInfo {
        let counts = self.results.counts();
        let mut info = self.bare_info(None, counts.overall(), 0);
        info.counts = self.results.is_array().then_some(counts);
        if let Some(progress) = self.progress() {
            let waits_again = !self.results.is_array()
                && matches!(info.state, JobState::Pending | JobState::Held);
            info.attempt = progress.highest_attempt;
            if !waits_again {
                (info.started_at, info.hosts) = (progress.first_started_at, progress.hosts.clone());
            }
        }
        let mut running =
            self.attempts().map(|(_, attempt)| attempt).filter(|a| !a.is_prefetched()).peekable();
        if let Some(first) = running.peek() {
            info.started_at =
                info.started_at.filter(|_| self.results.is_array()).or(Some(first.since));
            if self.results.is_array() {
                let hosts: BTreeSet<_> = running.take(1024).map(|attempt| &attempt.host).collect();
                info.hosts = hosts.into_iter().take(ARRAY_HOSTS_LISTED).cloned().collect();
            } else {
                show_held(&mut info, first);
            }
        }
        if self.ended_at.is_some() {
            let (exit, reason) = overall_completion(&self.results);
            (info.exit, info.reason, info.ended_at) = (exit, Some(reason), self.ended_at);
            let post_execs =
                self.results.completions().filter_map(|(completion, _)| completion.post_exec);
            info.post_exec = post_execs.max_by_key(|exit| exit.shell_status());
        }
        info
    }

    /// The row of one element. `last` is the element's latest attempt in history.
    pub fn element_info(&self, index: u32, last: Option<&AttemptInfo>) -> JobInfo {
        let state = self.results.status(index).map_or(JobState::Cancelled, Status::shown);
        let mut info = self.bare_info(Some(index), state, index);
        info.attempt = self.attempts_made(index);
        if let Some(attempt) = self.attempt(index).filter(|attempt| !attempt.is_prefetched()) {
            info.started_at = Some(attempt.since);
            show_held(&mut info, attempt);
        }
        if let Some(completion) = self.results.completion(index) {
            let reason = completion.explained();
            (info.exit, info.post_exec, info.ended_at) =
                (completion.exit, completion.post_exec, completion.at);
            if let Some(last) = last {
                (info.started_at, info.hosts) = (Some(last.started_at), vec![last.host.clone()]);
                info.ended_at =
                    completion.at.or(last.outcome.as_ref().map(|outcome| outcome.ended_at));
            }
            let own =
                last.and_then(|last| last.reason.clone()).filter(|own| own.code == reason.code);
            info.reason = own.or(Some(reason));
        }
        info
    }

    fn bare_info(&self, index: Option<u32>, state: JobState, shaped_as: u32) -> JobInfo {
        let whole_array = index.is_none() && self.results.is_array();
        let shape = self.shape(if whole_array { 0 } else { self.variant_of(shaped_as) });
        let layout = shape.tasks();
        let asked = shape.request.total(layout.least_tasks(), layout.least_hosts().unwrap_or(1));
        JobInfo {
            id: self.id,
            index,
            name: self.spec.name().into(),
            user: shape.user,
            queue: shape.queue,
            state,
            exit: None,
            reason: None,
            attempt: 0,
            hosts: Vec::new(),
            submitted_at: self.submitted_at,
            started_at: None,
            ended_at: None,
            counts: None,
            cpus: asked.cpus,
            mem: asked.mem_limit().filter(|&mem| mem != ResourceRequest::ALL_MEMORY),
            gpus: asked.gpus,
            time_limit: shape.time_limit,
            priority: shape.priority,
            post_exec: None,
            step: self.step_info(),
            spooled: self.progress().map_or(0, |progress| progress.spooled),
        }
    }
}

/// Shows what the attempt really holds, because a job with a task type or `--exclusive` gets other
/// amounts than it asked for.
fn show_held(info: &mut JobInfo, attempt: &Attempt) {
    let held = attempt.held();
    (info.cpus, info.gpus, info.mem) = (held.cpus, held.gpus, held.mem_limit());
    let hosts = attempt.gang.as_ref().map_or(vec![(&*attempt.host, 1)], |gang| gang.roster.hosts());
    info.hosts = hosts.into_iter().take(GANG_HOSTS_LISTED).map(|(host, _)| host.into()).collect();
}
