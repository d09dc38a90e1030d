//! Turning a record's events into the messages that users have asked for.

use std::collections::BTreeMap;
use std::sync::Arc;

use xce_model::event::{Event, EventKind};
use xce_model::job::{JobState, Reason};
use xce_model::notify::NotifyEvent;
use xce_model::{JobId, JobRef};

use super::State;
use crate::state::effects::Archived;
use crate::state::jobs::Job;
use crate::state::user_records::Notice;

/// The id of the run or the array that the job's messages are about, unless they are about it alone.
fn group_of(job: &Job) -> Option<JobId> {
    let run = job.spec.options.step().map(|step| step.known_stages()[0].first);
    run.or(job.results.is_array().then_some(job.id))
}

fn reason_in(event: &Event) -> Option<&Reason> {
    match &event.kind {
        EventKind::Ended { reason, .. } | EventKind::Requeued { reason, .. } => Some(reason),
        _ => None,
    }
}

/// What an event counts as, with the most telling first.
fn meanings(event: &Event, job: &Job) -> Vec<NotifyEvent> {
    let code = reason_in(event).map(|reason| reason.code.as_str());
    let is_lending = |target: &JobRef| {
        let pause = job.attempt(target.index.unwrap_or(0)).and_then(|attempt| attempt.pause);
        pause.is_some_and(|pause| pause.preempted)
    };
    let mut meanings = Vec::new();
    match code {
        Some("preempted") => meanings.push(NotifyEvent::Preempt),
        Some("time_limit") => meanings.push(NotifyEvent::Timeout),
        _ => {}
    }
    match &event.kind {
        EventKind::Started { .. } => meanings.push(NotifyEvent::Start),
        EventKind::Suspended { job } if is_lending(job) => meanings.push(NotifyEvent::Preempt),
        EventKind::Requeued { .. } if code != Some("postponed") => {
            meanings.push(NotifyEvent::Requeue)
        }
        _ => {}
    }
    meanings
}

fn notice(event: &Event, meaning: NotifyEvent, job: &Job, to: &[String]) -> Notice {
    Notice {
        number: event.sequence,
        at: event.at,
        event: meaning,
        job: event.kind.job().unwrap_or(job.id.into()),
        run: job.spec.options.step().map(|step| step.known_stages().into()).unwrap_or_default(),
        reason: reason_in(event).cloned(),
        to: to.into(),
        dropped: 0,
    }
}

/// The state in which the event has left its whole job, if it has ended the job.
fn end_in(event: &Event) -> Option<JobState> {
    match event.kind {
        EventKind::Ended { job: JobRef { index: None, .. }, state, .. } => Some(state),
        _ => None,
    }
}

impl State {
    pub(super) fn queue_notices(&mut self) {
        if !self.conf().notify.has_channel() {
            self.accounts.notices.summaries.clear();
            return;
        }
        let mut ends = BTreeMap::new();
        for (event, job) in self.watched_events() {
            let Some(group) = group_of(&job) else {
                self.notify_of_job(&event, &job);
                continue;
            };
            self.notify_of_group(group, &event, &job);
            if end_in(&event).is_some() {
                ends.insert(group, (event, job));
            }
        }
        // Many steps can end in one record, and the summary must count them all.
        for (group, (event, job)) in ends {
            let step = job.spec.options.step();
            if !step.is_some_and(|step| self.jobs.has_live_steps(step.known_stages())) {
                self.summarise(group, &event, &job);
            }
        }
    }

    fn watched_events(&self) -> Vec<(Event, Arc<Job>)> {
        let summaries = &self.accounts.notices.summaries;
        let mut watched = Vec::new();
        for archived in &self.out.effects.archive {
            if let Archived::Event(event) = archived
                && let Some(job) = event.kind.job().and_then(|target| self.job(target.job))
                && (!job.spec.options.notified_events().is_empty()
                    || group_of(job).is_some_and(|id| summaries.contains_key(&id)))
            {
                watched.push((event.clone(), job.clone()));
            }
        }
        watched
    }

    fn notify_of_job(&mut self, event: &Event, job: &Job) {
        let (options, mut meanings) = (&job.spec.options, meanings(event, job));
        match end_in(event) {
            Some(JobState::Done) => meanings.push(NotifyEvent::End),
            Some(_) => meanings.extend([NotifyEvent::Fail, NotifyEvent::End]),
            None => {}
        }
        if let Some(&meaning) = meanings.iter().find(|it| options.notified_events().contains(it)) {
            let to = options.notify_to().unwrap_or_default();
            self.accounts.notices.push(&job.user, notice(event, meaning, job, to));
        }
    }

    /// Tells of the first start, preemption, requeue and timeout in an array or a run.
    fn notify_of_group(&mut self, group: JobId, event: &Event, job: &Job) {
        let options = &job.spec.options;
        let summary = self.accounts.notices.summaries.entry(group).or_default();
        if options.step().is_none() {
            summary.wanted.clear();
            summary.to.clear();
        }
        add_new(&mut summary.wanted, options.notified_events());
        add_new(&mut summary.to, options.notify_to().unwrap_or_default());
        if end_in(event).is_some_and(|state| state != JobState::Done) {
            add_new(&mut summary.seen, &[NotifyEvent::Fail]);
        }
        let meanings = meanings(event, job);
        let wanted = meanings.iter().find(|it| summary.wanted.contains(it));
        let new = wanted.filter(|it| !summary.seen.contains(it)).copied();
        add_new(&mut summary.seen, &meanings);
        if let Some(meaning) = new {
            let notice = notice(event, meaning, job, &summary.to);
            self.accounts.notices.push(&job.user, notice);
        }
    }

    fn summarise(&mut self, group: JobId, event: &Event, job: &Job) {
        let Some(summary) = self.accounts.notices.summaries.remove(&group) else { return };
        let failure = summary.seen.contains(&NotifyEvent::Fail).then_some(NotifyEvent::Fail);
        let mut meanings = failure.into_iter().chain([NotifyEvent::End]);
        if let Some(meaning) = meanings.find(|it| summary.wanted.contains(it)) {
            self.accounts.notices.push(&job.user, notice(event, meaning, job, &summary.to));
        }
    }
}

/// Adds what the list lacks. A workflow's steps could otherwise name any number of addresses.
fn add_new<T: Clone + PartialEq>(list: &mut Vec<T>, items: &[T]) {
    for item in items {
        if list.len() < xce_model::notify::MOST_RECIPIENTS && !list.contains(item) {
            list.push(item.clone());
        }
    }
}
