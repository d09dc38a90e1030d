//! What a message says: what happened and why, the use against the request, and the end of the log.

use std::path::Path;
use std::time::Duration;

use bstr::ByteSlice;
use xce_model::job::paths::Destination;
use xce_model::job::{Counts, JobDetail, JobInfo, JobState};
use xce_model::json::{ToJson, Value};
use xce_model::limits::CHUNK_BYTES;
use xce_model::notify::{NotifyConf, NotifyEvent};
use xce_model::text::printable;
use xce_model::units::Span;
use xce_model::{JobId, JobRef};
use xce_protocol::message::{Query, ReadOutput, Reply, Request};
use xce_protocol::net::{Backoff, Dialler};

use crate::shared::Shared;
use crate::state::{MOST_NOTICES, Notice};

const LOG_BYTES: u32 = 4096;
const LOG_LINES: usize = 20;
const FAILURES_LISTED: usize = 10;
const NAME_CHARACTERS: usize = 80;
const LOOKUP_TIMEOUT: Duration = Duration::from_secs(5);

pub struct Message {
    pub to: Vec<String>,
    pub subject: String,
    event: NotifyEvent,
    user: String,
    job: Option<JobInfo>,
    run: Option<JobId>,
    /// The lines of the body, each with its label.
    fields: Vec<(&'static str, String)>,
    log: String,
}

/// Asks the controller as a client would, since the log must come through a worker's connection.
fn ask(access: &Path, request: Request) -> Option<Reply> {
    Dialler::new(access, Backoff::CLIENT).ok()?.ask(&request, LOOKUP_TIMEOUT).ok()?.ok()
}

fn detail(access: &Path, job: JobRef) -> Option<JobDetail> {
    match ask(access, Request::Get(Query::Job(job)))? {
        Reply::Job(detail) => Some(*detail),
        _ => None,
    }
}

fn short(name: &[u8]) -> String {
    printable(name).chars().take(NAME_CHARACTERS).collect()
}

fn verb(state: JobState) -> &'static str {
    match state {
        JobState::Failed => "failed",
        JobState::Cancelled => "was cancelled",
        JobState::Done => "is done",
        _ => "ended, and has been requeued",
    }
}

impl Message {
    pub fn about(
        notice: &Notice,
        user: &str,
        conf: &NotifyConf,
        shared: &Shared,
        access: &Path,
    ) -> Self {
        let job = detail(access, notice.job);
        let mut message = Self {
            to: conf.recipients(user, &notice.to),
            subject: String::new(),
            event: notice.event,
            user: user.into(),
            job: job.as_ref().map(|job| job.info.clone()),
            run: notice.run.first().map(|stage| stage.first),
            fields: vec![
                ("User", user.into()),
                ("Time", notice.at.to_jiff().strftime("%F %T UTC").to_string()),
            ],
            log: String::new(),
        };
        let is_end = matches!(notice.event, NotifyEvent::End | NotifyEvent::Fail);
        let shown = match (&job, message.run) {
            (Some(job), Some(run)) if is_end => {
                message.summarise_run(run, &job.info, notice, shared)
            }
            (Some(job), None) if is_end && job.info.counts.is_some() => {
                message.summarise_array(job)
            }
            _ => {
                message.subject = headline(notice, job.as_ref().map(|job| &job.info));
                Some(notice.job)
            }
        };
        let other = shown.filter(|&it| it != notice.job).and_then(|it| detail(access, it));
        if let Some(job) = other.as_ref().or(job.as_ref().filter(|_| shown == Some(notice.job))) {
            message.describe(job, notice, access);
        }
        if notice.dropped > 0 {
            let note = format!(
                "{} later messages were not sent, as {MOST_NOTICES} were waiting",
                notice.dropped
            );
            message.fields.push(("Note", note));
        }
        message
    }

    /// Returns the step to describe in full.
    fn summarise_run(
        &mut self,
        run: JobId,
        last: &JobInfo,
        notice: &Notice,
        shared: &Shared,
    ) -> Option<JobRef> {
        let (mut counts, mut failed, mut began) = (Counts::default(), Vec::new(), notice.at);
        let steps =
            notice.run.iter().flat_map(|stage| stage.jobs()).filter_map(|id| shared.job(id));
        for step in steps.map(|step| step.info()) {
            began = began.min(step.submitted_at);
            if step.state != JobState::Done || step.step.as_ref().is_some_and(|it| !it.is_planner) {
                counts[step.state] += 1;
            }
            if step.state == JobState::Failed && failed.len() < FAILURES_LISTED {
                failed.push(step);
            }
        }
        let name = last.step.as_ref().map(|step| short(&step.flow_name)).unwrap_or_default();
        self.subject = format!("Workflow {name} (run {run}) {}: {counts}", verb(counts.overall()));
        self.fields.extend([
            ("Steps", counts.to_string()),
            ("Took", Span(notice.at.since(began)).to_string()),
        ]);
        for step in &failed {
            let reason = step.reason.as_ref().map_or("", |reason| &reason.text);
            self.fields
                .push(("Failed", format!("{} (job {}): {reason}", short(&step.name), step.id)));
        }
        self.fields.push(("More", format!("xcectl flow status {run}")));
        failed.first().map(JobInfo::reference)
    }

