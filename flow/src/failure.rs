//! The details of a failed step, for the terminal and for the report.

use bstr::ByteSlice;
use xce_cli::format::{joined, shortened};
use xce_model::JobId;
use xce_model::job::paths::Destination;
use xce_model::job::{JobDetail, JobSpec};
use xce_model::text::printable;
use xce_protocol::message::Stream;
use xceclient::{Client, Result};

use crate::shell::strict;

const LAST_LINES: usize = 15;
const LAST_BYTES: usize = 4096;
const COMMAND_CHARACTERS: usize = 2000;

/// A failed step. Every line of its texts is safe to print on a terminal.
pub struct StepFailure {
    pub id: JobId,
    pub step: String,
    pub reason: String,
    pub host: String,
    pub command: Vec<String>,
    /// Which of the step's commands failed, and how.
    pub cause: Option<String>,
    pub log: Option<String>,
    pub stderr_tail: Vec<String>,
    /// The start of what a function gave back.
    pub result: Vec<String>,
}

impl StepFailure {
    pub fn fetch(client: &Client, id: JobId) -> Result<Self> {
        let job = client.job(id.into()).wait()?;
        let log = job.output.as_ref().and_then(|streams| match streams {
            [_, Destination::File { path, .. }]
            | [Destination::File { path, .. }, Destination::WithStdout] => Some(printable(path)),
            _ => None,
        });
        let command = job.spec.as_ref().map(command).unwrap_or_default();
        let is_call = job.spec.as_ref().is_some_and(|spec| spec.options.function().is_some());
        let page = is_call.then(|| client.results(id.into()).next()?.ok()).flatten();
        let bytes = page.and_then(|mut page| page.pop()).map(|call| call.bytes).unwrap_or_default();
        let mut result = lines(&bytes[..bytes.len().min(LAST_BYTES)]);
        if result.len() > LAST_LINES || bytes.len() > LAST_BYTES {
            result.truncate(LAST_LINES);
            result.push(format!("... (xcectl results {id} prints it all)"));
        }
        // A step that never started has no log, and failing to read it is not worth reporting.
        let mut stderr_tail =
            log.as_ref().and_then(|_| stderr_tail(client, &job).ok()).unwrap_or_default();
        let explain = |(at, line): (usize, &String)| Some((at, strict::explain(line, &command)?));
        let explained = stderr_tail.iter().enumerate().rev().find_map(explain);
        let cause = explained.map(|(at, cause)| {
            stderr_tail.remove(at);
            printable(shortened(cause, COMMAND_CHARACTERS))
        });
        Ok(Self {
            result,
            id,
            step: printable(&job.info.name),
            reason: job
                .info
                .reason
                .as_ref()
                .map(|reason| printable(&reason.text))
                .unwrap_or_default(),
            host: job.info.hosts.join(", "),
            command: lines(shortened(command, COMMAND_CHARACTERS).as_bytes()),
            cause,
            stderr_tail,
            log,
        })
    }
}

impl std::fmt::Display for StepFailure {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(f, "step {} failed: {}", self.step, self.reason)?;
        write!(f, "\n    job:     {}", self.id)?;
        if !self.host.is_empty() {
            write!(f, "\n    host:    {}", self.host)?;
        }
        write!(f, "\n    command: {}", self.command.join("\n             "))?;
        if let Some(cause) = &self.cause {
            write!(f, "\n    cause:   {cause}")?;
        }
        if !self.result.is_empty() {
            write!(f, "\n    result:  {}", self.result.join("\n             "))?;
        }
        if let Some(log) = self.log.as_ref().filter(|_| !self.stderr_tail.is_empty()) {
            write!(f, "\n    stderr:  {log}, which ends:")?;
        }
        self.stderr_tail.iter().try_for_each(|line| write!(f, "\n      | {line}"))
    }
}

fn command(spec: &JobSpec) -> String {
    let words: Vec<_> = spec.command.iter().collect();
    match (spec.options.function(), &spec.script, &words[..]) {
        (Some(function), ..) => function.to_string(),
        (_, Some(script), _) => strict::without_prelude(&script.to_string()),
        (_, _, [shell, flag, command]) if shell.ends_with(b"sh") && flag.ends_with(b"c") => {
            strict::without_prelude(&command.to_string())
        }
        _ => joined(words, " "),
    }
}

fn stderr_tail(client: &Client, job: &JobDetail) -> Result<Vec<String>> {
    let mut log = client.log(job, Stream::Stderr, false)?.tail(LAST_BYTES as u32);
    let mut end = Vec::new();
    while let Some(chunk) = log.next_chunk()? {
        end.extend_from_slice(&chunk);
        end.drain(..end.len().saturating_sub(LAST_BYTES));
    }
    let mut lines = lines(&end);
    Ok(lines.split_off(lines.len().saturating_sub(LAST_LINES)))
}

fn lines(text: &[u8]) -> Vec<String> {
    text.trim_ascii_end().lines().map(|line| printable(line.replace("\t", "    "))).collect()
}
