//! `xcectl events`.

use anyhow::Result;
use clap::Args;
use xce_cli::format::{self, or_empty};
use xce_cli::{CommandResult, GlobalOptions, examples, print, status};
use xce_model::event::{Event, EventKind};
use xce_model::json;
use xce_model::text::printable;

use crate::queues;

/// How many events count as recent.
const RECENT: u64 = 1000;

#[derive(Args)]
#[command(after_help = examples!("events", "events -f --json", "events -f --after 1234", "events --admin"))]
pub struct EventsCommand {
    /// Prints events as they happen, from now on or from --after
    #[arg(short, long)]
    follow: bool,
    /// Starts after the event with this number; 0 gives all that are kept
    #[arg(long, value_name = "N")]
    after: Option<u64>,
    /// Prints only administrative actions and logins, from the oldest that is kept
    #[arg(long)]
    admin: bool,
}

impl EventsCommand {
    pub fn execute(self, global: &GlobalOptions) -> CommandResult {
        let client = global.client()?;
        let newest = client.event_page(None, false).wait()?.newest;
        let recent = if self.admin { 0 } else { newest.saturating_sub(RECENT) };
        let start = if self.follow { newest } else { recent };
        let mut cursor = self.after.unwrap_or(start);
        // A gap is worth reporting only to a reader who named a starting point, or who is
        // following.
        let mut expects_all = self.follow || self.after.is_some_and(|after| after > 0);
        while self.follow || cursor < newest {
            let page = client.event_page(Some(cursor), self.follow).wait()?;
            let next = cursor.saturating_add(1);
            if let Some(first) = page.events.first().filter(|e| expects_all && e.sequence > next) {
                let last_missed = first.sequence - 1;
                print::note(format_args!("events {next} to {last_missed} are no longer kept"));
            }
            let is_wanted =
                |it: &&Event| !self.admin || matches!(it.kind, EventKind::Administered { .. });
            print_events(page.events.iter().filter(is_wanted), global)?;
            if page.events.is_empty() && !self.follow {
                break;
            }
            (cursor, expects_all) = (page.cursor, true);
        }
        Ok(status::SUCCESS)
    }
}

fn print_events<'a>(events: impl Iterator<Item = &'a Event>, global: &GlobalOptions) -> Result<()> {
    let line = |event: &Event| match global.json {
        true => json::compact(event) + "\n",
        false => {
            let (number, time) = (event.sequence, format::local_time(event.at));
            printable(format!("{number:<6}  {time}  {}", describe(&event.kind))) + "\n"
        }
    };
    print::bytes(events.map(line).collect::<String>())
}

fn describe(event: &EventKind) -> String {
    match event {
        EventKind::Submitted { job, user, queue } => {
            format!("job {job} submitted by {user} to {queue}")
        }
        EventKind::Started { job, attempt: 1, host } => format!("job {job} started on {host}"),
        EventKind::Started { job, attempt, host } => {
            format!("job {job} started on {host}, attempt {attempt}")
        }
        EventKind::Ended { job, state, reason, .. } => {
            format!("job {job} ended, {state}: {}", reason.text)
        }
        EventKind::Requeued { job, reason } => format!("job {job} requeued: {}", reason.text),
        EventKind::Host { name, state, reason } => {
            let reason = or_empty(reason.as_ref().map(|reason| format!(": {reason}")));
            format!("host {name} is {}{reason}", state.name())
        }
        EventKind::Queue { name, open, active } => {
            format!("queue {name} is {}", queues::state(*open, *active))
        }
        EventKind::Configured => "the settings changed".into(),
        EventKind::Resized { job, generation, size, kept } => {
            let warning =
                if *kept == 0 && *size > 0 { ", and none of them was there before" } else { "" };
            format!("job {job} is in generation {generation}, with {size} member(s){warning}")
        }
        EventKind::Leader { name } => format!("controller {name} leads"),
        EventKind::Administered { user, action } => format!("{user} {action}"),
        other => format!("job {} {}", or_empty(other.job()), other.name()),
    }
}
