//! `xcectl queues` and `xcectl queue`.

use clap::{Args, Subcommand};
use xce_cli::format::joined;
use xce_cli::{Columns, CommandResult, GlobalOptions, examples, status};
use xce_model::cluster::{Policy, QueueConf};
use xce_model::job::JobState;
use xce_protocol::message::QueueVerb;

pub fn list(columns: &Columns, global: &GlobalOptions) -> CommandResult {
    let headings = [
        "NAME",
        "STATE",
        "PRIORITY",
        "POLICY",
        "PENDING",
        "HELD",
        "RUNNING",
        "SUSPENDED",
        "LIMITS",
    ];
    columns.list(global, &global.client()?.queues().wait()?, headings, |queue| {
        let policy = match queue.conf.policy {
            Policy::Fifo => "fifo",
            Policy::Backfill => "backfill",
            Policy::Responsive => "responsive",
        };
        [
            queue.conf.name.clone(),
            state(queue.open, queue.active),
            queue.conf.priority.to_string(),
            policy.into(),
            queue.counts[JobState::Pending].to_string(),
            queue.counts[JobState::Held].to_string(),
            queue.counts[JobState::Running].to_string(),
            queue.counts[JobState::Suspended].to_string(),
            limits(&queue.conf),
        ]
    })
}

pub fn state(open: bool, active: bool) -> String {
    let accepting = if open { "open" } else { "closed" };
    format!("{accepting},{}", if active { "active" } else { "inactive" })
}

/// The queue's limits, under the names that they have in the settings file.
fn limits(queue: &QueueConf) -> String {
    fn limit(key: &str, value: Option<impl std::fmt::Display>) -> Option<String> {
        value.map(|value| format!("{key}={value}"))
    }
    let list = |names: &[String]| (!names.is_empty()).then(|| names.join(","));
    let limits = [
        limit("max_time", queue.max_time),
        limit("max_mem", queue.max_mem),
        limit("max_cpus", queue.max_cpus),
        limit("max_gpus", queue.max_gpus),
        limit("max_running", queue.max_running),
        limit("max_running_per_user", queue.max_running_per_user),
        limit("max_running_per_group", queue.max_running_per_group),
        limit("users", list(&queue.users)),
        limit("hosts", list(&queue.hosts)),
    ];
    joined(limits.into_iter().flatten(), " ")
}

/// Governs whether a queue accepts jobs, and whether it starts them
#[derive(Subcommand)]
#[command(after_help = examples!("queue close long", "queue inactivate normal"))]
pub enum QueueCommand {
    /// Accepts new jobs
    #[command(after_help = examples!("queue open long"))]
    Open(QueueName),
    /// Refuses new jobs; those that it has still start
    #[command(after_help = examples!("queue close long"))]
    Close(QueueName),
    /// Starts jobs
    #[command(after_help = examples!("queue activate long"))]
    Activate(QueueName),
    /// Starts no jobs; it still accepts them
    #[command(after_help = examples!("queue inactivate long"))]
    Inactivate(QueueName),
}

#[derive(Args)]
pub struct QueueName {
    /// The queue
    name: String,
}

impl QueueCommand {
    pub fn execute(self, global: &GlobalOptions) -> CommandResult {
        let (queue, verb) = match self {
            Self::Open(queue) => (queue, QueueVerb::Open),
            Self::Close(queue) => (queue, QueueVerb::Close),
            Self::Activate(queue) => (queue, QueueVerb::Activate),
            Self::Inactivate(queue) => (queue, QueueVerb::Inactivate),
        };
        global.client()?.control_queue(queue.name, verb).wait()?;
        Ok(status::SUCCESS)
    }
}
