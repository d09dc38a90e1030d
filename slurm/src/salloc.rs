//! `salloc`, and the allocation that an `srun` outside any job makes for itself.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use bstr::ByteSlice;
use xce_cli::allocation::{Allocation, command_or_shell};
use xce_cli::{CommandResult, print, replies, status};
use xce_model::job::{JobOption, JobSpec, Options, Sink, variables};
use xce_model::{JobId, invalid};
use xce_protocol::message::JobVerb;
use xceclient::Client;

use crate::client;
use crate::flags::Flags;
use crate::options::{MEMORY, Program};
use crate::request::JobRequest;
use crate::srun::RunningJob;

pub fn main(words: &[OsString]) -> CommandResult {
    let mut flags = Program::Salloc.options_in_variables()?;
    flags.overrule(Program::Salloc.parser().parse(words)?, &[MEMORY]);
    let client = client()?;
    let name = flags.operands.first().and_then(|program| Path::new(program).file_name());
    let options =
        JobRequest::new(&flags, &client, name.map_or(b"interactive", OsStrExt::as_bytes))?
            .finish()?;
    let say = |what: &str, id: JobId| {
        if !flags.has("quiet") {
            print::note(format_args!("{what} job allocation {id}"));
        }
    };
    if flags.has("no-shell") {
        say("Granted", hold_without_a_shell(&client, options, patience(&flags)?)?);
        return Ok(status::SUCCESS);
    }
    let mut allocation = Allocation::submit(client.clone(), options.clone())?;
    let (id, roster) = match allocation.await_start(patience(&flags)?)? {
        Ok(roster) => (allocation.id, roster),
        Err(_) => return Ok(status::FAILURE),
    };
    say("Granted", id);

    let mut command = command_or_shell(&flags.operands);
    for (name, _) in
        std::env::vars_os().filter(|(name, _)| variables::describes_slurms_job(name.as_bytes()))
    {
        command.env_remove(name);
    }
    let of_job = Vec::from_iter(RunningJob::find(&client, id.into())?.variables().entries());
    let entries =
        of_job.iter().map(Vec::as_slice).chain(options.variables().map(|entry| entry.as_slice()));
    for (name, value) in entries.filter_map(|entry| entry.split_once_str("=")) {
        command.env(OsStr::from_bytes(name), OsStr::from_bytes(value));
    }
    if let Some(folder) = options.cwd() {
        command.current_dir(OsStr::from_bytes(folder));
    }
    let code = allocation.run(command, &roster)?;
    say("Relinquishing", id);
    Ok(code)
}

/// How long `--immediate` waits for resources.
pub fn patience(flags: &Flags) -> Result<Option<Duration>> {
    let seconds = |text: &str| {
        if text.is_empty() {
            Ok(1)
        } else {
            text.parse::<u32>().map_err(|_| invalid!("{text:?} is not a number of seconds"))
        }
    };
    Ok(flags.read("immediate", seconds)?.map(|seconds| Duration::from_secs(seconds.max(1).into())))
}

fn hold_without_a_shell(
    client: &Client,
    mut options: Options,
    patience: Option<Duration>,
) -> Result<JobId> {
    options.extend([JobOption::Stdout(Sink::Discard), JobOption::NoRequeue]);
    let job = JobSpec { options, ..JobSpec::command(["sleep", "infinity"])? };
    let id = replies::submitted_id(&client.submit(vec![job]).wait()?)?;
    let mut started = client.members(id.into(), Some(0));
    let answer = match patience {
        Some(patience) => started.wait_timeout(patience),
        None => Some(started.wait()),
    };
    let Some(roster) = answer else {
        client.control(JobVerb::Cancel, vec![id.into()], Vec::new()).wait()?;
        bail!("the resources are not free now");
    };
    roster?.with_context(|| format!("job {id} has ended without starting"))?;
    Ok(id)
}