    /// Returns the element to describe in full.
    fn summarise_array(&mut self, array: &JobDetail) -> Option<JobRef> {
        let (info, counts) = (&array.info, array.info.counts?);
        self.subject =
            format!("Array {} ({}) {}: {counts}", info.id, short(&info.name), verb(info.state));
        self.fields.push(("Elements", counts.to_string()));
        let took = info.ended_at.zip(info.started_at).map(|(end, start)| Span(end.since(start)));
        self.fields.extend(took.map(|took| ("Took", took.to_string())));
        let last_attempts =
            array.attempts.chunk_by(|one, next| one.index == next.index).filter_map(<[_]>::last);
        let mut first = None;
        for attempt in last_attempts {
            let Some(reason) = &attempt.reason else { continue };
            let element = JobRef { job: info.id, index: attempt.index };
            self.fields.push(("Failed", format!("{element}: {}", reason.text)));
            first.get_or_insert(element);
        }
        self.fields.push(("More", format!("xcectl show {}", info.id)));
        let lowest = array.spec.as_ref().and_then(|spec| spec.options.array()?.indexes.min());
        first.or(Some(JobRef::element(info.id, lowest?)))
    }

    fn describe(&mut self, job: &JobDetail, notice: &Notice, access: &Path) {
        let info = &job.info;
        self.fields.extend([
            ("Job", format!("{} ({})", info.reference(), short(&info.name))),
            ("Queue", info.queue.clone()),
        ]);
        // The job may have started again since the event.
        let Some(attempt) = job.attempts.iter().rfind(|it| it.started_at <= notice.at) else {
            return;
        };
        let mut hosts = Vec::from_iter(
            attempt
                .members
                .iter()
                .map(|member| member.host.as_str())
                .chain([attempt.host.as_str()]),
        );
        hosts.sort_unstable();
        hosts.dedup();
        self.fields.push(("Hosts", hosts.join(", ")));
        if notice.event == NotifyEvent::Start {
            return;
        }
        let used = [
            ("Reason", attempt.reason.as_ref().map(|reason| reason.text.clone())),
            ("Run time", attempt.time_used(info.time_limit)),
            ("CPU time", attempt.cpus_used()),
            ("Peak memory", attempt.mem_used()),
            ("GPUs", Some(attempt.gpus_used())),
            ("Suggestion", job.suggested_mem.map(|mem| format!("--mem {mem}"))),
        ];
        self.fields.extend(used.into_iter().filter_map(|(label, value)| Some((label, value?))));
        // Standard error comes first, as it mostly holds the cause.
        for (stream, destination) in
            job.output.iter().flat_map(|both| both.iter().enumerate().rev())
        {
            let Destination::File { path, .. } = destination else { continue };
            self.fields.push((["Output", "Errors"][stream], printable(path)));
            if self.log.is_empty() {
                self.log = end_of_log(access, info.reference(), attempt.number, stream)
                    .unwrap_or_default();
            }
        }
    }

    fn details(&self) -> String {
        let fields = self.fields.iter().filter(|(_, value)| !value.is_empty());
        let lines = fields
            .map(|(label, value)| format!("{:<13}{}\n", format!("{label}:"), printable(value)));
        format!("{}\n\n{}", self.subject, String::from_iter(lines))
    }

    pub fn body(&self) -> String {
        match self.log.as_str() {
            "" => self.details(),
            log => format!("{}\nThe end of the log:\n\n{log}", self.details()),
        }
    }

    pub fn to_json(&self) -> Value {
        // Chat services show `text`, and would read these characters as links and mentions. The log
        // is not in it, since others may read the chat.
        let text = self
            .details()
            .replace('&', "&amp;")
            .replace('<', "&lt;")
            .replace('>', "&gt;")
            .replace('@', "@\u{200b}");
        serde_json::json!({
            "event": self.event.name(),
            "user": self.user,
            "to": self.to,
            "subject": self.subject,
            "text": text,
            "log": self.log,
            "run": self.run.map(|run| run.0),
            "job": self.job.to_json(),
        })
    }
}

fn headline(notice: &Notice, job: Option<&JobInfo>) -> String {
    let happened = match notice.event {
        NotifyEvent::Start => "has started",
        NotifyEvent::Preempt => "was preempted",
        NotifyEvent::Requeue => "will run again",
        NotifyEvent::Timeout => "timed out",
        NotifyEvent::End | NotifyEvent::Fail => job.map_or("has ended", |job| verb(job.state)),
    };
    let name = job.map(|job| format!(" ({})", short(&job.name))).unwrap_or_default();
    match notice.reason.as_ref().filter(|reason| reason.text != happened) {
        Some(reason) => format!("Job {}{name} {happened}: {}", notice.job, printable(&reason.text)),
        None => format!("Job {}{name} {happened}", notice.job),
    }
}

fn end_of_log(access: &Path, job: JobRef, attempt: u32, stream: usize) -> Option<String> {
    let mut cursor = [None; 2];
    cursor[stream] = Some(0);
    let read = ReadOutput {
        job,
        attempt: Some(attempt),
        member: None,
        cursor,
        wait: false,
        through: None,
        tail: Some(LOG_BYTES),
    };
    let Reply::Output(Some(chunk)) = ask(access, Request::Output(read))? else { return None };
    // A worker that is too old for `tail` has sent the start of a long log.
    if chunk.bytes.len() >= CHUNK_BYTES {
        return None;
    }
    // A progress bar redraws its line, of which only the last state is of interest.
    let lines = chunk
        .bytes
        .lines()
        .map(|line| line.rsplit_str("\r").find(|it| !it.is_empty()).unwrap_or_default());
    let lines = Vec::from_iter(lines.map(|line| printable(line.replace("\t", "    ")) + "\n"));
    Some(lines[lines.len().saturating_sub(LOG_LINES)..].concat())
}
