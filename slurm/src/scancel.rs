//! `scancel`.

use std::ffi::OsString;

use anyhow::{Result, ensure};
use xce_cli::{CommandResult, status};
use xce_model::JobRef;
use xce_model::fault::{Fault, FaultKind};
use xce_model::job::JobState;
use xce_model::limits::JOBS_PER_LIST;
use xce_model::signal::Signal;
use xce_model::text::split_list;
use xce_protocol::message::JobVerb;
use xceclient::Client;

use crate::flags::Syntax;
use crate::listing::{Selection, live_states};
use crate::{client, say, values};

const SYNTAX: Syntax = Syntax {
    program: "scancel",
    options: &["
        user/u= me name|jobname/n= partition/p= account/A= nodelist/w= states|state/t=
        signal/s= batch/b full/f quiet/Q verbose/v clusters/M="],
    takes_command: false,
};
const FILTERS: [&str; 7] = ["user", "me", "name", "partition", "account", "nodelist", "states"];

/// Applies a verb to the jobs, and returns those that it could not act on.
pub fn control(client: &Client, verb: &JobVerb, jobs: &[JobRef]) -> Result<Vec<(JobRef, Fault)>> {
    let mut refused = Vec::new();
    for some in jobs.chunks(JOBS_PER_LIST) {
        refused.extend(client.control(verb.clone(), some.into(), Vec::new()).wait()?.refused);
    }
    Ok(refused)
}

pub fn main(words: &[OsString]) -> CommandResult {
    let flags = SYNTAX.parse(words)?;
    let ids: Vec<_> =
        flags.operands.iter().flat_map(|word| split_list(&word.to_string_lossy())).collect();
    let (mut jobs, is_filtered) =
        (values::all_job_ids(&ids)?, FILTERS.iter().any(|name| flags.has(name)));
    ensure!(is_filtered || !jobs.is_empty(), "No job identification provided");
    let client = client()?;
    if is_filtered {
        let named = (!flags.operands.is_empty()).then_some(jobs);
        let mut selection = Selection { jobs: named, ..Selection::from(&flags, &client)? };
        selection.states.get_or_insert_with(live_states);
        let caller = client.greeting().wait()?;
        let rows = selection.rows(&client, false)?;
        // Another user's jobs are refused if they were asked for, and otherwise left out.
        let is_explicit = !ids.is_empty() || flags.has("user");
        let own =
            rows.iter().filter(|row| caller.admin || is_explicit || row.job.user == caller.name);
        jobs = own.map(|row| row.job.reference()).collect();
    }
    let verb = match flags
        .read("signal", str::parse::<Signal>)?
        .filter(|signal| i32::from(signal.0) != libc::SIGKILL)
    {
        None => JobVerb::Cancel,
        Some(signal) if flags.has("full") => JobVerb::Signal { signal, main_only: false },
        Some(signal) if flags.has("batch") => JobVerb::Signal { signal, main_only: true },
        Some(signal) => JobVerb::SignalTasks(signal),
    };
    let mut succeeded = true;
    for (job, fault) in control(&client, &verb, &jobs)? {
        // To Slurm it is no failure that a running job has no step to signal.
        if matches!(verb, JobVerb::SignalTasks(_))
            && fault.kind == FaultKind::Conflict
            && client.job(job).wait()?.info.state == JobState::Running
        {
            if !flags.has("quiet") {
                say("scancel", format_args!("warning: {fault}; --batch signals the script"));
            }
            continue;
        }
        // Nor is it one that a job is already over.
        let is_over = matches!(fault.kind, FaultKind::NotFound | FaultKind::Conflict);
        let is_harmless = is_over && (verb == JobVerb::Cancel || flags.has("quiet"));
        succeeded &= is_harmless;
        if !is_harmless || flags.has("verbose") {
            say("scancel", format_args!("error: Kill job error on job id {job}: {fault}"));
        }
    }
    Ok(status::of(succeeded))
}
