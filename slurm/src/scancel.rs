//! `scancel`.

use std::ffi::OsString;

use anyhow::{Context, Result, ensure};
use xce_cli::{CommandResult, print, status};
use xce_model::JobRef;
use xce_model::fault::{Fault, FaultKind};
use xce_model::job::JobState;
use xce_model::signal::Signal;
use xce_model::text::split_list;
use xce_protocol::message::JobVerb;
use xceclient::Client;

use crate::flags::{self, Flags};
use crate::listing::{BATCH, Selection, states};
use crate::{client, ids, warn};

const OPTIONS: &str =
    "user/u= me name|jobname/n= partition/p= account/A= qos/q= nodelist/w= states|state/t=
    signal/s= batch/b full/f quiet/Q verbose/v clusters|cluster/M= ctld";
const FILTERS: [&str; 8] =
    ["user", "me", "name", "partition", "account", "qos", "nodelist", "states"];
#[rustfmt::skip]
const VARIABLES: [(&str, &str); 6] = [
    ("account", "SCANCEL_ACCOUNT"), ("name", "SCANCEL_NAME"), ("partition", "SCANCEL_PARTITION"), ("qos", "SCANCEL_QOS"),
    ("states", "SCANCEL_STATE"), ("user", "SCANCEL_USER"),
];

pub fn main(words: &[OsString]) -> CommandResult {
    let mut flags = flags::parse("scancel", OPTIONS, words)?;
    flags.default_from(&VARIABLES);
    let items =
        Vec::from_iter(flags.operands.iter().flat_map(|word| split_list(&word.to_string_lossy())));
    ensure!(flags.has_any(&FILTERS) || !items.is_empty(), "No job identification provided");
    let signal = flags.read("signal", str::parse::<Signal>)?;
    let for_jobs = match signal.filter(|&signal| signal != Signal::KILL) {
        None => JobVerb::Cancel,
        Some(signal) if flags.has("full") => JobVerb::Signal { signal, main_only: false },
        Some(signal) if flags.has("batch") => JobVerb::Signal { signal, main_only: true },
        Some(signal) => JobVerb::SignalTasks(signal),
    };
    let (steps, jobs): (Vec<_>, Vec<_>) =
        items.iter().map(|item| ids::split_step(item)).partition(|(_, step)| step.is_some());
    let mut orders = Vec::new();
    if !jobs.is_empty() || steps.is_empty() {
        orders.push((for_jobs, Vec::from_iter(jobs.iter().map(|(job, _)| *job))));
    }
    for (job, step) in steps {
        let signal = signal.unwrap_or(Signal::KILL);
        orders.push(match step.unwrap_or_default() {
            BATCH => (JobVerb::Signal { signal, main_only: true }, vec![job]),
            number => (
                JobVerb::SignalStep {
                    step: number
                        .parse()
                        .with_context(|| format!("Invalid job id {job}.{number}"))?,
                    signal,
                },
                vec![job],
            ),
        });
    }

    let client = client()?;
    let mut targets = Vec::new();
    for (verb, named) in orders {
        targets.push((verb, select(&client, &flags, &named)?));
    }
    let mut succeeded = true;
    for (verb, jobs) in targets {
        for (job, fault) in client.control_all(&verb, &jobs, &[])?.refused {
            succeeded &= report(&client, &flags, &verb, (job, fault))?;
        }
    }
    Ok(status::of(succeeded))
}

fn select(client: &Client, flags: &Flags, named: &[&str]) -> Result<Vec<JobRef>> {
    let resolved = ids::resolve(client, named)?;
    if !flags.has_any(&FILTERS) {
        return Ok(resolved.all());
    }
    let jobs = (!flags.operands.is_empty()).then_some(resolved.known);
    let mut selection = Selection { jobs, joins_elements: false, ..Selection::of(flags, client)? };
    selection.states.get_or_insert_with(|| states::LIVE.into());
    let caller = client.greeting().wait()?;
    // Another user's jobs are refused if they were asked for, and otherwise left out.
    let takes_others = caller.admin || !named.is_empty() || flags.has("user");
    let mut jobs = Vec::new();
    selection.for_each_page(client, |rows| {
        jobs.extend(
            rows.iter()
                .filter(|row| takes_others || row.job.user == caller.name)
                .map(|row| row.job.reference()),
        );
        Ok(())
    })?;
    Ok(jobs)
}

/// Says why a job was refused, and returns whether Slurm would have succeeded all the same.
fn report(
    client: &Client,
    flags: &Flags,
    verb: &JobVerb,
    (job, fault): (JobRef, Fault),
) -> Result<bool> {
    let lacks_steps = matches!(verb, JobVerb::SignalTasks(_))
        && fault.kind == FaultKind::Conflict
        && client.job(job).wait()?.info.state == JobState::Running;
    if lacks_steps {
        if !flags.has("quiet") {
            warn(format_args!("{fault}; --batch signals the script"));
        }
        return Ok(true);
    }
    let is_over = matches!(fault.kind, FaultKind::NotFound | FaultKind::Conflict);
    let is_kill =
        matches!(verb, JobVerb::Cancel | JobVerb::SignalStep { signal: Signal::KILL, .. });
    let is_harmless = is_over && (is_kill || flags.has("quiet"));
    if !is_harmless || flags.has("verbose") {
        print::note(format_args!("error: Kill job error on job id {job}: {fault}"));
    }
    Ok(is_harmless)
}
